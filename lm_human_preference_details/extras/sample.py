"""Continue queries with a base or trained model: N samples each, to the screen or to JSON Lines.

    python lm_human_preference_details/extras/sample.py --preset demo --prompt "The film was"
    python lm_human_preference_details/extras/sample.py --preset demo --base-model runs/NAME/policy/model \\
        --reward-model runs/NAME/reward/model --output samples.jsonl

Queries and samples are made by the trainers' own code, at the task's temperature and in its text format. A record has
OpenAI's layout (query, sample0, sample1, ...), so it becomes a label once `best` is added: see judge.py.
The queries come in the order that training reads them, so give another --task.query-dataset for unseen ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from rich.progress import track
from torch import Tensor
from transformers import AutoModelForCausalLM

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras.lib.candidates import Candidates
from lm_human_preference_details.lib import checks, data, earlier, models, runs
from lm_human_preference_details.lib.checks.settings import check_token
from lm_human_preference_details.lib.inputs import resolved_penalty
from lm_human_preference_details.lib.messages import brief, say
from lm_human_preference_details.lib.options import Count
from lm_human_preference_details.lib.runs.discovery import PPO_ONLY, reward_model_in, stored_task


@dataclass
class Rewards:
    good_class: str | None = None
    """if the reward model has two classes, the name of the one to reward; None: the one that is named positive"""


@dataclass
class Args:
    """Continue queries with a language model."""

    preset: ppo.Preset = "sentiment"
    """the experiment that supplies the defaults; any flag overrides it"""
    base_model: str = "openai-community/gpt2"
    """a causal language model: a hub id, or a folder such as a run's policy/model"""
    seed: int = 1
    """fixes every random draw"""
    task: ppo.Task = field(default_factory=ppo.Task)
    prompt: tuple[str, ...] = ()
    """continue these texts in place of the task's queries"""
    num_queries: Count = 8
    """queries to continue"""
    num_samples: Count = 4
    """continuations of each"""
    reward_model: str | None = None
    """add this reward model's scores, with the task's truncation and penalty, as in PPO"""
    best_of: Count = 1
    """make each sample of the base model the best of this many, by the reward model: the baseline for PPO"""
    versus: str | None = None
    """a second model: each query gets sample0 from the base model and sample1 from this one, and no more"""
    output: str | None = None
    """a new JSON Lines file; None: print a table"""
    batch_size: Count = 64
    """responses sampled at once; it changes no result"""
    rename_fields: tuple[str, ...] = ()
    """OLD=NEW ...: read a file's field OLD as our NEW"""
    rewards: Rewards = field(default_factory=Rewards)

    def further_defaults(self) -> "Args":
        """A model of ours is sampled as it was trained, unless a flag says otherwise."""
        return replace(self, task=replace(self.task, **trained_task(self)))


def trained_task(args: Args) -> dict[str, Any]:
    """Where two models have both been trained, the --versus model's settings come first."""
    task: dict[str, Any] = {}
    for name in filter(None, (args.base_model, args.versus)):
        recorded = recorded_task(name)
        if args.reward_model and "truncate_after" not in recorded:
            # Fine-tuning records that it had no rule for scores. PPO would still bring the preset's.
            recorded = {option: value for option, value in recorded.items() if option not in PPO_ONLY}
        task |= recorded
    return task


def recorded_task(name: str) -> dict[str, Any]:
    """Recorded in the model or, by earlier releases, only in its run. Empty for a model that we did not train."""
    if task := getattr(models.load_config(name), "trained_task", None):
        return earlier.task_options(task)
    stage = Path(name).parent.parent if Path(name).parent.name == "snapshots" else Path(name).parent
    if stage.name in ("policy", "dpo", "sft") and (stage / "config.json").exists():
        return stored_task(stage)
    return {}


def preset_args(preset: Any = "sentiment") -> Args:
    trainer = ppo.preset_args(preset)
    return Args(preset=preset, base_model=trainer.base_model, task=trainer.task)


@torch.no_grad()
def continue_queries(
    lm: Any, contexts: Tensor, N: int, keys: list[Any], args: Args, ends: tuple[int, ...] = ()
) -> Tensor:
    """N responses to each context, (B, C) -> (B * N, R). The noise belongs to a query's key, not to its batch."""
    noise = torch.cat([ppo.gumbel_noise(lm, N, args.task.response_length, args.seed, *key) for key in keys])
    parts = zip(contexts.repeat_interleave(N, 0).split(args.batch_size), noise.split(args.batch_size), strict=True)
    return torch.cat([ppo.sample_responses(lm, *part, args.task.temperature, ends)[0] for part in parts])


def keep_best(responses: Tensor, scores: Tensor, best_of: int) -> Tensor:
    """Of each run of `best_of` responses, the one with the highest score."""
    best = scores.view(-1, best_of).argmax(1)
    return responses.view(len(best), best_of, -1)[torch.arange(len(best), device=best.device), best]


def open_queries(args: Args, device: torch.device) -> ppo.QueryStream:
    checks.check_ranges(args)
    if args.best_of > 1 and not args.reward_model:
        raise checks.UserError("--best-of needs a --reward-model to choose by.")
    config, tokenizer = models.load_base_model_parts(args.base_model, is_trained=False)
    checks.check_task(args.task, config, tokenizer)
    if args.versus:
        other_config, other_tokenizer = models.load_base_model_parts(args.versus, is_trained=False)
        checks.check_task(args.task, other_config, other_tokenizer)
        if other_tokenizer.get_vocab() != tokenizer.get_vocab():
            raise checks.UserError(f"--versus {args.versus} has another tokenizer than {args.base_model}.")
    stored = {"special_tokens": trained_task(args).get("special_tokens", True)}
    form = models.load_text_format(args.base_model, tokenizer, args.task, stored)
    if args.prompt:
        return typed_queries(args, form, device)
    if not args.task.query_dataset:
        raise checks.UserError("--task.query-dataset or --prompt is needed.")
    texts = data.load_texts(args.task.query_dataset, tokenizer, args.task.query_length, form, args.rename_fields)
    return ppo.QueryStream(texts, args.task, device)


def typed_queries(args: Args, form: data.TextFormat, device: torch.device) -> ppo.QueryStream:
    """The user's prompts: whole, and in the order given."""
    for prompt, tokens in zip(args.prompt, map(form.query, args.prompt), strict=True):
        if not prompt or not 0 < len(tokens) <= args.task.query_length:
            limit = f"1 to {args.task.query_length} (--task.query-length)"
            raise checks.UserError(f"--prompt {brief(prompt)} has {len(tokens)} tokens; it may have {limit}.")
    texts = data.Texts("--prompt", list(args.prompt), form.tokenizer, args.task.query_length, form=form)
    return ppo.QueryStream(texts, replace(args.task, shuffle=False, start_text=None, end_text=None), device)


def scoring_task(args: Args, tokenizer: data.Tokenizer) -> ppo.Task:
    """The task by which PPO would truncate and penalise these samples."""
    task = args.task
    if not args.reward_model and not trained_task(args):  # samples to be labelled, which no penalty may decide
        return replace(task, truncate_token=None, penalty_reward_value=None)
    if task.truncate_token not in (None, "") and task.truncate_after >= task.response_length:
        say(f"No response reaches --task.truncate-after {task.truncate_after}, so the truncation rule is off")
        return replace(task, truncate_token=None)
    check_token("truncate_token", task.truncate_token, models.load_config(args.base_model), tokenizer)
    return replace(task, truncate_token=data.token_id(tokenizer, task.truncate_token))


def notes_for_the_judge(
    queries: Tensor, responses: Tensor, task: ppo.Task, prompts: data.Prompts
) -> dict[str, list[Any]]:
    """For each response, how PPO would score it. None says that it would read the whole text, and give no penalty."""
    truncated, ended = ppo.truncate_responses(responses, task, prompts)
    _, whole_texts = prompts.as_text(queries, responses)
    _, scored_texts = prompts.as_text(queries, truncated)
    return {
        "penalties": [None if each else task.penalty_reward_value for each in ended.tolist()],
        "cuts": [None if part == whole else len(part) for part, whole in zip(scored_texts, whole_texts, strict=True)],
    }


def sample_records(args: Args, accelerator: Accelerator) -> Iterator[dict[str, Any]]:
    stream, scorer = open_queries(args, accelerator.device), None
    tokenizer, total = stream.texts.tokenizer, len(args.prompt) or args.num_queries
    task = scoring_task(args, tokenizer)
    is_outside_reward = False
    if args.reward_model:
        name = reward_model_in(args.reward_model)
        config = models.load_reward_config(name, task.query_length + task.response_length)
        is_outside_reward = not hasattr(config, "score_offset")
        scorer = ppo.Scorer(name, tokenizer, args.batch_size, accelerator, good_class=args.rewards.good_class)
    task = replace(task, penalty_reward_value=resolved_penalty(task.penalty_reward_value, is_outside_reward))
    lm = ppo.load_model(AutoModelForCausalLM, args.base_model, accelerator)
    rival = ppo.load_model(AutoModelForCausalLM, args.versus, accelerator) if args.versus else None

    N = 2 if rival else args.num_samples
    drawn = args.best_of * (1 if rival else N)  # by the base model, for each query
    # A lowered penalty depends on the scores beside it, which must not depend on the batch size.
    step = 1 if scorer and task.penalty_reward_value == "lowest" else max(1, args.batch_size // drawn)
    num_cut = 0
    for first in track(range(0, total, step), "sampling", transient=True):
        numbers = range(first, min(total, first + step))
        queries, contexts, prompts = stream.next_batch(len(numbers))
        ends = stream.texts.format.end_tokens
        responses = continue_queries(lm, contexts, drawn, [("sample", n) for n in numbers], args, ends)
        if scorer and args.best_of > 1:
            scores = ppo.score_responses(scorer, queries.repeat_interleave(drawn, 0), responses, task, prompts)
            responses = keep_best(responses, scores, args.best_of)
        if rival:
            others = continue_queries(rival, contexts, 1, [("versus", n) for n in numbers], args, ends)
            responses = torch.stack([responses, others], 1).flatten(0, 1)
        queries = queries.repeat_interleave(N, 0)
        asked, samples = prompts.as_text(queries, responses)
        columns = notes_for_the_judge(queries, responses, task, prompts)
        if scorer:
            columns["scores"] = ppo.score_responses(scorer, queries, responses, task, prompts).tolist()
            num_cut += scorer.stats.get("objective/texts_cut", 0)
        for i, query in enumerate(asked[::N]):
            record: dict[str, Any] = Candidates(query, samples[i * N : (i + 1) * N]).fields()
            own = {name: column[i * N : (i + 1) * N] for name, column in columns.items()}
            yield record | {name: values for name, values in own.items() if values != [None] * N}
    if num_cut:
        say(f"{num_cut:,} texts were too long for {args.reward_model}, and were cut")


def table_rows(record: dict[str, Any], side_by_side: bool) -> Iterator[dict[str, Any]]:
    samples = [value for name, value in record.items() if name.startswith("sample")]
    cells = [{"response": sample} for sample in samples]
    for cell, score in zip(cells, record.get("scores", ()), strict=False):
        cell["score"] = score
    if side_by_side:
        cells = [cells[0] | {f"versus: {name}": value for name, value in cells[1].items()}]
    for n, cell in enumerate(cells):
        yield {"query": "" if n else record["query"], **cell}


def main(args: Args) -> None:
    records = sample_records(args, runs.connect(single_process=True))
    if args.output:
        runs.write_records(args.output, records)
    else:
        title = args.base_model + (f" versus {args.versus}" if args.versus else "")
        runs.show_table(title, [row for record in records for row in table_rows(record, bool(args.versus))])


if __name__ == "__main__":
    runs.main(main, preset_args)
