"""Ask the Hugging Face hub once for each thing, and keep to its answer.

The hub limits requests, and every process of a run makes its own. And a model or a data set may get a new commit at
any time, while a run must go on with the one that it began with.
"""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from huggingface_hub import HfApi

from lm_human_preference_details.lib.messages import UserError
from lm_human_preference_details.lib.options import T

ANSWERS: dict[object, Any] = {}
COMMITS: dict[str, str] = {}  # by names such as "model openai-community/gpt2"


def begin_run(run_dir: str | None, prefers_cache: bool = False) -> None:
    """The stages of one run share the hub's answers. Another run asks anew, as the hub may have changed."""
    if run_dir is None or ANSWERS.get("run_dir") != run_dir:
        ANSWERS.clear()
        COMMITS.clear()
        ANSWERS["run_dir"] = run_dir
    ANSWERS["prefers_cache"] = prefers_cache


def commits() -> dict[str, str]:
    """Of all that this run has read so far, for its config.json."""
    return dict(COMMITS)


def pin(recorded: dict[str, str]) -> None:
    """Read these commits from now on. What was loaded from other ones is forgotten."""
    if any(COMMITS.get(name, commit) != commit for name, commit in recorded.items()):
        for key in [key for key in ANSWERS if isinstance(key, tuple)]:
            del ANSWERS[key]
    COMMITS.update(recorded)


def once(load: Callable[[str], T]) -> Callable[[str], T]:
    """Keep what `load` gives for a name on the hub. A local path is read each time."""

    @wraps(load)
    def load_once(name: str) -> T:
        if os.path.exists(name):
            return load(name)
        if (load, name) not in ANSWERS:
            ANSWERS[load, name] = load(name)
        return ANSWERS[load, name]

    return load_once


def revision(name: str, kind: str = "model", branch: str = "main") -> str:
    """The commit to read. With it in hand, transformers also finds a model's files in the cache without asking."""
    key = f"{kind} {name}"
    if os.path.exists(name):
        return branch
    if key not in COMMITS and (commit := find_commit(name, kind, branch)):
        COMMITS[key] = commit
    return COMMITS.get(key, branch)


def find_commit(name: str, kind: str, branch: str) -> str | None:
    """From the hub or, if that refuses, from the cache. Where neither knows, loading has the better message."""
    refusal = None
    for from_cache in (True, False) if ANSWERS.get("prefers_cache") else (False, True):
        try:
            return HfApi().resolve_revision(name, repo_type=kind, revision=branch, local_files_only=from_cache).resolved
        except Exception as error:  # network, access and cache errors have no common class
            refusal = refusal if from_cache else error
    if kind == "model":  # An earlier release may have left a data set in the cache without its commit.
        check_rate_limit(name, refusal)
    return None


def check_rate_limit(name: str, error: BaseException | None) -> None:
    """The libraries wrap the hub's refusal in errors of their own, which blame the name or the connection."""
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) == 429:
            raise UserError(
                f"the hub refused {name} because it has had too many requests from here (429). Wait five minutes, or "
                "log in with `hf auth login`."
            ) from None
        error = error.__cause__ or error.__context__
