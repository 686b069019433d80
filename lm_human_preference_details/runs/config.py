"""config.json: what a run was started with, and whether a new command may continue it."""

import platform
import secrets
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from lm_human_preference_details.messages import UserError, brief, flag
from lm_human_preference_details.runs.files import damaged, read_json

FORMAT_VERSION = 1
PACKAGES = ("lm-human-preference-details", "torch", "transformers", "accelerate", "numpy")

# Options that change no result beyond rounding, and so may differ when a run is continued.
FREE_OPTIONS = {
    *("run_dir", "exp_name", "track", "wandb_project_name", "wandb_entity", "save_interval", "preview_dataset"),
    *("micro_batch_size", "sampling_micro_batch_size", "compile", "port"),
}


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"ppo": {"lr": 1}} -> {"ppo.lr": 1}"""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def make_config(args: Any, fingerprints: dict[str, str], notes: dict[str, Any], accelerator: Any) -> dict[str, Any]:
    config: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(args)}
    for name, value in notes.items():
        group, _, leaf = name.rpartition(".")
        (config[group] if group else config)[leaf] = value
    return config | {
        "mixed_precision": accelerator.mixed_precision,
        "num_processes": accelerator.num_processes,
        "device": accelerator.device.type,
        "fingerprints": fingerprints,
        "versions": {"python": platform.python_version(), **{package: version_of(package) for package in PACKAGES}},
        "wandb_id": secrets.token_hex(6),
    }


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    check_version(path, config)
    if not isinstance(config.get("fingerprints"), dict) or "wandb_id" not in config:
        raise damaged(path, "entries are missing")
    return config


def check_version(path: Path, stored: dict[str, Any]) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise damaged(path, "it has no format_version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
        )


def check_same_run(folder: Path, stored: dict[str, Any], config: dict[str, Any], args: Any) -> None:
    """Data and models are compared by content, so they may move. An option newer than the run counts as its default."""
    old, new = flatten(asdict(type(args)())) | flatten(stored), flatten(config)
    changes, contents = [], []
    for option in [*flatten(asdict(args)), "mixed_precision"]:
        prints = [side["fingerprints"].get(option) for side in (stored, config)]
        same = prints[0] == prints[1] if all(prints) else old.get(option) == new[option]
        if same or option.split(".")[-1] in FREE_OPTIONS:
            continue
        if old.get(option) == new[option]:
            contents.append(f"what {flag(option)} ({new[option]}) gives has changed")
        else:
            changes.append(f"{flag(option)} was {brief(old.get(option), 200)} and is now {brief(new[option], 200)}")
    if changes := changes or contents:  # a new length changes the tokens too: name the cause alone
        raise UserError(
            f"{folder} holds another run: {'; '.join(changes)}. Restore that to continue it, or use another --run-dir."
        )
