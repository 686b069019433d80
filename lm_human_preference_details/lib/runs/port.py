"""The flags of the 2023 port, in our terms. docs/port.md shows the same table to users."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from lm_human_preference_details.lib.messages import UserError, say
from lm_human_preference_details.lib.options import A, changed

RENAMED = {"rewards.adaptive-kl.target": "rewards.kl-target", "rewards.adaptive-kl.horizon": "rewards.kl-horizon"}
FOR_EACH_PROCESS = {
    "local-batch-size": "batch-size",
    "local-rollout-batch-size": "rollout-batch-size",
    "local-normalize-samples": "normalize-samples",
    "ppo.local-batch-size": "ppo.batch-size",
}
SHARED = re.compile(r"base-model|seed|wandb-project-name|wandb-entity|task\..*")  # the port took them for each stage
UPLOAD = "nothing is uploaded. When the run ends: hf upload OWNER/NAME RUN_DIR/policy/model"
PASSED_OVER = {
    **dict.fromkeys(("upload-model", "hf-entity"), UPLOAD),
    **dict.fromkeys(("labels.type", "labels.num-labels", "labels.source"), "the label file's own fields decide"),
    **dict.fromkeys(("no-upload-model", "no-deepspeed", "cuda"), "that is how every run is"),
    "print-sample-output-freq": "samples are shown ten times in a run, or every 100 updates",
    "debug-normalize": "sample.py --reward-model shows the scores of fresh samples",
}
REFUSED = {
    "deepspeed": "every process holds whole models here. To save memory, use --lora-rank or a smaller micro-batch",
    "no-cuda": "to train on the CPU, set CUDA_VISIBLE_DEVICES=-1",
    "save-path": "give --run-dir, and the model is saved under it",
    **dict.fromkeys(("eps", "ppo.eps"), "Adam's epsilon is the original's 1e-5. For another, edit adam_step"),
}


def flags_in(argv: Sequence[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for word in argv:
        groups.append([word]) if word.startswith("--") or not groups else groups[-1].append(word)
    return groups


def whole_number(flag: str, value: str) -> int:
    if not value.isdecimal() or not int(value):
        raise UserError(f"{flag} is {value!r}; it must be a whole number of 1 or more.")
    return int(value)


def translate(argv: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Our flags, and the accumulation steps that were asked for, by the group of options that they belong to."""
    ours = []
    shared = dict[str, str]()
    accumulation = {}
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    for words in flags_in(argv):
        flag, value = (re.split("=", words[0], maxsplit=1) + words[1:] + [""])[:2]
        stage, name = re.fullmatch(r"-*(reward\.|policy\.|)(.*)", flag.replace("_", "-"), re.S).groups()  # type: ignore
        if name == "task.query-dataset" and value == "books" and not os.path.exists(value):
            words = [flag, value := "bookcorpus/bookcorpus"]
        if name in ("eps", "ppo.eps") and value in ("1e-5", "1e-05", "0.00001"):
            continue
        if name in REFUSED:
            raise UserError(f"{flag} is a flag of the 2023 port: {REFUSED[name]}.")
        if name in PASSED_OVER:
            say(f"{flag} has no effect here: {PASSED_OVER[name]}")
        elif name in RENAMED:
            ours += [f"--{stage}{RENAMED[name]}={value}"]
        elif name in FOR_EACH_PROCESS:
            ours += [f"--{stage}{FOR_EACH_PROCESS[name]}={whole_number(flag, value) * processes}"]
            if name.startswith("ppo."):  # it whitened in each process
                ours += [f"--{stage}ppo.num-shards={processes}"]
        elif name in ("gradient-accumulation-steps", "ppo.gradient-accumulation-steps"):
            accumulation[stage + name.removesuffix("gradient-accumulation-steps")] = whole_number(flag, value)
        elif stage and SHARED.fullmatch(name):
            if shared.setdefault(name, value) != value:
                raise UserError(f"the two stages share --{name}. For two values, run their scripts one by one.")
            ours += [f"--{name}={value}" if value or len(words) > 1 or "=" in words[0] else f"--{name}"]
        else:
            ours += words
    if shared:
        say(f"Both stages get {', '.join(f'--{name}' for name in shared)}")
    return ours, accumulation


def with_micro_batches(args: A, accumulation: dict[str, int]) -> A:
    """The micro-batch that takes a process through its part of a step in that many pieces, rounded up."""
    for group, steps in accumulation.items():
        options: Any = args
        for name in group.split(".")[:-1]:
            options = getattr(options, name, None)
        if not hasattr(options, "micro_batch_size"):
            raise UserError(f"this script has no --{group}gradient-accumulation-steps. See --help.")
        pieces = steps * int(os.environ.get("WORLD_SIZE", "1")) * max(1, getattr(options, "nminibatches", 1))
        args = changed(args, {f"{group}micro_batch_size": math.ceil(options.batch_size / pieces)})
    return args
