"""One trainer on the exact task, in this process, with its policy read off along the way."""

import importlib
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import tyro
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import GPT2LMHeadModel

from lib.optimum.task import Task
from lm_human_preference_details.lib.data.sources import PACKAGE

BATCH = 128
EPOCHS = 2
MINIBATCHES = 2
SHARDS = 2
POINTS = 15


def settings(beta: float, updates: int) -> list[str]:
    ppo = f"total-episodes={updates * BATCH} batch-size={BATCH} micro-batch-size={BATCH} lr=2e-3"
    ppo += f" noptepochs={EPOCHS} nminibatches={MINIBATCHES}"
    return [f"--rewards.kl-coef={beta}", "--rewards.kl-target=None", *(f"--ppo.{flag}" for flag in ppo.split())]


@contextmanager
def trainer_in(code: Path) -> Iterator[ModuleType]:
    """The full PPO trainer of the copy of the package in `code`, which stands in for ours meanwhile."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == PACKAGE.name}

    ours = take_out()
    sys.path.insert(0, str(code))
    try:
        yield importlib.import_module(f"{PACKAGE.name}.train_policy_accelerate")
    finally:
        sys.path.remove(str(code))
        take_out()
        sys.modules.update(ours)


def copy_weights(optimizer: torch.optim.Optimizer, lm: Any) -> bool:
    """An optimiser knows no names. The language model is the run of its parameters that has the right shapes."""
    theirs = [x for group in optimizer.param_groups for x in group["params"]]
    ours = list(lm.parameters())
    for start in range(len(theirs)):
        if [x.shape for x in theirs[start : start + len(ours)]] == [x.shape for x in ours]:
            for target, source in zip(ours, theirs[start:], strict=False):
                target.data.copy_(source)
            return True
    return False


def train(script: ModuleType, task: Task, flags: list[str]) -> tuple[dict[float, torch.Tensor], Any]:
    """The policy's log-probabilities (X, Y) by the share of the run that was done, and the saved policy."""
    if hasattr(script, "preset_args"):
        args = script.runs.parse_args(
            script.preset_args, [f"--ppo.num-shards={SHARDS}", "--save-interval=None", *flags]
        )
    else:
        args = tyro.cli(script.Args, args=flags)
    path = {0.0: task.rho}
    lm = deepcopy(task.base)
    steps = [0]
    total = -(-args.ppo.total_episodes // args.ppo.batch_size) * args.ppo.noptepochs * args.ppo.nminibatches

    def read_off(optimizer: torch.optim.Optimizer, *_: object) -> None:
        steps[0] += 1
        if steps[0] % max(1, total // POINTS) == 0 and steps[0] < total and copy_weights(optimizer, lm):
            path[steps[0] / total] = task.logprobs(lm)

    torch.manual_seed(args.seed)  # the full trainer draws nothing from it, but a mistake such as dropout does
    with register_optimizer_step_post_hook(read_off), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        saved = GPT2LMHeadModel.from_pretrained(script.train(args))
    return path | {1.0: task.logprobs(saved)}, saved
