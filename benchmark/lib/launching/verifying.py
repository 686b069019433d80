"""Has a run done what its plan says? A script may change its options after it has read them, and a file may change."""

import json
import re
from pathlib import Path
from typing import Any

from lib.launching.contents import INPUTS, content_of
from lib.launching.plans import TRAINED_MODEL, Plan, shown
from lib.launching.runs import Run
from lm_human_preference_details import train_both_accelerate as both
from lm_human_preference_details.lib import data, models
from lm_human_preference_details.lib.messages import flag
from lm_human_preference_details.lib.options import FREE, flatten, marks_of
from lm_human_preference_details.lib.runs import reward_model_in
from lm_human_preference_details.lib.runs.privacy import public_url

# Where the plan leaves one of these open, the trainer fills it in.
FILLED_IN = ("micro_batch_size", "labels.num_train", "exp_name", "good_class")
# A run that is continued has recorded its first command. Its trainer compares the inputs by their content.
MAY_CHANGE = {name for name, marks in marks_of(both.Args()).items() if FREE in marks} | set(INPUTS)
MAY_CHANGE.remove("policy.snapshot_interval")


def changed_input(files: dict[Path, str]) -> str | None:
    for path, content in files.items():
        if content_of(path) != content:
            return f"{path} has changed since the command began. Repeat the command."
    return None


def changed_commit(plan: Plan) -> str | None:
    for repository, commit in plan.commits.items():
        if commit and repository.cached_commit() not in (commit, None):
            return f"{repository.name} has got a new commit on the hub since the command began. Repeat the command."
    return None


def departure_from_plan(run: Run) -> str | None:
    """The first option that a stage's config.json records otherwise. A copy need not write one."""
    for stage, options in run.plan.options.items():
        path = run.folder / stage / "config.json"
        if not path.exists():
            continue
        try:
            config = flatten(json.loads(path.read_text()))
        except (ValueError, AttributeError):
            return f"{path} cannot be read"
        for option, planned in (options | {"seed": run.seed}).items():
            entry = re.sub(r"^(reward|policy|dpo)\.", "", option)
            if entry in config and not agrees(run, option, planned, config[entry]):
                return f"{path} has {flag(option)} {shown(config[entry])}, and the plan has {shown(planned)}"
    return None


def agrees(run: Run, option: str, planned: Any, recorded: Any) -> bool:
    if run.is_continued and option in MAY_CHANGE:
        return True
    if option == TRAINED_MODEL:
        used = recorded or str(run.folder / "reward/model")
        return place_of(used) == place_of(run.reward_model)
    if option == "task.truncate_token" and isinstance(planned, str) and isinstance(recorded, int):
        tokenizer = models.load_tokenizer(run.plan.all_options["base_model"])
        return recorded == data.token_id(tokenizer, planned)
    is_open = planned is None and option.endswith(FILLED_IN)
    is_open |= planned == "auto" and option == "task.penalty_reward_value" and recorded in (-1, "lowest")
    return is_open or recorded in (planned, public_url(planned))


def place_of(reward_model: str) -> Path:
    return Path(reward_model_in(reward_model)).expanduser().resolve()
