"""Where a policy run finds its reward model, and the labels that it was trained on."""

import os
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from lm_human_preference_details.lib import earlier
from lm_human_preference_details.lib.data.sources import find_copy, is_local
from lm_human_preference_details.lib.messages import UserError, flag
from lm_human_preference_details.lib.options import as_dict
from lm_human_preference_details.lib.protocols import StageOptions
from lm_human_preference_details.lib.runs.config import read_config, stored_format
from lm_human_preference_details.lib.runs.privacy import without_credentials

PRESET_LABELS = {
    "sentiment": "sentiment/offline_5k.json",
    "descriptiveness": "descriptiveness/offline_5k.json",
    "tldr": "tldr/online_45k.json",
    "cnndm": "cnndm/online_45k.json",
}
# No reward model depends on these.
PPO_ONLY = ("truncate_token", "truncate_after", "penalty_reward_value")
QUERY_SOURCE = ("query_dataset", "shuffle", "start_text", "end_text")


def reward_model_in(name: str) -> str:
    """A run, or its reward stage, stands for its model."""
    folders = [Path(name).expanduser() / inner for inner in ("reward/model", "model", "")]
    return next((str(folder) for folder in folders if (folder / "config.json").exists()), name)


def own_reward_model(run_dir: str | None) -> str | None:
    """The one that the run was started with, even if a newer one has appeared, or else that of its own first stage."""
    if not run_dir:
        return None
    run = Path(run_dir).expanduser()
    own = os.path.join(Path(run_dir).name, "reward", "model")
    if (run / "policy/config.json").exists():
        recorded = read_config(run / "policy/config.json").get("rewards", {}).get("trained_model")
        if recorded and not recorded.endswith(own) and os.path.exists(recorded):
            return recorded
    if (run / "reward/config.json").exists() and not (run / "reward/model").is_dir():
        raise UserError(f"the reward stage in {run} has not finished. Continue it, or give --rewards.trained-model.")
    return str(run / "reward/model") if (run / "reward/model").is_dir() else None


def newest_reward_model(args: StageOptions) -> str:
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


def differences(config: dict[str, Any], args: StageOptions) -> list[str]:
    task = without_credentials(config.get("task", {}))
    found = [
        f"task.{name}"
        for name, value in without_credentials(as_dict(args.task)).items()
        if name not in PPO_ONLY and task.get(name, value) != value
    ]
    if config.get("base_model") != args.base_model:
        found.append("base_model")
    if not str(config.get("label_dataset")).endswith(PRESET_LABELS.get(args.preset, "")):  # a local copy counts
        found.append("label_dataset")
    return found


def reward_stage_of(reward_config: PretrainedConfig | None) -> dict[str, Any]:
    """What is known of a reward model's training. Its own folder is for sharing, so the paths are in its run's."""
    if reward_config is None:
        return {}
    folder = Path(reward_config.name_or_path or "").resolve()
    is_in_run = folder.parts[-2:] == ("reward", "model") and (folder.parent / "config.json").exists()
    return reward_config.to_dict() | (read_config(folder.parent / "config.json") if is_in_run else {})


def labels_of(reward_config: PretrainedConfig | None) -> str:
    """Where a reward model's labels are: where they were, or else under the same name from here."""
    stage = reward_stage_of(reward_config)
    source = stage.get("label_source")
    name = stage.get("label_dataset", "")
    if not source or source.startswith("<"):  # or they came from Python
        raise UserError("--task.query-dataset is needed: this reward names no labels whose prompts could serve.")
    if sha256 := stage.get("label_sha256"):  # their URL is not recorded whole
        if not (copy := find_copy(source, sha256)):
            raise UserError(f"the download of {source} has left the cache. Give its URL as --task.query-dataset.")
        return str(copy)
    if os.path.isabs(source) and not is_local(source) and not is_local(name):
        raise UserError(f"the labels are no longer at {source}. Give them as --task.query-dataset.")
    return source if is_local(source) else name


def task_of(config: dict[str, Any]) -> dict[str, Any]:
    """From a stage's config.json: how its model reads and answers. Fine-tuning has those options outside a task."""
    own = {name: config[name] for name in ("chat_template", "special_tokens", "query_keep") if name in config}
    task = config.get("task") or own | {"stop_at_eos": True, "truncate_token": None, "penalty_reward_value": None}
    form = config.get("text_format", {})
    if form.get("special_tokens") and not form.get("chat"):  # a Llama-style tokenizer needs no flag for that
        task = task | {"special_tokens": True}
    return {name: value for name, value in task.items() if name not in QUERY_SOURCE}


def stored_task(stage: Path) -> dict[str, Any]:
    """`task_of` the stage in this folder, for a model that does not record its own."""
    form = stored_format(str(stage.parent), stage.name)
    return earlier.group({}, "task") | task_of(read_config(stage / "config.json") | {"text_format": form})
