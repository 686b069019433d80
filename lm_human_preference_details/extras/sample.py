"""Continue queries with a base or trained model: N samples each, to the screen or to JSON Lines.

    python lm_human_preference_details/extras/sample.py --preset demo --num-queries 4
    python lm_human_preference_details/extras/sample.py --preset demo --base-model runs/NAME/policy/model \\
        --reward-model runs/NAME/reward/model --output samples.jsonl

Queries and samples are made by the trainers' own code, at the task's temperature, and are not truncated. A record has
OpenAI's layout (query, sample0, sample1, ...), so it becomes a label once `best` is added: see judge.py.
The queries come in the order that training reads them, so give another --task.query-dataset for unseen ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from lm_human_preference_details import checks, data, runs
from lm_human_preference_details import train_policy_accelerate as ppo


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
    num_queries: int = 8
    """queries to continue"""
    num_samples: int = 4
    """continuations of each"""
    reward_model: str | None = None
    """add this reward model's scores"""
    output: str | None = None
    """a new JSON Lines file; None: print a table"""
    batch_size: int = 64
    """responses sampled at once; it changes no result"""


def preset_args(preset: Any = "sentiment") -> Args:
    trainer = ppo.preset_args(preset)
    return Args(preset=preset, base_model=trainer.base_model, task=trainer.task)


@torch.no_grad()
def continue_queries(lm: Any, contexts: torch.Tensor, first: int, args: Args) -> torch.Tensor:
    """N responses to each context, (B, C) -> (B * N, R). The noise belongs to a query's number, not to its batch."""
    N, R = args.num_samples, args.task.response_length
    noise = torch.cat([ppo.gumbel_noise(lm, N, R, args.seed, "sample", first + i) for i in range(len(contexts))])
    return ppo.sample_responses(lm, contexts.repeat_interleave(N, 0), noise, args.task.temperature)[0]


def sample_records(args: Args, accelerator: Accelerator) -> Iterator[dict[str, Any]]:
    checks.check_ranges(args)
    config, tokenizer = checks.load_base_model_parts(args.base_model)
    checks.check_task(args.task, config, tokenizer)
    if not args.task.query_dataset:
        raise checks.UserError("--task.query-dataset is needed: a file, a folder, a URL or a hub data set.")
    texts = data.load_texts(args.task.query_dataset, tokenizer, args.task.query_length)
    stream = ppo.QueryStream(texts, args.task, accelerator.device)
    lm = ppo.load_model(AutoModelForCausalLM, args.base_model, accelerator)
    scorer = ppo.Scorer(args.reward_model, tokenizer, args.batch_size, accelerator) if args.reward_model else None

    N, step = args.num_samples, max(1, args.batch_size // args.num_samples)
    for first in tqdm(range(0, args.num_queries, step), desc="sampling", unit="batch", disable=None):
        queries, contexts = stream.take(min(step, args.num_queries - first))
        responses = continue_queries(lm, contexts, first, args)
        samples = data.decode(tokenizer, responses)
        scores = scorer(queries.repeat_interleave(N, 0), responses).view(-1, N).tolist() if scorer else None
        for i, query in enumerate(data.decode(tokenizer, queries)):
            record = {"query": query, **{f"sample{n}": samples[i * N + n] for n in range(N)}}
            yield record | ({"scores": scores[i]} if scores else {})


def table_rows(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    samples = [value for name, value in record.items() if name.startswith("sample")]
    for n, sample in enumerate(samples):
        score = {"score": record["scores"][n]} if "scores" in record else {}
        yield {"query": "" if n else record["query"], "response": sample, **score}


def main(args: Args) -> None:
    records = sample_records(args, runs.connect(single_process=True))
    if args.output:
        runs.write_records(args.output, records)
    else:
        runs.show_table(args.base_model, [row for record in records for row in table_rows(record)])


if __name__ == "__main__":
    runs.main(main, preset_args)
