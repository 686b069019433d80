"""One yardstick for the final policies of all arms.

An arm's own logs cannot be compared: its mistake may change the scale of the score, or what is logged as the KL. So
the unchanged trainer samples each final policy on the same queries and random numbers, under the base's settings.
"""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from lib.ablation.arms import BASE, Arm
from lm_human_preference_details import models, runs
from lm_human_preference_details import train_both_accelerate as both
from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.messages import say
from lm_human_preference_details.options import changed
from lm_human_preference_details.runs.files import read_json, write_json

__all__ = ["Results", "Yardstick", "measure"]

Results = dict[str, dict[str, list[float]]]  # arm: figure: a value for each seed


class Yardstick:
    def __init__(self, options: both.Args, seed: int, reward_model: Path, true_reward: str | None) -> None:
        self.accelerator = accelerator = runs.connect()
        given = ppo.Args(**both.stage_args(options, options.policy))
        given = changed(
            given, {"seed": seed, "track": False, "lora_rank": None, "initial_policy": None, "compile": False}
        )
        with redirect_stdout(io.StringIO()):
            self.args, inputs = ppo.load_inputs(
                changed(given, {"rewards.trained_model": str(reward_model)}), accelerator
            )
        self.policy, self.ref_lm, scorer = ppo.load_models(self.args, inputs, accelerator)
        self.stream = ppo.QueryStream(inputs.eval_texts or inputs.texts, self.args.task, accelerator.device)
        self.scorers = {"score": scorer}
        if true_reward and ":" in true_reward and not Path(true_reward).exists():
            inputs.reward_function = models.load_reward_function(true_reward)
            self.scorers["true_reward"] = partial(ppo.function_scores, inputs, accelerator)
        elif true_reward:
            size = self.args.ppo.micro_batch_size
            self.scorers["true_reward"] = ppo.Scorer(true_reward, inputs.tokenizer, size, accelerator)

    def episodes(self, model: Path | str, count: int, draw: int = 0) -> dict[str, torch.Tensor]:
        """Each episode's KL and scores. These are truncated and penalised as in PPO. Each `draw` has its own noise."""
        self.policy.lm = ppo.load_model(AutoModelForCausalLM, str(model), self.accelerator)
        args, stream = changed(self.args, {"seed": self.args.seed + 10**6 * draw}), self.stream
        queries, rollout = ppo.held_out_episodes(self.policy, self.ref_lm, stream, count, args, self.accelerator)
        return {"kl": rollout.kl} | {
            name: ppo.score_responses(scorer, queries, rollout.responses, args.task, stream.prompts)
            for name, scorer in self.scorers.items()
        }


def measure(
    output: Path, arms: Sequence[Arm], seeds: Sequence[int], options: both.Args, true_reward: str | None, count: int
) -> Results:
    """Of the arms that have finished every seed. A run keeps its figures, in measured.json."""
    finished = [arm for arm in arms if all((arm.folder / f"seed{seed}/policy/model").is_dir() for seed in seeds)]
    results: Results = {arm.name: {} for arm in finished}
    for seed in seeds:
        say(f"Measuring seed {seed}")
        yardstick: Any = cache(
            partial(Yardstick, options, seed, output / BASE / f"seed{seed}/reward/model", true_reward)
        )
        for arm in finished:
            path, key = arm.folder / f"seed{seed}/measured.json", f"{count} episodes, true reward {true_reward}"
            known = read_json(path) if path.exists() else {}
            if key not in known:
                episodes = yardstick().episodes(path.with_name("policy") / "model", count)
                write_json(path, known := known | {key: {name: x.mean().item() for name, x in episodes.items()}})
            for name, value in known[key].items():
                results[arm.name].setdefault(name, []).append(round(value, 5))
    return results
