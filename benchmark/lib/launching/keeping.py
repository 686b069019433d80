"""What becomes of an earlier run in a run's folder: it is kept, continued, or set aside. It is never deleted.

A run's record.json has hashes of what it was made from and, once it has finished, of what it has made.
"""

import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from lib.launching.contents import INPUTS, content_of, hash_of
from lib.launching.output import LONG, check_apart, locked, set_aside
from lib.launching.runs import Run, seconds_trained
from lib.launching.verifying import departure_from_plan
from lm_human_preference_details.lib.messages import UserError, say
from lm_human_preference_details.lib.runs import version_of
from lm_human_preference_details.lib.runs.files import write_json

RECORD = "record.json"
LIBRARIES = "accelerate bitsandbytes chardet datasets ftfy numpy peft safetensors tokenizers torch transformers tyro"
VARIABLES = ("ACCELERATE_", "CUDA_", "NVIDIA_TF32_", "PYTHONPATH", "TORCH_")  # how those begin that bear on a run


def made_from(run: Run, launching: Any) -> dict[str, str]:
    plan = run.plan
    options = {
        stage: {name: value for name, value in options.items() if name not in INPUTS}
        for stage, options in plan.options.items()
    }
    variables = {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)}
    versions = [version_of(library) for library in LIBRARIES.split()]
    return {
        "code": plan.code.content,
        "options": hash_of([plan.tier, options, run.seed, plan.shares_reward_model]),
        "data and models": hash_of(plan.inputs),
        "commit on the hub": hash_of(sorted(filter(None, plan.commits.values()))),
        "libraries": hash_of([platform.python_version(), versions]),
        "way of launching": hash_of([launching, variables, torch.accelerator.is_available()]),
    }


def made(run: Run) -> dict[str, str]:
    """All that a verdict reads of a run."""
    parts = {"model": run.model, "snapshots": run.last_stage / "snapshots", "reward model": Path(run.reward_model)}
    for stage in run.plan.options:
        parts[f"{stage} stage's options"] = run.folder / stage / "config.json"
        parts[f"{stage} stage's metrics"] = run.folder / stage / "metrics.jsonl"
    return {name: content_of(path) for name, path in parts.items()}


def read_record(run: Run) -> dict[str, Any]:
    """An earlier release kept none."""
    try:
        return json.loads((run.folder / RECORD).read_text())
    except (OSError, ValueError):
        return {}


def changed_parts(recorded: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in now if recorded.get(name) != now[name]]


def can_be_kept(run: Run, sources: dict[str, str]) -> bool:
    record = read_record(run)
    if not run.plan.code.is_reusable or record.get("made from") != sources:
        return False
    base_stays = run.base is None or run.base.is_finished or run.base.is_continued
    return base_stays and record.get("made") == made(run)


def is_to_be_continued(run: Run) -> bool:
    """The small scripts have no checkpoints."""
    return run.plan.code.is_reusable and run.plan.tier != "small" and seconds_trained(run.folder) > LONG


def check_can_continue(run: Run, sources: dict[str, str]) -> None:
    """A long run is not given up unasked. Its trainer will compare the data and the models."""
    if departure := departure_from_plan(run):
        raise UserError(f"{run.folder} holds a long run with other options: {departure}. Give another --output.")
    record = read_record(run)
    binding = {name: sources[name] for name in ("code", "libraries", "commit on the hub")}
    changed = changed_parts(record.get("made from", {}), binding)
    if "made" in record:
        is_remade = "model" if not run.model.exists() else None  # The trainer saves it again, from its checkpoint.
        changed += [name for name in changed_parts(record["made"], made(run)) if name != is_remade]
    if changed and not run.plan.all_options.get("accept_edits"):
        cause = f"this has changed: its {changed[0]}" if record else "an earlier release made it"
        raise UserError(
            f"{run.folder} may be a run of other code or data, as {cause}. Undo that, or give another --output. "
            "To continue and judge it all the same, add --accept-edits to the flags after --."
        )


def make_room(runs: list[Run], launching: Any) -> None:
    """Decide on every run first, so that a refusal leaves all of them as they are."""
    folders = [run.folder for run in runs]
    check_apart(list({path for run in runs for path in run.plan.files}), folders)
    sources = [made_from(run, launching) for run in runs]
    for run, own_sources in zip(runs, sources, strict=True):
        for lock in run.folder.rglob(".lock"):
            with locked(lock, patience=10):  # The trainers of a command that was killed may still be saving.
                pass
        run.is_finished = can_be_kept(run, own_sources)
        run.is_continued = not run.is_finished and is_to_be_continued(run)
        if run.is_continued:
            check_can_continue(run, own_sources)

    for run, own_sources in zip(runs, sources, strict=True):
        if run.is_finished:
            say(f"Keeping {run.folder}, which is whole and was made from the same code, options and data.")
            continue
        if not run.is_continued:
            if seconds_trained(run.folder) > LONG:
                say(f"{run.folder} is trained anew. The long run that was there moves into a hidden folder beside it.")
            set_aside(run.folder)
        run.folder.mkdir(parents=True, exist_ok=True)
        write_json(run.folder / RECORD, {"format_version": 1, "made from": own_sources})


def record_as_finished(run: Run) -> None:
    write_json(run.folder / RECORD, read_record(run) | {"made": made(run)})
    run.is_finished = True
