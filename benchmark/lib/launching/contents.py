"""Code, data and models, known by their content. Neither a file's time nor its permissions count."""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from lm_human_preference_details.lib.data import hub, sources

# The options that name what a run reads. No other option's value is ever taken for a path.
MODELS = ("base_model", "policy.rewards.trained_model", "policy.initial_policy")
DATA = (
    "task.query_dataset",
    "reward.label_dataset",
    "policy.ppo.ptx_dataset",
    "policy.eval_dataset",
    "policy.preview_dataset",
)
INPUTS = MODELS + DATA


def hash_of(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def content_of(path: Path) -> str:
    """A hash of a file, or of a folder's files with their names. Hidden files and Python's caches are left out."""
    if path.is_file():
        return sources.checksum(path)
    files = {}
    for file in path.rglob("*"):
        name = file.relative_to(path)
        is_hidden = any(part.startswith((".", "__pycache__")) for part in name.parts)
        if file.is_file() and not is_hidden:
            files[name.as_posix()] = sources.checksum(file)
    return hash_of(files)


def find_local(name: str, folders: list[Path]) -> Path | None:
    """A trainer looks for its input in the working folder, and then in these."""
    for folder in [Path.cwd(), *folders]:
        path = folder / os.path.expanduser(name)
        if os.path.exists(path):
            return path
    return None


def remote_content(option: str, name: str) -> str:
    """A download's hash, or a commit on the hub. Where neither can be told, a value that no earlier run has."""
    if option in MODELS:
        commit = hub.find_commit(name, "model", "main")
    elif sources.is_url(name) or sources.PAPER_LABELS.fullmatch(name):
        return hash_of([sources.checksum(file) for file in sources.find_files(name) or ()])
    else:
        repository = name.partition("@")[0].partition(":")[0]
        branch = sources.HUB_DEFAULTS.get(repository, {}).get("revision", "main")
        commit = hub.find_commit(repository, "dataset", branch)
    return f"{name} at {commit or secrets.token_hex()}"
