"""launch.py: its commands, its SLURM jobs, and which runs it may keep."""

import os
import shutil
import subprocess
import sys

import launch
import pytest
from lib.launching import keeping
from toys import (
    ROOT,
    assert_same_stage,
    small_policy,
)

from lm_human_preference_details.lib.checks import UserError

# Stand-ins that do SLURM's work at once, on this machine.
FAKE_SLURM = {
    "scontrol": "echo 127.0.0.1",
    "srun": 'shift 2; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@"; wait',
    "sbatch": """echo "$*" >> sbatch_calls
if [[ $* == *--wrap* ]]; then bash -c "${@: -1}"
else SLURM_ARRAY_TASK_ID=0 SLURM_JOB_ID=$$ SLURM_CPUS_PER_TASK=2 bash "${@: -1}"; fi >> log 2>&1
echo '77;cluster'""",
}


def test_the_default_is_the_full_reproduction(capsys):
    assert launch.main(["--num-processes", "8", "--dry-run"]) == 0
    commands = capsys.readouterr().out.splitlines()
    assert len(set(commands)) == 21 and "report.py" in commands[-1]
    assert (
        all("--nproc_per_node=8" in command for command in commands[:-1]) and "descriptiveness-seed10" in commands[-2]
    )


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--num-processes", "600"], "processes idle"),
        (["--nodes", "2"], "needs --slurm"),
        (["--", "--seed=3"], "Use --presets"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(argv, message):
    with pytest.raises(UserError, match=message):
        launch.main(["--dry-run", *argv])


@pytest.mark.slow
def test_the_small_scripts_take_the_default_presets_and_a_folder_of_their_own(capsys):
    assert launch.main(["--script", small_policy.__file__, "--num-processes", "8", "--dry-run"]) == 0
    commands = capsys.readouterr().out.splitlines()
    assert len(commands) == 41 and "--label-dataset descriptiveness/offline_5k.json" in commands[-3]
    assert not any("runs/benchmark/" in command for command in commands)


@pytest.mark.slow
def test_a_launch_continues_what_was_interrupted_and_reports(toy, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(keeping, "seconds_trained", lambda folder: 10_000 * folder.exists())
    toy.train("both", tmp_path / "before")
    argv = ["--presets", "sentiment", "--seeds", "1", "--output", "after", "--baseline", "before"]
    argv += ["--", *toy.flags("both", ...)]
    assert launch.main(argv) == 0
    shutil.rmtree("after/sentiment-seed1/policy/model")
    assert launch.main(argv) == 0 and "Continuing after step 3" in capfd.readouterr().out
    assert "## own task: match" in (tmp_path / "after/report/report.md").read_text()


@pytest.mark.slow
def test_a_slurm_array_on_two_nodes(toy, tmp_path, monkeypatch):
    for name, script in FAKE_SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    toy.train("both", tmp_path / "before")
    argv = ["--presets", "sentiment", "--seeds", "1", "--output", "my runs", "--baseline", "before"]
    assert (
        launch.main([*argv, "--slurm", "--nodes", "2", "--sbatch-options=--time 5", "--", *toy.flags("both", ...)]) == 0
    )
    assert "on 2 processes" in (tmp_path / "log").read_text()
    assert "--time 5 --dependency=afterany:77 " in (tmp_path / "sbatch_calls").read_text()
    assert_same_stage(tmp_path / "my runs/sentiment-seed1/policy", tmp_path / "before/policy")
    assert "## own task: match" in (tmp_path / "my runs/report/report.md").read_text()


@pytest.mark.slow
def test_a_second_checkout_launches_its_own_trainers(tmp_path):
    for folder in ("benchmark", "lm_human_preference_details"):
        shutil.copytree(ROOT / folder, tmp_path / "second" / folder)
    command = [sys.executable, tmp_path / "second/benchmark/launch.py", "--presets=mini", "--slurm", "--dry-run"]
    script = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{tmp_path}/second/lm_human_preference_details/train_both_accelerate.py" in script
    assert f"PYTHONPATH={tmp_path}/second" in script and str(ROOT / "lm_human") not in script


def test_a_slurm_job_requeues_itself_before_its_time_limit(tmp_path, capsys):
    launch.main(["--presets", "sentiment", "--seeds", "1", "--slurm", "--dry-run"])
    (tmp_path / "job").write_text(capsys.readouterr().out)
    fakes = {"scontrol": 'echo "scontrol $*" >> calls', "srun": 'echo "srun $*" >> calls; kill -USR1 $PPID; sleep 0.5'}
    for name, script in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = "SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=0 SLURM_JOB_ID=8 SLURM_CPUS_PER_TASK=16"
    os.system(f'PATH="$PWD:$PATH" {job} bash job')
    calls = (tmp_path / "calls").read_text()
    assert "srun --kill-on-bad-exit --cpus-per-task=16 " in calls and calls.endswith("scontrol requeue 7_0\n")
