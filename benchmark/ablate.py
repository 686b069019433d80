"""Run the trainers as they are, and with one change at a time, over several seeds; then draw what each change did.

    python benchmark/ablate.py --details 8 20 --variants rloo --seeds 1 2 3 --output runs/ablation -- --preset demo
    python benchmark/ablate.py --num-processes 8    # every detail, at the paper's size

Flags after a lone -- go to train_both_accelerate.py. The same command again continues whatever was interrupted, and
a later one may add arms or seeds. docs/ablation.md has the method and the results.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from subprocess import STDOUT, call

import tyro
from lib.ablation.arms import BASE, Arm, choose_arms
from lib.ablation.effects import CURVE, draw, table
from lib.ablation.measure import Results, measure
from lib.launching import environment, launcher, split_flags

from lm_human_preference_details import checks, runs
from lm_human_preference_details import train_both_accelerate as both
from lm_human_preference_details.messages import UserError, plain_errors, say
from lm_human_preference_details.options import Count


@dataclass
class Runs:
    output: Path = Path("runs/ablation")
    """holds the runs, the figures as JSON, and their picture"""
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    true_reward: str | None = None
    """a function module:name, or a classifier, that also scores each final policy"""
    episodes: Count = 1024
    """sampled from each final policy to measure it"""
    num_processes: Count = 1
    """processes, one to a GPU, for each run"""
    jobs: Count = 1
    """arms that run at once, each on one thread"""


@dataclass
class Args(Runs):
    """Measure what changes to the trainers do. With no arm named, every detail is one."""

    details: tuple[int, ...] = ()
    """numbers of docs/details.md; each arm makes the mistake that ablation/mistakes.py lists for it"""
    variants: tuple[str, ...] = ()
    """rloo, grpo, or the path of your own diff of the package, from `git diff` or `diff -u`"""
    flag_arms: tuple[str, ...] = ()
    """arms that are further flags, each written NAME='--flag value ...'"""
    kl_targets: tuple[float, ...] = ()
    """also run the base at these KL targets, and judge each arm against that curve, at its own KL"""


def train(arm: Arm, args: Runs, flags: list[str]) -> None:
    """One launch takes an arm through all its seeds, with the arm's own copy of the package first on the path."""
    folders = {seed: arm.folder / f"seed{seed}" for seed in args.seeds}
    if all((folder / "policy/model").is_dir() for folder in folders.values()):
        return
    base = args.output / BASE
    jobs = [
        [seed, str(run), str(base / run.name) if arm.shares_reward_model else None] for seed, run in folders.items()
    ]
    worker = [str(Path(__file__).parent / "lib/ablation/worker.py"), json.dumps(jobs), *flags, *arm.flags]
    env = environment(arm.code) | ({"OMP_NUM_THREADS": "1"} if args.jobs > 1 else {})
    say(f"Training {arm.name}; its output goes to {arm.folder / 'log.txt'}")
    with (arm.folder / "log.txt").open("a") as log:
        if call([*launcher(args.num_processes), *worker], env=env, stdout=log, stderr=STDOUT):
            last = (arm.folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
            say(f"{arm.name} did not finish: {last}")


def check(args: Runs, flags: list[str], arms: list[Arm]) -> both.Args:
    """The base's options. A folder holds one experiment, so they must be those that it was begun with."""
    checks.check_ranges(args)
    if owned := [flag for flag in flags if flag.replace("_", "-").split("=")[0] in ("--seed", "--run-dir")]:
        raise UserError(f"{owned[0]} is set for each run. Use --seeds and --output.")
    if not args.seeds or len(set(args.seeds)) < len(args.seeds):
        raise UserError("--seeds needs one or more, all different.")
    for arm in arms:
        checks.check_ranges(runs.parse_args(both.preset_args, [*flags, *arm.flags]))
    return runs.parse_args(both.preset_args, flags)


def run_arms(arms: list[Arm], args: Runs, flags: list[str]) -> Results:
    """The base comes first."""
    (base, *others), options = arms, check(args, flags, arms)
    for arm in arms:
        arm.prepare(flags)
    train(base, args, flags)
    if not all((base.folder / f"seed{seed}/policy/model").is_dir() for seed in args.seeds):
        raise UserError("the base did not finish, and the other arms need it. The same command continues.")
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda arm: train(arm, args, flags), others))
    return measure(args.output, arms, args.seeds, options, args.true_reward, args.episodes)


def main(argv: list[str]) -> None:
    own, flags = split_flags(argv)
    args = tyro.cli(Args, args=own)
    arms = choose_arms(args.output, args.details, args.variants, args.flag_arms)
    arms += [Arm(args.output / f"{CURVE}{x:g}", flags=[f"--policy.rewards.kl-target={x}"]) for x in args.kl_targets]
    results = run_arms(arms, args, flags)
    (args.output / "ablation.json").write_text(json.dumps(results) + "\n")
    draw(results, args.output / "ablation.png")
    say(f"{table(results)}\nWrote ablation.json and ablation.png in {args.output}")
    if unfinished := [arm.name for arm in arms if arm.name not in results]:
        raise UserError(f"left out, as they did not finish: {', '.join(unfinished)}. The same command continues them.")


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
