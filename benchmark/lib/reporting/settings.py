"""Which task a run is of, and where its settings differ from those of its reference."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lib.reporting.curves import REFERENCE, Logged
from lm_human_preference_details import train_policy_accelerate as policy
from lm_human_preference_details import train_reward_accelerate as reward
from lm_human_preference_details.lib.inputs import resolved_penalty
from lm_human_preference_details.lib.messages import flag
from lm_human_preference_details.lib.options import FREE, flatten, marks_of
from lm_human_preference_details.lib.runs.discovery import PRESET_LABELS

OWN_TASK = "own task"
LABELS = PRESET_LABELS | {task: f"{task}/labels.jsonl" for task in ("mini", "demo")}
ALIASES = {"gpt2": "openai-community/gpt2"}
TOKEN_IDS = {".": 13, "\n": 198}  # in GPT-2, and the first in the mini task's model too
# Precision is among these: whether it harms the curves is just what a report is for.
MAY_DIFFER = {"seed", "preset", "trained_model", "save_rollouts", "tf32", "frozen_dtype", "max_train", "max_test"}
MAY_DIFFER |= {"eval_dataset"}  # evaluation changes no curve
# The mini task as OpenAI's code read it. The small scripts record digests, and the full ones fingerprints.
MINI = json.loads((REFERENCE / "mini_content.json").read_text())
KINDS = ("digests", "fingerprints")


def task_of(run: Logged, stand_in: bool = False) -> str:
    """The task whose labels the run's reward model learned. Labels that stand in for others have their preset's."""
    if stand_in:
        return run.config.get("preset", "sentiment")  # the small scripts have none, and its defaults
    if any((run.reward_config or {}).get(f"{kind}.label_dataset") == MINI[f"{kind}.label_dataset"] for kind in KINDS):
        return "mini"
    return next((task for task, name in LABELS.items() if run.labels.endswith(name)), OWN_TASK)


def stage_differences(actual: dict[str, Any], wanted: dict[str, Any], defaults: Any) -> list[str]:
    """An option newer than a run counts as its default. Data and models may move if their contents agree."""
    found = []
    marks = marks_of(defaults)
    for option, default in flatten(asdict(defaults)).items():
        ours = actual.get(option, default)
        theirs = wanted.get(option, default)
        if option == "task.penalty_reward_value":
            ours = resolved_penalty(ours, is_outside_reward=False)
            theirs = resolved_penalty(theirs, is_outside_reward=False)
        keys = [f"{kind}.{option}{more}" for kind in KINDS for more in ("", "/more")]
        agree = [actual[key] == wanted[key] for key in keys if actual.get(key) and wanted.get(key)]
        may_differ = FREE in marks[option] or option.split(".")[-1] in MAY_DIFFER
        if may_differ or (all(agree) if agree else ours == theirs):
            continue
        cause = "other data" if "dataset" in option else "other hyperparameters"
        cause = "another model" if option == "base_model" else cause
        how = "has other content" if ours == theirs else f"is {ours!r}, not {theirs!r}"
        found.append(f"{cause}: {flag(option)} {how}")
    return found


def differences(run: Logged, wanted: dict[str, Any], wanted_reward: dict[str, Any] | None) -> list[str]:
    found = stage_differences(run.config, wanted, policy.Args())
    if run.reward_config and wanted_reward:
        unused = {name: x for name, x in run.reward_config.items() if re.search("truncate|penalty", name)}
        in_reward = stage_differences(run.reward_config, wanted_reward | unused, reward.Args())
        found += [f"{text} in the reward stage" for text in in_reward]
    elif (labels := run.config.get("rewards.label_dataset")) != wanted.get("rewards.label_dataset"):
        found.append(f"other data: its labels are {labels!r}, not {wanted.get('rewards.label_dataset')!r}")
    return found


def ends_alike(name: str, original: str) -> bool:
    """The owner or folder must agree too, as anyone may call a model gpt2, or a file queries.txt."""
    return Path(ALIASES.get(name, name)).parts[-2:] == Path(original).parts[-2:]


def differences_from_preset(run: Logged, task: str, stand_in: bool) -> list[str]:
    """A local copy of the preset's model or queries, under the same name, counts as them. Of mini, only if intact."""
    wanted, wanted_reward = (flatten(asdict(trainer.preset_args(task))) for trainer in (policy, reward))
    same = dict(MINI) if task == "mini" else {}
    if stand_in:
        same = {key: content for key, content in same.items() if "dataset" not in key}
    model = str(run.config.get("base_model"))
    if ends_alike(model, wanted["base_model"]):
        same["base_model"] = model
    queries = str(run.config.get("task.query_dataset"))
    is_hub_copy = task != "mini" and Path(wanted["task.query_dataset"]).name in Path(queries).parts
    if stand_in or is_hub_copy or ends_alike(queries, wanted["task.query_dataset"]):
        same["task.query_dataset"] = queries
    wanted |= same
    wanted["task.truncate_token"] = TOKEN_IDS[wanted["task.truncate_token"]]
    wanted["rewards.label_dataset"] = run.config.get("rewards.label_dataset")
    wanted_reward |= same | {"label_dataset": run.labels, "labels.num_train": wanted_reward["labels.max_train"]}
    return differences(run, wanted, wanted_reward)
