"""Which reward model a policy run uses."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_human_preference_details.messages import UserError, flag
from lm_human_preference_details.runs.config import read_config

PRESET_LABELS = {
    "sentiment": "sentiment/offline_5k.json",
    "descriptiveness": "descriptiveness/offline_5k.json",
    "tldr": "tldr/online_45k.json",
    "cnndm": "cnndm/online_45k.json",
}
PPO_ONLY = ("truncate_token", "truncate_after", "penalty_reward_value")  # no reward model depends on these


def reward_model_in(name: str) -> str:
    """A run, or its reward stage, stands for its model."""
    folders = [Path(name).expanduser() / inner for inner in ("reward/model", "model", "")]
    return next((str(folder) for folder in folders if (folder / "config.json").exists()), name)


def find_reward_model(args: Any) -> str:
    if args.rewards.trained_model:
        return reward_model_in(args.rewards.trained_model)
    if args.run_dir:
        run = Path(args.run_dir).expanduser()
        if (run / "policy/config.json").exists():  # a continued run keeps its own, even if a newer one has appeared
            recorded = read_config(run / "policy/config.json").get("rewards", {}).get("trained_model")
            if (
                recorded
                and not recorded.endswith(os.path.join(run.name, "reward", "model"))
                and os.path.exists(recorded)
            ):
                return recorded
        if (run / "reward/model").is_dir():
            return str(run / "reward/model")
        if (run / "reward/config.json").exists():
            raise UserError(
                f"the reward stage in {run} has not finished. Continue it first, or give --rewards.trained-model."
            )
    return newest_reward_model(args)


def newest_reward_model(args: Any) -> str:
    models = [*Path("runs").glob("*/reward/model"), *Path("runs").glob("*/*/reward/model")]
    nearest = ""
    for model in sorted(models, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            different = differences(read_config(model.parent / "config.json"), args)
        except UserError:
            continue
        if not different:
            return str(model)
        nearest = nearest or f" The newest one, {model}, has another {', '.join(map(flag, different))}."
    raise UserError(
        f"no finished reward model under runs/ is for this task and base model.{nearest} "
        "Train one with train_reward_accelerate.py, or give its folder as --rewards.trained-model."
    )


def differences(config: dict[str, Any], args: Any) -> list[str]:
    task = config.get("task", {})
    found = [
        f"task.{name}" for name, value in asdict(args.task).items() if name not in PPO_ONLY and task.get(name) != value
    ]
    if config.get("base_model") != args.base_model:
        found.append("base_model")
    if not str(config.get("label_dataset")).endswith(PRESET_LABELS.get(args.preset, "")):  # a local copy counts
        found.append("label_dataset")
    return found
