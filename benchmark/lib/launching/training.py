"""Runs side by side. Each command is a plain process, which `launch.py --dry-run` prints for a shell."""

import math
import os
import platform
import shlex
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from lib.launching.keeping import make_room, record_as_finished
from lib.launching.output import Output
from lib.launching.plans import without_signatures
from lib.launching.runs import Run
from lib.launching.verifying import changed_commit, changed_input, departure_from_plan
from lm_human_preference_details.lib.messages import say

CORES = min(os.cpu_count() or 1, 8)
GUARD = Path(__file__).with_name("guard.py")


@dataclass
class Launching:
    processes: int = 1  # for each run, one to a GPU
    at_once: int = 1  # Runs that share the machine get one thread each.
    shows_output: bool = False  # The trainers print to the screen, and not to each run's log.txt.

    def python(self) -> list[str]:
        """What stands before a script and its flags."""
        if self.processes == 1:
            return [sys.executable]
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        return [*torchrun, f"--nproc_per_node={self.processes}", "--master_addr=127.0.0.1", f"--master_port={port}"]


def keep_tiny_runs_on_the_cpu() -> None:
    """On a Mac or Windows. They gain nothing from a GPU, and were never tried on those."""
    if platform.system() != "Linux":
        os.environ["ACCELERATE_USE_CPU"] = "true"


def train(runs: list[Run], launching: Launching, output: Output) -> None:
    """Afterwards, each run has either finished or got a `problem`. A base must stand before the runs that need it."""
    make_room(runs, [launching.processes, launching.at_once > 1])
    output.begin_training(runs)
    stop = threading.Event()
    futures: dict[Path, Future] = {}

    def train_after_its_base(run: Run) -> None:
        if run.base and run.base.folder in futures:
            wait([futures[run.base.folder]])
        run.problem = train_run(run, launching, stop)
        if not run.problem:
            record_as_finished(run)

    with ThreadPoolExecutor(launching.at_once) as pool:
        try:
            for run in runs:
                if not run.is_finished:
                    futures[run.folder] = pool.submit(train_after_its_base, run)
            show_progress(runs, list(futures.values()), launching)
        finally:  # After Ctrl-C or SIGTERM, the pool waits while the trainers save.
            stop.set()
    for future in futures.values():
        future.result()
    if any(run.problem for run in runs):
        output.end()  # A failure is no interruption: the user will mend something, and then means the new code.


def train_run(run: Run, launching: Launching, stop: threading.Event) -> str | None:
    """Give the reason why the run can have no verdict, if there is one."""
    if run.base and not run.base.is_finished:
        return f"{run.folder} needs the reward model of {run.base.folder}, which did not finish."
    for command in run.commands:
        if stop.is_set():
            return f"{run.folder} was stopped."
        script = Path(command[0]).name
        if status := call(command, run, launching, stop):
            return f"{run.folder} did not finish, as {script} ended with status {status}.{end_of_log(run)}"
        if change := changed_input(run.plan.files) or changed_commit(run.plan):
            return change
    if not any(run.model.glob("*.safetensors")):
        return f"{script} ended without saving a model in {run.model}. Does it call `train`?"
    if departure := departure_from_plan(run):
        return f"{run.folder} is not the run that was planned: {departure}. Does its script change its options?"
    return None


def call(command: list[str], run: Run, launching: Launching, stop: threading.Event) -> int:
    environment = run.plan.code.environment() | {"PYTHONUNBUFFERED": "1"}
    if launching.at_once > 1:
        environment |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if launching.shows_output:
        say(f"\nTraining {run.folder}")
    else:
        environment["PYTHONIOENCODING"] = "utf-8"
        with run.log.open("a", encoding="utf-8") as file:
            print(without_signatures(shlex.join(["python", *command])), file=file)
    with (
        nullcontext() if launching.shows_output else run.log.open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", GUARD, run.folder / ".lock", *launching.python(), *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,  # So Ctrl-C reaches the trainer only once, through its guard.
        ) as guard,
    ):
        while guard.poll() is None and not stop.wait(0.05):
            pass
    # Leaving the block has closed the guard's input, and waited for it.
    if run.log.exists():
        run.log.write_text(without_signatures(run.log.read_text("utf-8", "replace")), "utf-8")
    return guard.returncode


def end_of_log(run: Run) -> str:
    if not run.log.exists():
        return " The same command continues a long run from its checkpoint."
    lines = [line for line in run.log.read_text("utf-8", "replace").splitlines() if line.strip()]
    return "\n    ".join([f" These are the last lines of {run.log}:", *lines[-12:]])


def show_progress(runs: list[Run], futures: list[Future], launching: Launching) -> None:
    """Until all the runs have ended."""

    def share_done(run: Run) -> float:
        if run.is_finished or run.problem:
            return 1
        options = run.plan.all_options
        updates = math.ceil(options.get("policy.ppo.total_episodes", 1e9) / options.get("policy.ppo.batch_size", 1))
        return min(1, len(run.metrics()) / updates)

    form = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    todo = [run for run in runs if not run.is_finished]
    is_hidden = launching.shows_output or not todo
    with tqdm(desc=f"{len(todo)} runs", total=len(todo), bar_format=form, smoothing=0, disable=is_hidden) as bar:
        while not all(future.done() for future in futures):
            wait(futures, timeout=1 if sys.stderr.isatty() else 10)
            bar.n = sum(map(share_done, todo))
            bar.refresh()
