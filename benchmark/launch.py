"""Train several seeds of each preset, and end with the regression report.

    python benchmark/launch.py --presets mini                               # the full scripts, in three minutes
    python benchmark/launch.py --presets mini --script my_train_policy.py   # your copy of either small trainer
    python benchmark/launch.py --num-processes 8                            # the paper's experiments
    python benchmark/launch.py --num-processes 8 --slurm --nodes 2 --sbatch-options="--partition gpu"

Flags after a lone -- go to the trainers, as train_both takes them. The same command again continues long runs that were
interrupted. It exits as the report does: 0 for a match, 1 for a regression, and 2 if there is nothing to compare.
"""

import shlex
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import report
import tyro
from lib.launching.flags import Flag, read_flags, refuse_flags, small_preset, split_command
from lib.launching.keeping import make_room
from lib.launching.output import Output, check_apart, holding
from lib.launching.plans import Request, check_accepted, make_plan, table_of, without_signatures
from lib.launching.runs import Run
from lib.launching.slurm import Slurm, check_sbatch
from lib.launching.snapshots import Code, copies_in, snapshot_copies, snapshot_package
from lib.launching.training import CORES, Launching, keep_tiny_runs_on_the_cpu, train
from lib.reporting.curves import find_runs

from lm_human_preference_details.lib.messages import UserError, plain_errors, say
from lm_human_preference_details.train_policy_accelerate import Preset


@dataclass
class Args:
    """Train many runs and report on them. The defaults are the full reproduction."""

    presets: tuple[Preset, ...] = ("sentiment", "descriptiveness")
    seeds: tuple[int, ...] | None = None
    """None: 1 to 10, or 1 to 4 for mini"""
    script: Path | None = None
    """run the small scripts, with this copy of train_reward.py or train_policy.py, or the copies in this folder"""
    output: Path = Path("runs/benchmark")
    """holds a folder for each run, and the report; with --script NAME.py, the default is runs/benchmark-NAME"""
    baseline: list[Path] = field(default_factory=list)
    """report against these runs in place of OpenAI's curves"""
    num_processes: int = 1
    """processes, one to a GPU, on each node"""
    slurm: bool = False
    """submit a job array, and a job that writes the report after it"""
    nodes: int = 1
    """nodes for each run, under SLURM"""
    sbatch_options: str = ""
    """for both jobs, such as a partition, an account and a time limit"""
    dry_run: bool = False
    """print the commands, and start nothing"""


def launch(args: Args, flags: list[Flag], output: Output) -> int:
    # 1. Copy the code, so that the user may go on editing.
    code = snapshot_package(output.snapshots / "ours")
    if args.script:
        code = snapshot_copies(code, output.snapshots / "copies", args.script)
    name = str(args.script or "our scripts")
    code = output.choose_code({name: code})[name]

    # 2. Plan the runs of each preset.
    runs = plan_runs(args, flags, code)
    plans = list({run.plan.name: run.plan for run in runs}.values())
    scripts = {plan.name: name for plan in plans if args.script}
    say(table_of(plans, plans[0], scripts) + "\n")

    # 3. Train them, and report.
    if args.slurm:
        submit(args, runs, output)
        return 0
    train(runs, launching_for(args), output)
    for run in runs:
        if run.problem:
            raise UserError(run.problem)
    request = report.Args([run.folder for run in runs], args.output / "report", args.baseline)
    request.edited = bool(args.script) and not flags
    request.caveats = output.caveats
    return report.main(request)


def seeds_of(args: Args) -> list[int]:
    if args.seeds is not None:
        return list(dict.fromkeys(args.seeds))
    return list(range(1, 5 if args.presets == ("mini",) else 11))


def run_folder(args: Args, preset: str, seed: int) -> Path:
    return args.output / f"{preset}-seed{seed}"


def plan_runs(args: Args, flags: list[Flag], code: Code) -> list[Run]:
    processes = args.nodes * args.num_processes
    reads_data = not args.slurm and not args.dry_run  # A cluster's login node is no place to prepare BookCorpus.
    runs = []
    for preset in dict.fromkeys(args.presets):
        if args.script:
            request = Request(preset, "small", code, small_preset(preset, code.package) + flags)
        else:
            request = Request(preset, "full", code, [Flag([f"--preset={preset}"]), *flags])
        plan = make_plan(request, processes, reads_data)
        has_reward_stage = "reward" in plan.options
        check_accepted(plan, request.shared_flags if has_reward_stage else flags)
        runs += [Run(plan, seed, run_folder(args, preset, seed)) for seed in seeds_of(args)]
    return runs


def launching_for(args: Args) -> Launching:
    if args.presets != ("mini",):
        return Launching(args.num_processes, shows_output=not args.script)
    keep_tiny_runs_on_the_cpu()
    return Launching(args.num_processes, at_once=CORES if args.num_processes == 1 else 1)


def slurm_for(args: Args) -> Slurm:
    return Slurm(args.output, args.nodes, args.num_processes, args.sbatch_options)


def report_command(args: Args, runs: list[Run]) -> str:
    command = [sys.executable, report.__file__, *(run.folder for run in runs), "--output", args.output / "report"]
    if args.baseline:
        command += ["--baseline", *args.baseline]
    return shlex.join(map(str, command))


def submit(args: Args, runs: list[Run], output: Output) -> None:
    check_sbatch()
    make_room(runs, ["slurm", args.nodes, args.num_processes])
    output.begin_training(runs)
    output.is_submitted = True
    end_of_command = shlex.join(["rm", "-f", str(output.unfinished)])
    caveats = shlex.join(["--caveats", *output.caveats]) if output.caveats else ""
    slurm_for(args).submit(runs, f"{end_of_command}; {report_command(args, runs)} {caveats}")


def dry_run(args: Args, flags: list[Flag]) -> None:
    """The commands name the code where it lies, as nothing is copied."""
    code = Code()
    if args.script:
        code.copies = [str(file.resolve()) for file in copies_in(args.script)]
    runs = plan_runs(args, flags, code)
    if args.slurm:
        lines = [slurm_for(args).script(runs), f"# and then: {report_command(args, runs)}"]
    else:
        launching = Launching(args.num_processes)
        lines = [shlex.join(launching.python() + command) for run in runs for command in run.commands]
        lines.append(report_command(args, runs))
    say(without_signatures("\n".join(lines)))


def check_args(args: Args, flags: list[Flag]) -> None:
    if min(args.num_processes, args.nodes, len(args.presets), len(seeds_of(args))) < 1:
        raise UserError("give at least one preset, seed, process and node.")
    if args.nodes > 1 and not args.slurm:
        raise UserError("more than one node needs --slurm.")
    if args.script and args.slurm:
        raise UserError("--slurm runs the full scripts, since the small ones cannot resume. Leave out --script.")
    refuse_flags(flags, ["preset", "seed", "run_dir"], "Use --presets, --seeds and --output.")
    folders = [run_folder(args, preset, seed) for preset in args.presets for seed in seeds_of(args)]
    check_apart(args.baseline, [*folders, args.output / "report"])
    if not args.dry_run:
        check_apart([run.path for run in find_runs(args.baseline)], folders)  # It may hold links.


def main(argv: list[str]) -> int:
    own_words, trainers_words = split_command(argv)
    args = tyro.cli(Args, args=own_words)
    if args.script:
        output = Path(f"{Args.output}-{args.script.resolve().stem}")
        args = tyro.cli(Args, args=own_words, default=Args(output=output))
    flags = read_flags(trainers_words)
    check_args(args, flags)
    if args.dry_run:
        dry_run(args, flags)
        return 0
    with holding(args.output, argv, verdicts=["report"]) as held:
        return launch(args, flags, held)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It stops the trainers, as Ctrl-C does.
    with plain_errors():
        try:
            sys.exit(main(sys.argv[1:]))
        except (UserError, OSError, ValueError) as error:  # The status 1 would say that there is a regression.
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(report.INCOMPARABLE)
