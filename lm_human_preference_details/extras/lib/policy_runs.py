"""A PPO run made with --save-rollouts, opened again: its episodes, its reward, and the model that it started from."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.lib import data, earlier, models
from lm_human_preference_details.lib.data import hub
from lm_human_preference_details.lib.messages import UserError, first_line, say
from lm_human_preference_details.lib.options import flatten
from lm_human_preference_details.lib.runs.config import read_config

Episode = tuple[str, str, float, float]  # query, response, score, the response's log-probability
HOLD_OUT_EVERY = 5


def read_episode(line: bytes) -> Episode:
    record = json.loads(line)
    query, response = record["query"], record["response"]
    score, logprob = float(record["score"]), math.fsum(record["logprobs"])
    if not (isinstance(query, str) and query and isinstance(response, str) and math.isfinite(score + logprob)):
        raise ValueError("a field has the wrong kind of value")
    (query + response).encode()  # half of a surrogate pair is no text
    return query, response, score, logprob


def read_episodes(path: Path) -> list[Episode]:
    episodes, number = [], 0
    try:
        with path.open("rb") as file:
            for line in file:
                number += 1
                try:
                    episodes.append(read_episode(line))
                except ValueError:
                    if line.strip() and line.endswith(b"\n"):  # a killed run may leave half a line at the end
                        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{path}, line {number} is not an episode ({reason}).") from None
    return episodes


class PolicyRun:
    """The episodes of a fifth of the prompts are `held_out`, the rest `episodes`. Both are in the order of training."""

    def __init__(self, folder: str, at_least: int, accelerator: Accelerator) -> None:
        run = Path(folder).expanduser()
        self.dir, self.accelerator = run / "policy" if (run / "policy").is_dir() else run, accelerator
        if not (self.dir / "rollouts.jsonl").is_file():
            raise UserError(
                f"--source {folder} has no policy/rollouts.jsonl. Give bandit or darkroom alone, "
                "or the folders of PPO runs made with --save-rollouts."
            )
        self.read_settings(read_config(self.dir / "config.json"))
        episodes = read_episodes(self.dir / "rollouts.jsonl")
        self.fingerprint = hashlib.sha256(json.dumps(episodes).encode()).hexdigest()
        # By the prompt's text alone, so that no run trains on what another holds out.
        fresh = {query for query, *_ in episodes if ppo.seed_for(query) % HOLD_OUT_EVERY == 0}
        self.episodes = [episode for episode in episodes if episode[0] not in fresh]
        self.held_out = [episode for episode in episodes if episode[0] in fresh]
        counts = f"{len(self.episodes):,} episodes to train on and {len(self.held_out):,} with other prompts to test on"
        if min(len(self.episodes), len(self.held_out)) < at_least:
            raise UserError(f"{folder} has {counts}; both must reach --history-length, {at_least}.")
        say(f"{folder}: {counts}")
        if self.function and not self.scores_as_recorded(episodes[:16]) and not self.is_random(episodes[:16]):
            raise UserError(f"the reward function of {folder} no longer gives the scores that it recorded. Restore it.")

    def read_settings(self, config: dict[str, Any]) -> None:
        """Whatever the evaluation will need is looked for now, before any training."""
        try:
            self.task = ppo.Task(**config["task"])
            self.base_model, function = config["base_model"], config["rewards"]["function"]
            places = [str(self.dir.resolve().parent / "reward/model"), config["rewards"]["trained_model"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.dir / 'config.json'} is not that of a PPO run (it lacks {error}).") from None
        self.read_same_commits(config)
        self.tokenizer = models.load_tokenizer(self.base_model)
        stored = earlier.group(flatten(config), "text_format")
        self.format = models.load_text_format(self.base_model, self.tokenizer, self.task, stored)
        self.function = models.load_reward_function(function) if function else None
        if not function:  # the run's folder may have moved
            wanted = config["fingerprints"].get("rewards.trained_model", "").split(" ")[0]  # less any mark
            if not (found := [place for place in places if place and models.model_fingerprint(place) == wanted]):
                raise UserError(f"the reward model of {self.dir} is no longer at {places[1]}. Put it back there.")
            self.reward_model = found[0]
            classes = models.classes_of(models.load_config(self.reward_model))
            self.good_class = earlier.good_class(flatten(config), classes)

    def read_same_commits(self, config: dict[str, Any]) -> None:
        """Its base model and its classifier must be the ones that it was trained with."""
        commits = {name: commit for name, commit in config.get("commits", {}).items() if name.startswith("model ")}
        for name, commit in commits.items():
            if hub.commits().get(name, commit) != commit:
                raise UserError(f"{self.dir} read another commit of the {name} than the runs before it. Leave it out.")
        hub.pin(commits)

    @cached_property
    def scorer(self) -> Callable[..., Tensor]:
        if self.function:
            return partial(ppo.function_scores, self.function, self.accelerator)
        return ppo.Scorer(self.reward_model, self.tokenizer, 32, self.accelerator, good_class=self.good_class)

    @cached_property
    def base_lm(self) -> Any:
        return ppo.load_model(AutoModelForCausalLM, self.base_model, self.accelerator)

    def score(self, queries: list[str], responses: list[str]) -> list[float]:
        """As PPO scored its own: at most a response's length, truncated and penalised by the task's rules."""
        R, device = self.task.response_length, self.accelerator.device
        tokens = data.encode(self.tokenizer, responses, sampled=True)
        end = list(self.format.end_tokens[:1])  # a completion that is written down has ended
        rows = torch.tensor([(ids + end + [ppo.PAD] * R)[:R] for ids in tokens], device=device)
        prompts, ids = self.prompts(queries)
        return ppo.score_responses(self.scorer, ppo.pad_left(ids, device), rows, self.task, prompts).tolist()

    def prompts(self, queries: list[str]) -> tuple[data.Prompts, list[list[int]]]:
        texts = queries if self.format.is_original else list(map(self.format.fit, queries))
        return data.Prompts(self.format, texts), [self.format.query(text)[-self.task.query_length :] for text in texts]

    def scores_as_recorded(self, episodes: list[Episode]) -> bool:
        """Half are enough: a response's text does not always give back the tokens that were sampled."""
        queries, responses, scores, _ = map(list, zip(*episodes, strict=True))
        return bool(np.isclose(self.score(queries, responses), scores, atol=1e-3).mean() >= 0.5)

    def is_random(self, episodes: list[Episode]) -> bool:
        queries, responses, *_ = map(list, zip(*episodes, strict=True))
        return not np.array_equal(self.score(queries, responses), self.score(queries, responses))

    def base_responses(self, queries: list[str]) -> list[str]:
        task, lm = self.task, self.base_lm
        (prompts, rows), affixes = self.prompts(queries), (task.query_prefix, task.query_suffix)
        prefix, suffix = data.encode(self.tokenizer, affixes)
        stock = self.format.special_tokens
        contexts = prompts.contexts(rows, *affixes) if stock else [prefix + ids + suffix for ids in rows]
        noise = ppo.gumbel_noise(lm, len(queries), task.response_length, int(torch.randint(2**31, ())))
        padded, ends = ppo.pad_left(contexts, lm.device), self.format.end_tokens
        responses, _, _ = ppo.sample_responses(lm, padded, noise, task.temperature, ends)
        return prompts.as_text(ppo.pad_left(rows, lm.device), responses)[1]


def run_by_run(method: Callable[..., list[Any]], owners: list[PolicyRun], *columns: list[str]) -> list[Any]:
    """Row i of the columns belongs to `owners[i]`. Each run gets its rows in one batch."""
    results: dict[int, Any] = {}
    for run in dict.fromkeys(owners):
        rows = [row for row, owner in enumerate(owners) if owner is run]
        results |= zip(rows, method(run, *([column[row] for row in rows] for column in columns)), strict=True)
    return [results[row] for row in range(len(owners))]
