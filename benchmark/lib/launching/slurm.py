"""Runs of the full scripts as a SLURM job array, and a job for their report after it."""

import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from lib.launching.runs import Run
from lm_human_preference_details.lib.messages import UserError, say

SCRIPT = """#!/bin/bash
#SBATCH --job-name=lm-human-preferences
#SBATCH --array=0-{last}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={processes}
#SBATCH --cpus-per-task={cpus}
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --output={log}
#SBATCH --open-mode=append
export PYTHONPATH={package}${{PYTHONPATH:+:$PYTHONPATH}}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
case $SLURM_ARRAY_TASK_ID in
{cases}
esac
# Five minutes before its time limit the job requeues itself: that sends SIGTERM, on which it saves.
trap 'scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"; wait' USR1
# Each node fills in its own SLURM_NODEID. Some releases of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \\
    bash -c 'exec "$0" -m torch.distributed.run --node_rank="$SLURM_NODEID" "$@"' {python} \\
    --nnodes={nodes} --nproc_per_node={processes} --master_addr="$head" \\
    --master_port=$((10000 + SLURM_JOB_ID % 20000)) "$@" &
wait $!
"""


@dataclass
class Slurm:
    output: Path
    nodes: int
    processes: int  # on each node
    sbatch_options: str

    def script(self, runs: list[Run]) -> str:
        cases = [f"    {index}) set -- {shlex.join(run.commands[0])} ;;" for index, run in enumerate(runs)]
        return SCRIPT.format(
            last=len(runs) - 1,
            nodes=self.nodes,
            processes=self.processes,
            cpus=2 * self.processes,
            log=shlex.quote(str(self.output / "slurm-%A_%a.log")),
            cases="\n".join(cases),
            package=shlex.quote(runs[0].plan.code.package),
            python=shlex.quote(sys.executable),
        )

    def submit(self, runs: list[Run], afterwards: str) -> None:
        """`afterwards` is the shell command that writes the report."""
        script = self.script(runs)
        file = self.output / "array.sbatch"
        file.write_text(script)
        try:
            array = self.sbatch(str(file))
        finally:
            if "://" in script:  # The URL may be signed, and SLURM keeps a copy of its own.
                file.unlink()
        log = self.output / "slurm-report.log"
        last = self.sbatch(f"--dependency=afterany:{array}", f"--output={log}", "--wrap", afterwards)
        say(f"Submitted the runs as job {array}. Job {last} will then write {self.output / 'report'}")

    def sbatch(self, *arguments: str) -> str:
        """Give the number of the job."""
        command = ["sbatch", "--parsable", *shlex.split(self.sbatch_options), *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise UserError(f"sbatch refused the job: {result.stderr.strip()}")
        return result.stdout.strip().split(";")[0]


def check_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError("--slurm needs sbatch, which is not on the PATH. --dry-run prints the script.")
