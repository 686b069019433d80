"""A run survives signals, kills, a full disk and a second copy of itself, and ends as if nothing had happened."""

import errno
import json
import os
import random
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
from processes import finish, run_python, start
from toys import ROOT, SCRIPTS, assert_same_stage, curves, interrupt, make_labels, read_jsonl, snapshot, write_jsonl

from lm_human_preference_details.extras.labelling.store import Media, Store
from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.checks import UserError
from lm_human_preference_details.lib.runs import checkpoints

LONG = {
    "reward__batch_size": 2,
    "reward__save_interval": 2,
    "policy__save_interval": 2,
    "policy__ppo__total_episodes": 32 * 24,
}
LONG |= {"policy__save_rollouts": True}


def steps_logged(folder):
    try:
        return sum(path.read_bytes().count(b"\n") for path in folder.glob("*/metrics.jsonl"))
    except FileNotFoundError:  # a stage with no checkpoint starts again, and is setting its log aside
        return 0


def wait_for(condition, children):
    deadline = time.monotonic() + 200
    while not condition():
        assert children[0].is_alive(), finish(children)
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def assert_same_run(one, other, exact):
    for stage in ("reward", "policy"):
        assert_same_stage(one / stage, other / stage, exact)
    for name in ("samples.jsonl", "rollouts.jsonl"):
        lines = [read_jsonl(folder / "policy" / name) for folder in (one, other)]
        assert lines[0] == lines[1] if exact else [x["response"] for x in lines[0]] == [x["response"] for x in lines[1]]


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    """The long run, on one process."""
    return toy.train("both", tmp_path_factory.mktemp("unbroken"), **LONG).parents[1]


@pytest.fixture(scope="module")
def crashed(toy, tmp_path_factory):
    """A policy run with a checkpoint after two steps."""
    interrupt(toy, "policy", folder := tmp_path_factory.mktemp("crashed"), at_step=2)
    return folder


@pytest.mark.parametrize("processes", [1, 2])
def test_killed_at_random_moments_it_ends_bit_for_bit_the_same(processes, toy, unbroken, tmp_path):
    rng, folder = random.Random(processes), tmp_path / "killed"
    if processes > 1:  # they round otherwise
        run_python(toy.command("both", unbroken := tmp_path / "unbroken", **LONG), processes)
    # The stages have 22 and 24 steps. One kill comes in each, and one while a checkpoint is being written.
    for step, in_a_save in ((rng.randint(2, 18), False), (rng.randint(24, 30), True), (rng.randint(36, 42), False)):
        children = start(toy.command("both", folder, **LONG), processes)
        wait_for(lambda step=step: steps_logged(folder) >= step, children)
        if in_a_save:
            wait_for(lambda: any(folder.glob("policy/checkpoint/.*")), children)
        else:
            time.sleep(rng.uniform(0, 0.03))
        for child in children:
            child.kill()
        assert finish(children)[0][0] == -signal.SIGKILL and not (folder / "policy/model").exists()
    output = run_python(toy.command("both", folder, **LONG), processes)
    assert "reward stage in" in output and "Continuing after step" in output
    assert_same_run(folder, unbroken, exact=True)


@pytest.mark.parametrize(
    ("number", "processes", "step"), [(signal.SIGINT, 1, 3), (signal.SIGHUP, 1, 4), (signal.SIGTERM, 2, 25)]
)
def test_a_signal_saves_and_a_second_run_is_refused(number, processes, step, toy, unbroken, tmp_path):
    options, folder = LONG | {"reward__save_interval": None, "policy__save_interval": None}, tmp_path / "stopped"
    children = start(toy.command("both", folder, **options), processes)
    wait_for(lambda: steps_logged(folder) >= step, children)
    os.kill(children[0].pid, signal.SIGSTOP)
    try:
        with pytest.raises(UserError, match="another run is using"):
            toy.train("both", folder, **options)
    finally:
        os.kill(children[-1].pid, number)
        os.kill(children[0].pid, signal.SIGCONT)
    codes, outputs = finish(children)
    assert (
        codes == [128 + number] * processes
        and "Stopped and saved" in outputs[0]
        and "Traceback" not in "".join(outputs)
    )
    assert sum(
        json.loads(path.read_text())["steps_done"] for path in folder.glob("*/checkpoint/state.json")
    ) == steps_logged(folder)

    toy.train("both", folder, **options)  # on one process, whatever it began on
    assert_same_run(folder, unbroken, exact=processes == 1)


@pytest.mark.parametrize("script", ["reward", "policy"])
def test_a_crash_at_each_file_operation_loses_nothing(script, toy, tmp_path, monkeypatch):
    """Every save goes through flushes; fail each in turn, as a full disk would."""
    monkeypatch.setattr(runs.display, "draw_curves", lambda path, _: runs.files.write_bytes(path, b"a picture"))
    options = {"save_interval": 2} | ({"labels__num_train": 24} if script == "reward" else {})
    args, train = toy.args(script, tmp_path / "unbroken", **options), SCRIPTS[script].train
    train(args)
    flush, failures = runs.files.flush_to_disk, 0
    for fatal in range(0, 100, 3):
        folder, calls = tmp_path / str(fatal), iter(range(1000))

        def failing(path, fatal=fatal, calls=calls):
            if next(calls) == fatal:
                raise OSError(errno.ENOSPC, "No space left on device")
            flush(path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runs.files, "flush_to_disk", failing)
            try:
                train(replace(args, run_dir=str(folder)))
                break
            except UserError as error:
                assert "No space left" in str(error) and "checkpoint is untouched" in str(error)
        train(replace(args, run_dir=str(folder)))
        assert_same_stage(folder / script, tmp_path / "unbroken" / script, exact=True)
        failures += 1
    assert failures >= 7


def test_a_write_that_the_system_cuts_short_keeps_the_last_checkpoint(toy, tmp_path):
    resource = pytest.importorskip("resource")
    interrupt(toy, "policy", tmp_path, at_step=1)
    before, limits = snapshot(tmp_path / "policy/checkpoint"), resource.getrlimit(resource.RLIMIT_FSIZE)
    save = checkpoints.save

    def limited(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="could not write"):
        patch.setattr(checkpoints, "save", limited)
        toy.train("policy", tmp_path)
    assert snapshot(tmp_path / "policy/checkpoint") == before


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint/step-2.safetensors", lambda data: data[:-100], "checksum"),
        ("checkpoint/step-2.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        ("checkpoint/step-2.safetensors", None, "missing"),
        ("checkpoint/state.json", lambda data: data[:40], "damaged"),
        ("checkpoint/state.json", lambda data: data.replace(b'"kl_coef": 0', b'"kl_coef": 9'), "checksum"),
        ("checkpoint/state.json", None, "missing"),
        ("config.json", lambda data: b"[]", "damaged"),
        ("config.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 99'), "Upgrade"),
        ("config.json", None, "no config.json"),
        ("metrics.jsonl", lambda data: data[:50], "line 1 is cut short"),
        ("metrics.jsonl", lambda data: b"", "0 of the checkpoint's 2 steps"),
    ],
)
def test_damage_is_reported_and_nothing_is_touched(name, damage, message, toy, crashed, tmp_path):
    shutil.copytree(crashed, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "policy" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        toy.train("policy", tmp_path)
    assert snapshot(tmp_path) == before


def test_half_a_line_of_metrics_is_dropped(toy, tmp_path):
    interrupt(toy, "policy", tmp_path, at_step=1)
    with (tmp_path / "policy/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "objec')
    toy.train("policy", tmp_path)
    assert [line["step"] for line in curves(tmp_path / "policy")] == [0, 1, 2]


def test_a_changed_option_or_file_is_named_and_a_finished_run_is_left_alone(toy, tmp_path, capsys):
    labels, folder = write_jsonl(tmp_path / "labels.jsonl", make_labels(16)), tmp_path / "run"
    toy.train("both", folder, reward__label_dataset=labels)
    before = snapshot(folder)
    with pytest.raises(UserError, match=r"--policy.ppo.lr was 0.001 and is now 0.002"):
        toy.train("both", folder, reward__label_dataset=labels, policy__ppo__lr=0.002)
    moved = labels.rename(tmp_path / "moved.jsonl")
    toy.train("both", folder, reward__label_dataset=moved, policy__ppo__micro_batch_size=2, reward__save_interval=7)
    assert capsys.readouterr().out.count("already finished") == 3
    write_jsonl(labels, make_labels(16, seed=5))
    with pytest.raises(UserError, match=r"what --reward.label-dataset .* gives has changed"):
        toy.train("both", folder, reward__label_dataset=labels)
    assert snapshot(folder) == before


def test_a_stage_s_folder_is_not_taken_for_a_new_run(toy):
    with pytest.raises(UserError, match=f"one stage of a run.*--run-dir {toy.reward_model.parents[1]}$"):
        toy.train("both", toy.reward_model.parent)


def test_a_label_store_of_format_version_1_opens(tmp_path):
    store = Store(shutil.copy(ROOT / "tests/format_v1/labels.sqlite", tmp_path))
    assert [answer.choice for answer in store.answers("texts")] == [1, "tie", "cant_tell"]
    assert store.items("clips", ["pair"])[0].options == [Media("image/gif", b"left"), Media("image/gif", b"right")]
    assert store.answer("texts", store.next_item("texts", "tab").key, "tab", 0) == "saved"


@pytest.mark.parametrize("script", ["reward", "policy"])
def test_a_crashed_run_continues_on_any_device(script, toy, tmp_path):
    """`make test-gpu` runs this one: a GPU's sums are not reproducible bit for bit."""
    interrupt(toy, script, tmp_path / "crashed", at_step=1)
    for name in ("crashed", "unbroken"):
        toy.train(script, tmp_path / name)
    assert_same_stage(tmp_path / "crashed" / script, tmp_path / "unbroken" / script)


@pytest.mark.parametrize("finished", [False, True])
def test_logs_are_set_aside_when_the_checkpoint_has_gone(finished, toy, tmp_path, capsys):
    toy.train("policy", tmp_path) if finished else interrupt(toy, "policy", tmp_path, at_step=1)
    logged = {path.name: path.read_bytes() for path in tmp_path.glob("policy/*.jsonl")}
    for name in ("checkpoint", "model"):
        shutil.rmtree(tmp_path / "policy" / name, ignore_errors=True)
    toy.train("policy", tmp_path)
    (aside,) = tmp_path.glob("policy/earlier-logs-*")
    assert {path.name: path.read_bytes() for path in aside.glob("*.jsonl")} == logged and len(logged) == 2
    assert str(aside) in capsys.readouterr().out and len(curves(tmp_path / "policy")) == 3


def test_a_damaged_line_costs_none_of_the_good_ones(toy, tmp_path):
    interrupt(toy, "policy", tmp_path, at_step=2, save_rollouts=True)
    lines = (path := tmp_path / "policy/rollouts.jsonl").read_text().splitlines()
    path.write_text("\n".join([*lines[:2], lines[2][:30], *lines[3:], ""]))
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"rollouts.jsonl is damaged.*line 3"):
        toy.train("policy", tmp_path, save_rollouts=True)
    assert snapshot(tmp_path) == before


def test_a_full_disk_under_standard_output_stops_nothing(toy, tmp_path):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    script, *flags = toy.command("policy", "run")
    (tmp_path / "full.py").write_text("import os\nos.dup2(os.open('/dev/full', os.O_WRONLY), 1)\n" + script.read_text())
    output = run_python(["full.py", *flags])
    assert output.splitlines() == [
        "Standard output failed (No space left on device), so nothing more is printed there."
    ]
    assert (tmp_path / "run/policy/model").is_dir()


def test_the_death_of_one_process_is_one_line_from_the_other(toy, tmp_path):
    children = start(toy.command("both", tmp_path, **LONG), processes=2)
    wait_for(lambda: steps_logged(tmp_path) >= 3, children)
    children[1].kill()
    (code, _), (output, _) = finish(children)
    assert code == 1 and "another process of this run has died" in output and "Traceback" not in output


def test_a_model_without_weights_is_damaged(toy, tmp_path):
    (toy.train("reward", tmp_path) / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model is damaged.*no weights"):
        toy.train("reward", tmp_path)


@pytest.mark.parametrize("script", SCRIPTS)
def test_naming_a_preset_in_python_is_not_taken_for_its_settings(script):
    with pytest.raises(UserError, match=r"preset_args\('demo'\)"):
        SCRIPTS[script].train(SCRIPTS[script].Args(preset="demo"))


def test_without_flock_the_lock_of_a_killed_run_is_named_and_can_be_deleted(toy, monkeypatch):
    """filelock then uses a marker file, which outlives its process."""
    interrupt(toy, "policy", "run", at_step=1)
    monkeypatch.setattr("lm_human_preference_details.lib.runs.run.FileLock", filelock.SoftFileLock)
    marker = Path("run/policy/.lock")
    marker.write_text("12345\nanother-machine\n")
    with pytest.raises(UserError, match=f"delete .*{marker}"):
        toy.train("policy", "run")
    marker.unlink()
    toy.train("policy", "run")
    assert len(curves("run/policy")) == 3
