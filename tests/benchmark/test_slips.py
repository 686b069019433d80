"""A verdict is about the code, data and flags that the user named, as they were when the command began."""

import inspect
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ablate
import launch
import pytest
import report
from filelock import FileLock
from lib.launching import training
from stand_ins import SIGN, flip_the_sign, seen_by, write_trainers
from toys import PACKAGE, small_policy, small_reward, snapshot

from lm_human_preference_details.lib.messages import UserError

HERE = "pathlib.Path(__file__).parent"


@pytest.fixture
def launched(monkeypatch):
    """Launch the trainers in mine/, and return what the judged runs have seen."""

    def seen(args):
        run.caveats = args.caveats
        return seen_by(args.run_dirs)

    def run(*argv):
        return launch.main(["--presets", "mini", "--script", "mine", "--seeds", "1", "--output", "runs/out", *argv])

    monkeypatch.setattr(report, "main", seen)
    return run


@pytest.mark.parametrize("baseline", ["runs/out", "runs", "runs/out/mini-seed1/policy", "link"])
def test_the_baseline_is_never_moved(baseline, launched):
    write_trainers()
    launched()
    Path("link").symlink_to("runs/out")
    before = snapshot("runs")
    with pytest.raises(UserError, match="Give another --output"):
        launched("--baseline", baseline)
    assert snapshot("runs") == before


def test_a_reward_model_that_a_flag_names_is_never_moved(launched):
    write_trainers()
    launched()
    Path("mine/train_reward.py").unlink()
    before = snapshot("runs")
    with pytest.raises(UserError, match="this command reads"):
        launched("--", "--policy.rewards.trained-model", "runs/out/mini-seed1/reward/model")
    assert snapshot("runs") == before


@pytest.mark.parametrize(
    ("stage", "ours", "theirs", "option"),
    [
        ("policy", "lr: float = 1e-5", "lr: float = 0.1", "--policy.ppo.lr 0.1"),
        ("policy", "float = 6.0", "float = 600", "--policy.rewards.kl-target 600"),
        ("reward", "lr: float = 5e-5", "lr: float = 0.1", "--reward.lr 0.1"),
        ("reward", "query_length: int = 64", "query_length: int = 9", "--task.query-length 9"),
    ],
)
def test_a_changed_default_that_the_task_would_override_is_refused(stage, ours, theirs, option, launched):
    write_trainers()
    copy = Path(f"mine/train_{stage}.py")
    copy.write_text(copy.read_text().replace(ours, theirs))
    with pytest.raises(UserError, match=f"mine={option}'"):
        launched()


def test_an_edit_to_a_module_that_a_copy_imports_is_trained_anew_and_nothing_is_lost(launched):
    write_trainers(SIGN, seconds=10_000)
    assert launched() == [1]
    flip_the_sign()
    assert launched() == [-1]
    assert seen_by(Path("runs/out").glob(".earlier-*/mini-seed1")) == [1]


def test_a_run_of_a_copy_is_never_reused_as_it_may_read_anything(launched, monkeypatch):
    write_trainers("os.environ['ALPHA']", seconds=10_000)
    for alpha in "12":
        monkeypatch.setenv("ALPHA", alpha)
        assert launched() == [alpha]


def test_a_folder_may_be_edited_while_it_trains(launched):
    edits = "[pathlib.Path('mine', name).write_text('0') for name in ('train_policy.py', 'helpers/shaping.py', '.w')]"
    write_trainers(f"{SIGN} * int(({HERE} / '.w').read_text())", reward=edits)
    Path("mine/.w").write_text("2")
    assert launched("--seeds", "1", "2", "3") == [2, 2, 2]


def test_a_folder_is_copied_without_the_runs_in_it(launched):
    write_trainers(f"sorted(path.name for path in {HERE}.rglob('*.*') if path.suffix != '.pyc')")
    launched("--output", "mine/runs/first")
    shutil.copytree("mine/runs/first/mini-seed1/policy", "mine/runs/by_hand/policy")
    assert launched("--output", "mine/runs/second") == [["shaping.py", "train_policy.py", "train_reward.py"]]


def test_a_single_file_finds_its_helpers_and_data_where_they_lie(launched, toy):
    write_trainers(f"{SIGN} * int(({HERE} / 'weight.txt').read_text())")
    Path("mine/weight.txt").write_text("3")
    flags = ["--", "--policy.rewards.trained-model", str(toy.reward_model)]
    assert launched("--script", "mine/train_policy.py", *flags) == [3]


def test_data_that_is_saved_unchanged_does_no_harm_and_changed_data_gives_no_verdict(launched):
    shutil.copy(PACKAGE / "mini/labels.jsonl", "labels.jsonl")
    save = "(file := pathlib.Path('labels.jsonl')).write_bytes(file.read_bytes() + {}), file.chmod(0o700)"
    write_trainers(reward=save.format("b''"))
    assert launched("--", "--reward.label-dataset", "labels.jsonl") == [0]
    write_trainers(reward=save.format("b' '"))
    with pytest.raises(UserError, match=r"labels\.jsonl has changed since the command began"):
        launched("--", "--reward.label-dataset", "labels.jsonl")


def test_a_flag_s_value_is_not_taken_for_an_input(launched):
    write_trainers("[args.exp_name, args.no_baseline]")
    flags = ["--policy.exp-name", "trial", "--policy.no-baseline"]
    assert launched("--output", "trial", "--", *flags) == [["trial", True]]


def test_a_flag_that_no_script_takes_is_refused(launched):
    write_trainers()
    with pytest.raises(UserError, match=r"no option --policy\.ppo\.lr-typo"):
        launched("--", "--policy.ppo.lr-typo", "1")
    assert not list(Path("runs/out").glob("*/*"))


@pytest.mark.parametrize("change", ["args.ppo, 'lr', 1.0", "args, 'seed', 7", "args.rewards, 'trained_model', 'old'"])
def test_a_run_that_records_other_options_than_its_plan_gets_no_verdict(change, launched):
    write_trainers(f"setattr({change})")
    with pytest.raises(UserError, match="is not the run that was planned"):
        launched()


def test_many_short_runs_at_once_all_report_their_own_status(launched, monkeypatch):
    monkeypatch.setattr(launch, "CORES", 8)
    write_trainers("args.seed")
    assert launched("--seeds", *map(str, range(16))) == list(range(16))


def test_no_log_or_record_holds_a_url_s_signature(launched, server, capfd):
    (server.folder / "labels.jsonl").write_text("{}")
    write_trainers(reward="print(sys.argv) or sys.exit(1)")
    with pytest.raises(UserError) as error:
        launched("--", "--reward.label-dataset", f"{server.url}labels.jsonl?sig=SECRET")
    launched("--dry-run", "--", "--reward.label-dataset", f"{server.url}labels.jsonl?sig=SECRET")
    written = [str(error.value), *capfd.readouterr(), *map(str, snapshot("runs").values())]
    assert "labels.jsonl" in written[0] and not any("SECRET" in text for text in written)


def interrupt_at_the_second_seed(launched, monkeypatch):
    def call(command, run, *rest, call=training.call):
        if run.seed == 2:
            raise KeyboardInterrupt
        return call(command, run, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "call", call)
        launched("--seeds", "1", "2")


def test_an_interrupted_command_of_long_runs_goes_on_from_its_own_snapshot(launched, monkeypatch):
    write_trainers(f"{SIGN} * time.time()", seconds=10_000)
    interrupt_at_the_second_seed(launched, monkeypatch)
    (first,) = seen_by(["runs/out/mini-seed1"])
    flip_the_sign()
    kept, second = launched("--seeds", "1", "2")
    assert kept == first < second and launched.caveats
    assert max(launched("--seeds", "1", "2")) < 0 and not launched.caveats


def test_long_runs_outlast_an_interrupted_report_but_not_a_finished_one(launched, monkeypatch):
    write_trainers(SIGN, seconds=10_000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(report, "main", lambda _: signal.default_int_handler(2, None))
        launched()
    flip_the_sign()
    assert [launched(), launched()] == [[1], [-1]]


def test_an_interrupted_command_of_short_runs_begins_anew(launched, monkeypatch):
    write_trainers(SIGN)
    interrupt_at_the_second_seed(launched, monkeypatch)
    flip_the_sign()
    assert launched("--seeds", "1", "2") == [-1, -1]


def test_a_command_of_long_runs_that_has_failed_trains_the_mended_code(launched):
    write_trainers("1 / (args.seed - 2)", seconds=10_000)
    with pytest.raises(UserError, match="ZeroDivisionError"):
        launched("--seeds", "1", "2")
    write_trainers("5", seconds=10_000)
    assert launched("--seeds", "1", "2") == [5, 5]


def test_a_second_command_leaves_a_folder_in_use_alone(launched):
    write_trainers()
    launched()
    before = snapshot("runs")
    with FileLock("runs/out/.lock"):
        for command in (launched, lambda: ablate.main(["--output", "runs/out"])):
            with pytest.raises(UserError, match="another command is using"):
                command()
    assert snapshot("runs") == before


def test_no_verdict_outlasts_a_command_that_fails(launched):
    write_trainers("sys.exit(0)")
    Path("runs/out/report").mkdir(parents=True)
    verdicts = [Path("runs/out/report/report.md"), Path("runs/out/ablation.json")]
    for verdict in verdicts:
        verdict.write_text("match")
    with pytest.raises(UserError, match="ended without saving a model"):
        launched()
    with pytest.raises(UserError, match="no such file"):
        ablate.main(["--output", "runs/out", "--scripts", "none.py"])
    assert not any(map(Path.exists, verdicts))


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_a_mac_or_windows_starts_fresh_processes_on_the_cpu(system, launched, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    write_trainers("[os.environ['ACCELERATE_USE_CPU'], 'transformers' in sys.modules]")
    assert launched() == [["true", False]]


@pytest.mark.slow
@pytest.mark.parametrize("script", [small_reward, small_policy])
def test_a_real_copy_s_changed_default_is_refused_by_both_commands(script):
    Path("copy.py").write_text(inspect.getsource(script).replace("query_length: int = 64", "query_length: int = 9"))
    with pytest.raises(UserError, match=r"mine=--task\.query-length 9'"):
        launch.main(["--presets", "mini", "--script", "copy.py"])
    with pytest.raises(UserError, match=r"mine=--task\.query-length 9'"):
        ablate.main(["--scripts", "copy.py", "--", "--preset", "mini"])


@pytest.mark.slow
def test_a_copy_runs_on_two_processes(launched):
    only_the_first = "int(os.environ['WORLD_SIZE']) if os.environ['RANK'] == '0' else sys.exit()"
    write_trainers(f"{SIGN} * {only_the_first}", reward=only_the_first)
    for trainer in Path("mine").glob("*.py"):
        trainer.write_text(trainer.read_text().replace("parents=True", "parents=True, exist_ok=True"))
    assert launched("--num-processes", "2") == [2]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_trainer_outlives_the_launcher(number):
    write_trainers(reward="pathlib.Path('started').write_text(str(os.getpid())) and time.sleep(600)")
    command = [sys.executable, launch.__file__, "--presets=mini", "--script=mine", "--seeds=1", "--output=out"]
    with subprocess.Popen(command) as launcher:
        while not Path("started").exists() and launcher.poll() is None:
            time.sleep(0.1)
        trainer_s_lock = FileLock("out/mini-seed1/.lock")
        with pytest.raises(TimeoutError):
            trainer_s_lock.acquire(timeout=0)
        launcher.send_signal(number)
    with trainer_s_lock.acquire(timeout=0 if number == signal.SIGTERM else 20), pytest.raises(ProcessLookupError):
        os.kill(int(Path("started").read_text()), 0)
