"""Is a change better? Train with it and without it on the same seeds, and measure both by one yardstick.

    python benchmark/ablate.py --scripts rloo.py ensemble/ -- --preset mini       # copies of the small trainers
    python benchmark/ablate.py --flag-arms 'strong=mine.py --policy.ppo.ent-coef 5' -- --preset mini
    python benchmark/ablate.py --details 8 20 --variants rloo -- --preset mini    # edits of the full trainers
    python benchmark/ablate.py --best-of 4 16 --dpo-betas 0.1 -- --preset mini    # methods without PPO

Each change is an "arm". Our unchanged scripts are the "control", whose name in the code and the files is `base`.
Flags after a lone -- go to all arms, as train_both takes them.
With --policy.snapshot-interval N among them, each arm's whole path is measured.

`experiment` below has the five steps. docs/ablation.md has the method, and says which runs a later command keeps.
"""

import json
import signal
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import tyro
from lib.ablation.arms import BASE, Arm, check_names, choose_arms
from lib.ablation.curve import describe_point, has_penalty, plan_curve, plan_missing_points
from lib.ablation.effects import UNTRAINED, judged
from lib.ablation.figures import Results, figures_of
from lib.ablation.measure import Measured, Method, Yardstick, choose_method, is_mini
from lib.ablation.mistakes import MISTAKES, describe
from lib.ablation.picture import draw
from lib.ablation.planning import EVAL_DATASET, plan_arms, plan_dpo
from lib.ablation.tables import summary
from lib.launching.flags import Flag, read_flags, refuse_flags, split_command
from lib.launching.output import Output, check_apart, holding
from lib.launching.plans import Plan, Tier, table_of
from lib.launching.runs import Run
from lib.launching.snapshots import snapshot_package
from lib.launching.training import CORES, Launching, keep_tiny_runs_on_the_cpu, train
from lib.launching.verifying import changed_input
from tqdm import tqdm

from lm_human_preference_details.lib import checks
from lm_human_preference_details.lib.messages import UserError, plain_errors, say
from lm_human_preference_details.lib.options import Count

FURTHER_ROUNDS = 2  # The last of them makes up for a run that has missed its aim.


@dataclass
class Args:
    """Say whether changes to the trainers are better or worse. With no arm named, every detail's mistake is one."""

    scripts: tuple[Path, ...] | None = None
    """copies of train_reward.py or train_policy.py, or folders of both; even with none, the small scripts then run"""
    details: tuple[int, ...] = ()
    """numbers of docs/details.md; each arm makes the mistake that lib/ablation/mistakes.py lists for it"""
    variants: tuple[str, ...] = ()
    """rloo, grpo, or the path of your own diff of the full scripts, from `git diff` or `diff -u`"""
    flag_arms: tuple[str, ...] = ()
    """arms written as 'NAME=SCRIPT --flag value ...'; SCRIPT is a copy, a folder or a diff, and ours if left out"""
    best_of: tuple[int, ...] = ()
    """arms that take the best of this many samples of the base model, by the control's reward model"""
    dpo_betas: tuple[float, ...] = ()
    """arms that train by DPO with this beta, on the control's labels and at PPO's learning rate"""
    kl_targets: tuple[float, ...] = ()
    """the control also runs at these KL targets, to show what KL buys; by default at half and at twice its own"""
    control_name: str = "unchanged"
    """what the picture and the tables call the control, such as '128 labels'"""
    output: Path = Path("runs/ablation")
    """holds the runs, the figures as JSON, and their picture"""
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    true_reward: str | None = None
    """a function module:name, or a classifier, that scores each policy; None: on mini and demo, what made the labels"""
    episodes: Count = 1024
    """sampled from each policy to measure it"""
    num_processes: Count = 1
    """processes, one to a GPU, for each run"""
    jobs: Count | None = None
    """runs at once, each on one thread; None: one, or on mini one for each core"""


def experiment(args: Args, flags: list[Flag], output: Output) -> None:
    # 1. Copy each arm's code, so that the user may go on editing.
    arms = [Arm(BASE), *choose_arms(args.scripts or (), args.variants, args.flag_arms, args.details)]
    tier = tier_of(arms, args)
    ours = snapshot_package(output.snapshots / BASE)
    codes = output.choose_code({arm.name: arm.snapshot(ours, output.snapshots / arm.name) for arm in arms})

    # 2. Plan: resolve each arm into its commands and its complete options.
    plans = plan_arms(arms, codes, flags, tier, args.num_processes)
    base = plans[0]
    plans += [plan_dpo(beta, base, flags, args.num_processes) for beta in args.dpo_betas]
    curve = plan_curve(base, args.kl_targets)
    plans += curve
    check_names([*(plan.name for plan in plans), *(f"best-of-{N}" for N in args.best_of), UNTRAINED])
    method = choose_method(base, args.true_reward, eval_dataset_in(flags), args.episodes)
    scripts = {arm.name: arm.script for arm in arms if arm.script}
    say(table_of(plans, base, scripts, control_name=args.control_name) + "\n")

    # 3. Train each plan on each seed, unless an earlier command's run can be kept. log.txt has a run's commands.
    base_runs = [Run(base, seed, run_folder(base, seed, args)) for seed in args.seeds]
    runs = base_runs + runs_of(plans[1:], base_runs, args)
    train_arms(runs, base, method, args, output)

    # 4. Measure every policy by one yardstick, and compare each arm with the base at the arm's own KL.
    measured = measure(runs, base_runs, method, args.best_of)
    results = compare(measured, base, curve, method, args)

    # 5. Where the base's curve has no point near an arm, train the base there too, and compare again.
    for _ in range(FURTHER_ROUNDS):
        further = plan_missing_points(base, results, runs)
        if not further:
            break
        say("\nSome arms have ended far from the control's curve, so it gets more points.")
        say(table_of(further, base, {}) + "\n")
        further_runs = runs_of(further, base_runs, args)
        train_arms(further_runs, base, method, args, output)
        measured |= measure(further_runs, base_runs, method, ())
        runs += further_runs
        curve += further
        results = compare(measured, base, curve, method, args)

    entries = results | results[BASE]["curve"]
    for name, label in labels_of(arms, curve, args).items():
        if name in entries:
            entries[name]["label"] = label
    problems = problems_of(runs)
    for problem in problems.values():
        say(problem)
    show(results, method, output)
    if problems:
        raise UserError(f"left out, as they did not finish: {', '.join(problems)}. Their errors stand above.")


def compare(measured: dict[str, list[Measured]], base: Plan, curve: list[Plan], method: Method, args: Args) -> Results:
    figures = figures_of(measured, method.fixed_penalty)
    return judged(figures, [plan.name for plan in curve], has_penalty(base), args.seeds)


def tier_of(arms: list[Arm], args: Args) -> Tier:
    is_small = args.scripts is not None or any(arm.copy for arm in arms)
    if is_small and any(arm.diff or arm.detail for arm in arms):
        raise UserError(
            "copies are of the small scripts, and --details and --variants of the full ones. Give one kind."
        )
    return "small" if is_small else "full"


def eval_dataset_in(flags: list[Flag]) -> str | None:
    given = [flag.value for flag in flags if flag.sets(EVAL_DATASET)]
    return given[-1] if given and given[-1] != "None" else None


def run_folder(plan: Plan, seed: int, args: Args) -> Path:
    return args.output / plan.name / f"seed{seed}"


def runs_of(plans: list[Plan], base_runs: list[Run], args: Args) -> list[Run]:
    runs = []
    for plan in plans:
        for base in base_runs:
            folder = run_folder(plan, base.seed, args)
            runs.append(Run(plan, base.seed, folder, base if plan.shares_reward_model else None))
    return runs


def launching_for(base: Plan, args: Args) -> Launching:
    if not is_mini(base):
        return Launching(args.num_processes, at_once=args.jobs or 1)
    keep_tiny_runs_on_the_cpu()
    return Launching(args.num_processes, at_once=args.jobs or max(1, CORES // args.num_processes))


def train_arms(runs: list[Run], base: Plan, method: Method, args: Args, output: Output) -> None:
    check_apart(list(method.files), [run.folder for run in runs])
    train(runs, launching_for(base, args), output)


def problems_of(runs: list[Run]) -> dict[str, str]:
    """The arms that get no verdict, each with the reason. Only the base holds up the others."""
    problems: dict[str, str] = {}
    for run in runs:
        if run.problem:
            problems.setdefault(run.plan.name, run.problem)
    if BASE in problems:
        raise UserError(f"the other arms need the control, and {problems[BASE]}")
    return problems


def measure(runs: list[Run], base_runs: list[Run], method: Method, sizes: tuple[int, ...]) -> dict[str, list[Measured]]:
    """For each arm that has no problem, its runs in the order of the seeds. `sizes` are those of --best-of."""
    measured = defaultdict(list)
    failed = problems_of(runs)
    for base in tqdm(base_runs, "measuring", unit="seed"):
        yardstick = Yardstick(base, method)
        for run in runs:
            if run.seed == base.seed and run.plan.name not in failed:
                try:
                    measured[run.plan.name].append(yardstick.measure(run))
                except UserError as error:
                    run.problem = f"{run.folder} could not be measured: {error}"
                    failed = problems_of(runs)
        best_of = yardstick.best_of([1, *sizes])
        for N in sizes:
            measured[f"best-of-{N}"].append(best_of[N])
        measured[UNTRAINED].append(best_of[1])
    if change := changed_input(method.files):
        raise UserError(change)
    return {name: seeds for name, seeds in measured.items() if name not in failed}


def labels_of(arms: list[Arm], curve: list[Plan], args: Args) -> dict[str, str]:
    """For the pictures and tables, where an arm's name would not say what it is."""
    labels = {BASE: args.control_name}
    labels |= {arm.name: describe(arm.detail) for arm in arms if arm.detail}
    labels |= {f"best-of-{N}": f"best of {N}" for N in args.best_of}
    labels |= {f"dpo-{beta}": f"DPO, beta {beta:g}" for beta in args.dpo_betas}
    labels |= {plan.name: describe_point(plan) for plan in curve}
    return labels


def show(results: Results, method: Method, output: Output) -> None:
    results[BASE]["caveats"] = output.caveats
    (output.folder / "ablation.json").write_text(json.dumps(results) + "\n")
    draw(results, output.folder / "ablation.png")
    say(f"\n{summary(results, method.count)}\n")
    say(f"The figures are in {output.folder / 'ablation.json'}, and drawn in ablation.png there.")
    if not method.queries:
        say("The queries were those of training. To measure on others, add --policy.eval-dataset FILE.")


def check_each_is_given_once(words: list[str]) -> None:
    """A second --scripts would take the place of the first, whose arms would be lost."""
    flags = read_flags(words)
    for option in ("scripts", "details", "variants", "flag_arms", "best_of", "dpo_betas", "kl_targets"):
        given = [flag for flag in flags if flag.sets(option)]
        if len(given) > 1:
            raise UserError(f"{given[0].name} is given twice. Write it once, with all of its values after it.")


def check_args(args: Args, flags: list[Flag]) -> None:
    checks.check_ranges(args)
    refuse_flags(flags, ["seed", "run_dir"], "Use --seeds and --output.")
    if not args.seeds or len(set(args.seeds)) < len(args.seeds):
        raise UserError("--seeds needs one or more, all different.")
    if not all(x > 0 for x in (*args.best_of, *args.dpo_betas, *args.kl_targets)):
        raise UserError("--best-of, --dpo-betas and --kl-targets take numbers above 0.")


def main(argv: list[str]) -> None:
    own_words, trainers_words = split_command(argv)
    args = tyro.cli(Args, args=own_words)
    flags = read_flags(trainers_words)
    check_each_is_given_once(own_words)
    check_args(args, flags)
    names_an_arm = args.details or args.variants or args.flag_arms or args.best_of or args.dpo_betas
    if args.scripts is None and not names_an_arm:
        args.details = tuple(MISTAKES)
    with holding(args.output, argv, verdicts=["ablation.json", "ablation.png"]) as output:
        experiment(args, flags, output)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It stops the trainers, as Ctrl-C does.
    with plain_errors():
        main(sys.argv[1:])
