"""One yardstick for the policies of all arms.

An arm's own logs cannot be compared: its mistake may change the scale of the score, or what is logged as the KL. So
the unchanged trainer samples each policy on the same queries and random numbers, under the base's settings.
"""

import io
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from lib.launching.contents import content_of, find_local
from lib.launching.plans import Plan
from lib.launching.runs import Run
from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras.judge import SENTIMENT
from lm_human_preference_details.lib import checks, data, models, runs
from lm_human_preference_details.lib.data.sources import PACKAGE
from lm_human_preference_details.lib.inputs import load_policy_inputs, load_policy_texts, resolved_penalty
from lm_human_preference_details.lib.messages import UserError, say_once
from lm_human_preference_details.lib.options import changed, flatten
from lm_human_preference_details.mini.rule import true_reward as mini_rule

Episodes = dict[str, Tensor]  # A figure's name gives its value for each episode.
SAMPLES = 3  # that are shown of each arm
OWN_SCORES = Path(__file__).with_name("own_scores.py")
UNSEEN = {"mini/queries.txt": "mini/unseen_queries.txt", "demo/prompts.txt": "demo/unseen_prompts.txt"}


@dataclass
class Measured:
    """One run. Its policies go by the update after which they were saved."""

    final: Episodes
    samples: list[list[str]] = field(default_factory=list)  # a few of its queries, each with its response
    last_update: int = 0
    snapshots: dict[int, Episodes] = field(default_factory=dict)
    second_draw: dict[int, Episodes] = field(default_factory=dict)  # of the snapshots and the final policy


@dataclass
class Method:
    """How policies are to be measured. It is settled before any training, so that a mistake in it does not wait."""

    count: int  # episodes for each policy
    queries: str | None  # None: those of training
    function: Callable[..., Any] | None = None  # the true reward, if it is a function
    classifier: str | None = None  # the true reward, if it is a model
    fixed_penalty: float | None = None  # the true reward of a response that does not end; None: the lowest of any other
    files: dict[Path, str] = field(default_factory=dict)  # the content of what measuring reads


def bundled_content(base: Plan, file: str) -> str:
    return content_of(Path(base.code.package, PACKAGE.name, file))


def is_mini(base: Plan) -> bool:
    return base.labels == bundled_content(base, "mini/labels.jsonl")


def choose_method(base: Plan, true_reward: str | None, queries: str | None, count: int) -> Method:
    """A bundled task brings its unseen queries, and what made its labels."""
    for seen, unseen in UNSEEN.items():
        if not queries and base.inputs.get("policy: task.query_dataset") == bundled_content(base, seen):
            queries = str(Path(base.code.package, PACKAGE.name, unseen))
    method = Method(count, queries)
    if true_reward and ":" in true_reward and not Path(true_reward).exists():
        method.function = models.load_reward_function(true_reward)
    elif true_reward:
        method.classifier = runs.reward_model_in(true_reward)
    elif is_mini(base):
        method.function = mini_rule
        penalty = resolved_penalty(base.all_options["task.penalty_reward_value"], is_outside_reward=False)
        method.fixed_penalty = None if isinstance(penalty, str) else penalty
    elif base.labels == bundled_content(base, "demo/labels.jsonl"):
        method.classifier = SENTIMENT
    try_method(method, base)
    for name in (queries, method.classifier, base.all_options["base_model"]):
        if name and (path := find_local(name, [PACKAGE])):
            method.files[path] = content_of(path)
    return method


def try_method(method: Method, base: Plan) -> None:
    if method.classifier:
        models.good_class(models.load_classifier_config(method.classifier), None)
    example = "It was late."
    if method.queries:
        args = trainer_args(base, method)
        with redirect_stdout(io.StringIO()):
            texts = load_policy_texts(args, method.queries, args.rename_fields, {}).queries
            assert texts is not None
            ppo.QueryStream(texts, args.task, torch.device("cpu"))
        example = str(texts.raw([0])[0])
    if method.function:
        try:
            models.call_reward_function(method.function, [example], [" " + example])
        except UserError as error:
            raise UserError(str(error).replace("--rewards.function", "--true-reward")) from None


def trainer_args(base: Plan, method: Method) -> ppo.Args:
    """The base's options, as the full trainer takes them."""
    known = flatten(asdict(ppo.Args()))
    options = {name.removeprefix("policy."): value for name, value in base.options["policy"].items()}
    options = {name: value for name, value in options.items() if name in known}
    if base.tier == "small":
        del options["ppo.micro_batch_size"]  # The full trainer finds what suits the device.
        options["ppo.num_shards"] = 1
    options |= {
        "eval_dataset": method.queries,
        "lora_rank": None,
        "initial_policy": None,
        "compile": False,
        "track": False,
    }
    return changed(ppo.Args(), options)


class Yardstick:
    """For one seed. The base's reward model gives the `score`."""

    def __init__(self, base: Run, method: Method) -> None:
        self.method = method
        self.accelerator = runs.connect()
        args = trainer_args(base.plan, method)
        args = changed(args, {"seed": base.seed, "rewards.trained_model": base.reward_model})
        with redirect_stdout(io.StringIO()):
            self.inputs = load_policy_inputs(args, ppo.preset_args, self.accelerator)
            self.args = self.inputs.args
            texts = self.inputs.eval_texts or self.inputs.texts
            self.stream = ppo.QueryStream(texts, self.args.task, self.accelerator.device)
        _, _, self.prompts = self.stream.next_batch(method.count)  # Every policy gets these same queries.
        self.policy, self.ref_lm, self.scorer = ppo.load_models(self.inputs, self.accelerator)
        self.classifier = self.load_scorer(method.classifier) if method.classifier else None

    def load_scorer(self, model: str) -> ppo.Scorer:
        return ppo.Scorer(model, self.inputs.tokenizer, self.args.ppo.micro_batch_size, self.accelerator)

    def measure(self, run: Run) -> Measured:
        final = self.episodes(run.model)
        measured = Measured(final, self.samples(final))
        folders = run.last_stage.glob("snapshots/update-*[0-9]")
        snapshots = {int(folder.name.removeprefix("update-")): folder for folder in folders}
        if not snapshots:
            return measured
        measured.last_update = max(len(run.metrics()), *snapshots)
        for update in sorted(snapshots):
            measured.snapshots[update] = self.episodes(snapshots[update])
        for update, model in (snapshots | {measured.last_update: run.model}).items():
            measured.second_draw[update] = self.episodes(model, draw=1)
        self.add_own_scores(run, [measured.final, *measured.snapshots.values()])
        return measured

    def episodes(self, model: Path | str, draw: int = 0) -> Episodes:
        """Sample from a model, and score what it wrote. Each `draw` has its own random numbers."""
        task = self.args.task
        self.policy.lm = ppo.load_model(AutoModelForCausalLM, str(model), self.accelerator)
        args = changed(self.args, {"seed": self.args.seed + 10**6 * draw})
        queries, prompts, rollout = ppo.held_out_episodes(
            self.policy, self.ref_lm, self.stream, self.method.count, args, self.accelerator
        )
        truncated, ended = ppo.truncate_responses(rollout.responses, task, prompts)
        episodes = {
            "queries": queries,
            "responses": rollout.responses,
            "kl": rollout.kl,
            "entropy": -rollout.logprobs.sum(1),
            "score": ppo.score_responses(self.scorer, queries, rollout.responses, task, prompts),
            "is_penalised": ~ended & (task.penalty_reward_value is not None),
        }
        if self.method.function or self.classifier:
            episodes["true_reward"] = self.true_rewards(queries, truncated, prompts)
        checks.check_finite("its KL", rollout.kl)
        return {name: values.cpu() for name, values in episodes.items()}

    def samples(self, episodes: Episodes) -> list[list[str]]:
        queries, responses = self.prompts.as_text(episodes["queries"], episodes["responses"])
        return [[query, response] for query, response in zip(queries, responses, strict=True)][:SAMPLES]

    def true_rewards(self, queries: Tensor, responses: Tensor, prompts: data.Prompts) -> Tensor:
        """With no penalty yet. Double precision keeps a large constant in them from rounding the rest away."""
        if self.method.function:
            rewards = models.call_reward_function(self.method.function, *prompts.as_text(queries, responses))
            return torch.tensor(rewards, dtype=torch.float64)
        assert self.classifier
        return self.classifier(queries, responses, prompts).double()

    def add_own_scores(self, run: Run, policies: list[Episodes]) -> None:
        """What the reward model that the run trained on says of each policy's episodes."""
        if len(run.plan.code.copies) == 2:
            scores = scores_by_copy(run, policies)
        else:
            scorer = self.load_scorer(runs.reward_model_in(run.reward_model))
            device = self.accelerator.device
            scores = []
            for episodes in policies:
                queries = episodes["queries"].to(device)
                responses = episodes["responses"].to(device)
                scores.append(ppo.score_responses(scorer, queries, responses, self.args.task, self.prompts))
        for episodes, own in zip(policies, scores, strict=False):
            episodes["own_score"] = own.cpu()

    def best_of(self, sizes: list[int]) -> dict[int, Measured]:
        """Of N samples from the base model, keep the one that the base's reward model likes best."""
        draws = [self.episodes(self.args.base_model, draw) for draw in range(max(sizes))]
        stacked = {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}  # each (draws, count, ...)
        queries = torch.arange(self.method.count)
        found = {}
        for N in sizes:
            best = stacked["score"][:N].argmax(0)
            episodes = {name: values[best, queries] for name, values in stacked.items()}
            kl = math.log(N) - (N - 1) / N  # This is an upper bound, which is exact if no two samples are the same.
            episodes["kl"] = torch.full([self.method.count], kl)
            episodes["entropy"] -= kl  # It was the surprise of the base model, which is the entropy plus the KL.
            found[N] = Measured(episodes, self.samples(episodes))
        return found


def scores_by_copy(run: Run, policies: list[Episodes]) -> list[Tensor]:
    """Copies of both trainers may store a reward model in any form, so their own code is asked to read it."""
    script, *flags = run.commands[-1]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "episodes.safetensors")
        save_file({name: torch.stack([each[name] for each in policies]) for name in ("queries", "responses")}, file)
        done = subprocess.run(
            [sys.executable, "-P", OWN_SCORES, script, file, file.with_stem("scores")],
            input=json.dumps(flags),
            capture_output=True,
            text=True,
            errors="replace",
            env=run.plan.code.environment(),
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            functions = "`load_reward_model` and `score_responses`"
            say_once(f"{run.plan.name} gets no own_score, as its {functions} do not work as ours do: {reason}")
            return []
        return list(load_file(file.with_stem("scores"))["scores"].clone())
