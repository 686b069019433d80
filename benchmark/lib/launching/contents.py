"""Code, data and models, known by their content. Neither a file's time nor its permissions count."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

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


@dataclass(frozen=True)
class Repository:
    """A model or a data set on the hub."""

    name: str
    kind: str
    branch: str

    def newest_commit(self) -> str | None:
        return hub.find_commit(self.name, self.kind, self.branch)

    def cached_commit(self) -> str | None:
        """The one that was last found to be the newest, by any process on this machine."""
        with suppress(Exception):  # The library's class for this differs between its versions.
            found = HfApi().resolve_revision(
                self.name, repo_type=self.kind, revision=self.branch, local_files_only=True
            )
            return found.resolved
        return None


def find_repository(option: str, name: str) -> Repository | None:
    """For an input that is not on this machine. None if it is a download."""
    if option in MODELS:
        return Repository(name, "model", "main")
    if sources.is_url(name) or sources.PAPER_LABELS.fullmatch(name):
        return None
    name = name.partition("@")[0].partition(":")[0]
    return Repository(name, "dataset", sources.HUB_DEFAULTS.get(name, {}).get("revision", "main"))


def content_of_download(name: str) -> str:
    return hash_of([sources.checksum(file) for file in sources.find_files(name) or ()])
