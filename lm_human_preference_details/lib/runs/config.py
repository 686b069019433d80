"""config.json: what a run was started with, and whether a new command may continue it."""

import hashlib
import inspect
import platform
import secrets
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, TypeVar

from accelerate import Accelerator

from lm_human_preference_details.lib import earlier
from lm_human_preference_details.lib.data import hub
from lm_human_preference_details.lib.data.sources import PACKAGE
from lm_human_preference_details.lib.messages import UserError, brief, flag
from lm_human_preference_details.lib.options import FREE, Options, as_dict, defaults_of, flatten, marks_of
from lm_human_preference_details.lib.protocols import RunOptions
from lm_human_preference_details.lib.runs.files import damaged, read_json
from lm_human_preference_details.lib.runs.privacy import without_credentials

R = TypeVar("R", bound=RunOptions)
FORMAT_VERSION = 1
STAGES = ("sft", "reward", "policy", "dpo", "distillation")  # those that may read from the hub
PACKAGES = ("lm-human-preference-details", "torch", "transformers", "accelerate", "numpy")


class Provenance(Protocol):
    """What config.json records of a script's inputs."""

    fingerprints: dict[str, str]  # of the contents, by the option that names the data or model
    notes: dict[str, Any]  # further entries


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def code_hash(thing: Any) -> str | None:
    """Of the file that defines a module, class or function."""
    with suppress(OSError, TypeError):
        return hashlib.sha256(Path(inspect.getfile(getattr(thing, "func", thing))).read_bytes()).hexdigest()
    return None


def code_of(args: Options) -> dict[str, Any]:
    """Hashes of the script that defines `args` and of the trainers that it imports, and the release they are from."""
    script = inspect.getmodule(type(args))
    imported = [module for _, module in inspect.getmembers(script, inspect.ismodule)]
    trainers = {module.__name__: code_hash(module) for module in imported if "train_" in module.__name__}
    is_copy = not Path(getattr(script, "__file__", "")).resolve().is_relative_to(PACKAGE.resolve())
    return {"script": code_hash(script), **trainers, "release": version_of(PACKAGES[0]), "is_copy": is_copy}


def make_config(args: Options, inputs: Provenance | None, accelerator: Accelerator) -> dict[str, Any]:
    config: dict[str, Any] = {"format_version": FORMAT_VERSION, **as_dict(args), "code": code_of(args)}
    for name, value in inputs.notes.items() if inputs else ():
        group, _, leaf = name.rpartition(".")
        (config[group] if group else config)[leaf] = value
    return without_credentials(config) | {
        "mixed_precision": accelerator.mixed_precision,
        "num_processes": accelerator.num_processes,
        "device": accelerator.device.type,
        "fingerprints": inputs.fingerprints if inputs else {},
        "commits": hub.commits(),
        "versions": {"python": platform.python_version(), **{package: version_of(package) for package in PACKAGES}},
        "wandb_id": secrets.token_hex(6),
    }


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    check_version(path, config)
    prints = config.setdefault("fingerprints", {})  # the small scripts take none
    if not isinstance(prints, dict) or not {"wandb_id", "code"} & config.keys():
        raise damaged(path, "entries are missing")
    if isinstance(config.get("task"), dict):
        config["task"] = earlier.task_options(config["task"])
    return config


def check_version(path: Path, stored: dict[str, Any]) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise damaged(path, "it has no format_version")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it.")


def check_same_run(folder: Path, stored: dict[str, Any], config: dict[str, Any], args: Options) -> None:
    """Data and models are compared by content, so they may move. An option newer than the run counts as its default."""
    old = defaults_of(args) | earlier.completed(without_credentials(flatten(stored)))
    old_prints = earlier.group(old, "fingerprints")
    new = flatten(config)
    is_ours = stored.get("versions", {}).get(PACKAGES[0]) == version_of(PACKAGES[0])
    misread = "" if is_ours else " (if the data has not, the earlier release misread it: see CHANGELOG.md)"
    changes = []
    contents = []
    for option, marks in (marks_of(args) | {"mixed_precision": [str]}).items():
        prints = [side.get(option) for side in (old_prints, config["fingerprints"])]
        same = prints[0] == prints[1] if all(prints) else old.get(option) == new[option]
        more = [side.get(f"{option}/more") for side in (old_prints, config["fingerprints"])]
        if (same and (more[0] == more[1] or not all(more))) or FREE in marks:
            continue
        if old.get(option) == new[option]:
            contents.append(f"what {flag(option)} ({new[option]}) gives has changed" + misread)
        else:
            changes.append(f"{flag(option)} was {brief(old.get(option), 200)} and is now {brief(new[option], 200)}")
    if changes := changes or contents:  # a new length changes the tokens too: name the cause alone
        advice = "Restore that to continue it, or use another --run-dir."
        if (folder / "model").is_dir() and any("total-episodes" in change for change in changes):
            advice += f" To train its model further, add --initial-policy {folder / 'model'} in the new one."
        raise UserError(f"{folder} holds another run: {'; '.join(changes)}. {advice}")


def stored_configs(run_dir: str | None, stage: str) -> list[Path]:
    """That of the stage, and for PPO that of the reward stage before it, as far as they exist."""
    stages = (stage, "reward") if stage == "policy" else (stage,)
    return [path for name in stages if run_dir and (path := Path(run_dir, name, "config.json").expanduser()).exists()]


def keep_commits(run_dir: str | None) -> None:
    """Begin a run. Whatever one of its stages has read from the hub, it will read again at the same commit."""
    paths = Path(run_dir).expanduser().glob("*/config.json") if run_dir else ()
    configs = [read_config(path) for path in paths if path.parent.name in STAGES]
    # An earlier release recorded no commit. The cache then has the best guess, which we must not let the hub update.
    is_earlier = any(earlier.is_from_full_script(config) and "commits" not in config for config in configs)
    hub.begin_run(run_dir, prefers_cache=is_earlier)
    for config in configs:
        hub.pin(config.get("commits", {}))


def stored_options(run_dir: str | None, stage: str) -> dict[str, Any]:
    return next((flatten(read_config(path)) for path in stored_configs(run_dir, stage)), {})


def stored_format(run_dir: str | None, stage: str) -> dict[str, Any]:
    """How a run has read text so far, and the date that its chat template prints. Empty for a new run."""
    for path in stored_configs(run_dir, stage):
        config = read_config(path)
        reward_model = path.parents[1] / "reward/model/config.json"
        if "text_format" not in config and reward_model.exists():  # where the small scripts record it
            config["text_format"] = read_json(reward_model).get("text_format", {})
        return earlier.text_format(flatten(config), path)
    return {}


def as_started(args: R, stage: str) -> R:
    """`args`, with the defaults that its run began with in place of today's."""
    stages = {path.parent.name: flatten(read_config(path)) for path in stored_configs(args.run_dir, stage)}
    return earlier.with_first_defaults(args, stages.get(stage, {}), list(stages.values()))
