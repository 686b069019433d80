"""Many short runs side by side, each in processes of its own."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from lib import CHECKOUT
from lib.launching import environment, launcher

CORES = min(os.cpu_count() or 1, 8)
# Importing these takes a quarter as long as a run of the mini task, so every process is forked from one that has.
LIBRARIES = ["accelerate", "datasets", "matplotlib.figure", "scipy.stats", "transformers.models.gpt2.modeling_gpt2"]
LIBRARIES += ["transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto", "tyro", "wandb"]


@dataclass
class Job:
    folder: Path  # the run's
    seed: int
    commands: list[list[str]]  # each is a script and its flags
    stamp: str = ""  # of the code and the flags: a run with another one is not reused
    can_continue: bool = True  # the small scripts cannot
    code: Path = CHECKOUT  # the folder from which the package is imported
    after: "Job | None" = None  # the run whose reward model this one uses

    @property
    def is_finished(self) -> bool:
        return any(self.folder.glob("policy/model/*.safetensors"))

    def updates_done(self) -> int:
        metrics = self.folder / "policy/metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def prepare(self) -> None:
        """An earlier run that cannot serve moves into a hidden folder, where no report looks."""
        stamp = self.folder / "stamp.txt"
        is_same = (stamp.read_text() if stamp.exists() else "") == self.stamp
        has_failed = (self.folder / "failed").exists()
        if self.folder.exists() and not (is_same and (self.can_continue or (self.is_finished and not has_failed))):
            self.folder.rename(Path(tempfile.mkdtemp(prefix=".earlier-", dir=self.folder.parent), self.folder.name))
        self.folder.mkdir(parents=True, exist_ok=True)
        stamp.write_text(self.stamp)

    def failure(self) -> str:
        log = self.folder / "log.txt"
        lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
        return "\n    ".join([f"{self.folder} did not finish. These are the last lines of {log}:", *lines[-12:]])


def act_as_python(job: Job, command: list[str], processes: int, threads: int) -> None:
    """Do what `python *command` would, with its output in the run's log."""
    with open(job.folder / "log.txt", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if processes > 1:
        sys.exit(subprocess.call([*launcher(processes), *command], env=environment(job.code)))
    for name in [name for name in sys.modules if name.startswith("lm_human_preference_details")]:
        del sys.modules[name]
    sys.path[:0] = [os.path.dirname(command[0]), str(job.code)]
    sys.argv = command
    torch.set_num_threads(threads)
    torch.manual_seed(job.seed)  # the full scripts draw nothing from it, but a mistake such as dropout does
    runpy.run_path(command[0], run_name="__main__")


def run_jobs(jobs: list[Job], updates: int, at_once: int, processes: int = 1) -> list[Job]:
    """Run those that are not finished, each of that many `updates`, and return those that failed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    threads = 1 if at_once > 1 else torch.get_num_threads()
    futures: dict[Path, Future[bool]] = {}

    def run(job: Job) -> bool:
        if job.after and not futures[job.after.folder].result():
            (job.folder / "log.txt").write_text(f"It needs the reward model of {job.after.folder}.")
            return False
        for command in [] if job.is_finished else job.commands:
            child = context.Process(target=act_as_python, args=(job, command, processes, threads))
            child.start()
            child.join()
            if child.exitcode:
                (job.folder / "failed").touch()
                return False
        return job.is_finished

    for job in jobs:
        job.prepare()
    pool = ThreadPoolExecutor(at_once)
    try:
        for job in jobs:
            futures[job.folder] = pool.submit(run, job)
        done = sum(job.updates_done() for job in jobs)
        with tqdm(desc=f"{len(jobs)} runs", total=updates * len(jobs), initial=done, unit="update", smoothing=0) as bar:
            while wait(futures.values(), timeout=1 if sys.stderr.isatty() else 10).not_done:
                bar.update(sum(job.updates_done() for job in jobs) - bar.n)
            bar.update(sum(job.updates_done() for job in jobs) - bar.n)
    finally:
        pool.shutdown(cancel_futures=True)
    return [job for job in jobs if not futures[job.folder].result()]
