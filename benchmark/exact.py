"""Does a trainer reach the right answer? With 8 tokens and responses of 4, RLHF's optimum can be computed exactly.

    python benchmark/exact.py                              # both tiers
    python benchmark/exact.py --script my_train_policy.py  # your copy of either
    python benchmark/exact.py --details 6 26 --variants grpo --seeds 1 2 3 --longer

It needs no download and no data. Flags after a lone -- go to the trainer. docs/results.md has the results.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
import tyro
from lib.ablation.arms import Arm, choose_arms
from lib.launching.flags import split_command
from lib.launching.scripts import import_script, scratch_folder
from lib.launching.snapshots import snapshot_package
from lib.launching.training import keep_tiny_runs_on_the_cpu
from lib.optimum.results import FULL, Results, draw, falls_short, table
from lib.optimum.task import Task, kl
from lib.optimum.theory import PREDICTIONS, TOP_K
from lib.optimum.training import settings, train, trainer_in

from lm_human_preference_details import train_policy, train_policy_accelerate
from lm_human_preference_details.lib import checks, runs
from lm_human_preference_details.lib.messages import UserError, plain_errors, say
from lm_human_preference_details.lib.options import Count, NonNegative, Positive

Trainer = AbstractContextManager[ModuleType]


@dataclass
class Args:
    """Measure how much of the way to the exact optimum a trainer goes."""

    script: Path | None = None
    """run this copy of train_policy.py or train_policy_accelerate.py, in place of ours"""
    details: tuple[int, ...] = ()
    """arms with one of our mistakes, as in ablate.py"""
    variants: tuple[str, ...] = ()
    """rloo, grpo, or the path of a diff, as in ablate.py"""
    flag_arms: tuple[str, ...] = ()
    """arms that are further flags of the full script, each written 'NAME=--flag value ...'"""
    seeds: tuple[int, ...] = (1,)
    updates: Count = 150
    longer: bool = False
    """train the arms that fall short again, four times as long, to tell a slow one from a wrong one"""
    chat: bool = False
    """a task with a chat template and replies that end, for the full script's details 30 to 36"""
    kl_coef: Positive = 0.4
    """beta, of the training and of the optimum"""
    entropy_coef: NonNegative = 0.0
    """measure against the optimum of an objective that also has this entropy bonus"""
    json: Path | None = None
    """write each arm's figures here, with a value for each seed"""
    figure: Path = Path("runs/exact.png")


def edited(arm: Arm, folder: Path) -> Path:
    """A copy of the package, with the arm's edit."""
    if arm.copy:
        raise UserError(f"give {arm.copy} as --script, and its flags after a lone --.")
    snapshot_package(folder)
    arm.edit(folder)
    if arm.detail == 7:  # a top-k of 50 would keep all 8 tokens
        trainer = next(folder.rglob("train_policy_accelerate.py"))
        trainer.write_text(trainer.read_text().replace("[:, -50:]", f"[:, -{TOP_K}:]"))
    return folder


def own_name(name: str) -> str:
    """A bare number would be taken for a detail's."""
    return f"your {name}" if name.isdecimal() else name


def arms_of(args: Args, folder: Path) -> Iterator[tuple[str, ModuleType | Path, list[str]]]:
    """(name, its script or its copy of the package, its flags)"""
    arms = choose_arms((), args.variants, args.flag_arms, args.details)
    if args.script:
        yield own_name(args.script.stem), import_script(args.script), []
    elif not arms and not args.chat:
        yield "small", train_policy, []
    if arms or not args.script:
        yield FULL, train_policy_accelerate, []
    for arm in arms:
        name = arm.name if arm.detail else own_name(arm.name)
        words = [word.replace("--policy.", "--") for flag in arm.flags for word in flag.words]
        yield name, edited(arm, folder / arm.name), words


def measure(name: str, source: ModuleType | Path, flags: list[str], task: Task, args: Args) -> dict[str, Any]:
    optimum = task.optimum(args.kl_coef, args.entropy_coef)
    whole = kl(task.rho, optimum)
    paths = []
    predicted = []
    trainer: Trainer = trainer_in(source) if isinstance(source, Path) else nullcontext(source)
    with trainer as script:
        for seed in args.seeds:
            place = [f"--seed={seed}", f"--run-dir={tempfile.mkdtemp(dir=task.folder)}"]
            try:
                path, lm = train(script, task, [*task.flags(), *flags, *place])
            except getattr(script, "checks", checks).UserError as error:  # a copy of the package has its own class
                raise UserError(f"{name}: {error}") from None
            paths.append([(done, 1 - kl(pi, optimum) / whole, *task.point(pi)) for done, pi in path.items()])
            if name in PREDICTIONS and not args.chat:
                predicted.append(1 - PREDICTIONS[name](task, lm, args.kl_coef) / whole)
    ends = torch.tensor(paths, dtype=torch.float64).round(decimals=5)  # (seeds, points, 4)
    found = dict(zip(("gap_closed", "kl", "reward"), ends[:, -1, 1:].T.tolist(), strict=True))
    say(f"{name}: gap closed {', '.join(f'{x:.1%}' for x in found['gap_closed'])}")
    found["path"] = ends.mean(0).round(decimals=4).tolist()
    return found | ({"prediction": [round(x, 5) for x in predicted]} if predicted else {})


def run_arms(args: Args, flags: list[str], task: Task) -> Results:
    results: Results = {}
    for name, source, own in list(arms_of(args, task.folder / "arms")):
        results[name] = measure(name, source, [*settings(args.kl_coef, args.updates), *flags, *own], task, args)
        if args.longer and (name == FULL or falls_short(results, name)):
            again = measure(name, source, [*settings(args.kl_coef, 4 * args.updates), *flags, *own], task, args)
            results[name] |= {"gap_closed_longer": again["gap_closed"]}
            results[name] |= {"prediction": again["prediction"]} if "prediction" in again else {}
    return results


def main(argv: list[str]) -> Results:
    own, flags = split_command(argv)
    checks.check_ranges(args := tyro.cli(Args, args=own))
    if not args.seeds:
        raise UserError("--seeds needs one or more.")
    keep_tiny_runs_on_the_cpu()
    transformers.logging.disable_progress_bar()
    with scratch_folder() as folder:
        results = run_arms(args, flags, task := Task(folder, args.chat))
    if args.json:
        with runs.files.writing(str(args.json)):
            args.json.write_text(json.dumps(results) + "\n")
    with runs.files.writing(str(args.figure)):
        draw(results, task, args.kl_coef, args.figure)
    best = task.point(task.optimum(args.kl_coef, args.entropy_coef))
    say(f"\n{table(results)}\n\nThe optimum has KL {best[0]:.2f} and reward {best[1]:.2f}. Drawn in {args.figure}")
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)  # on so small a model, more are slower
    with plain_errors():
        main(sys.argv[1:])
