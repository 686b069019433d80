"""Which runs of our own code serve a later command. Here "our" package is a stand-in that starts in no time."""

import json
import shutil
from pathlib import Path

import pytest
from lib.launching import keeping
from lib.launching.contents import Repository
from lib.launching.output import holding
from lib.launching.plans import Plan, note_inputs
from lib.launching.runs import Run
from lib.launching.snapshots import PACKAGE, snapshot_package
from lib.launching.training import Launching, train
from toys import snapshot

from lm_human_preference_details.lib.messages import UserError

TRAINER = """
import json, pathlib, sys
stage = pathlib.Path(sys.argv[-1].removeprefix("--run-dir="), "policy")
(stage / "model").mkdir(parents=True, exist_ok=True)
(stage / "model/model.safetensors").write_text("weights")
(stage / "config.json").write_text(json.dumps({"ppo": json.loads(sys.argv[1])}))
with open(stage / "metrics.jsonl", "a") as file:
    print(json.dumps({"elapsed/time": int(sys.argv[2])}), file=file)
print("trained", file=open("trainings", "a"))
"""


@pytest.fixture
def launched(monkeypatch):
    """Launch one run, and say whether it was kept, continued or trained anew."""
    package = Path("checkout", PACKAGE.name)
    package.mkdir(parents=True)
    (package / "trainer.py").write_text(TRAINER)
    Path("queries.txt").write_text("a")
    Path("trainings").touch()
    monkeypatch.setattr("lib.launching.snapshots.PACKAGE", package)

    def run(seconds=1, ppo=None, queries="queries.txt", at_once=1, **further):
        ppo = {"lr": 1, "micro_batch_size": 8} | (ppo or {})
        options = {f"policy.ppo.{name}": x for name, x in ppo.items()} | {"task.query_dataset": queries} | further
        before = Path("trainings").read_text()
        with holding(Path("out"), [], []) as output:
            code = output.choose_code({"base": snapshot_package(output.snapshots / "base")})["base"]
            command = [f"{code.package}/{PACKAGE.name}/trainer.py", json.dumps(ppo), str(seconds)]
            note_inputs(plan := Plan("base", "full", code, {"policy": command}, {"policy": options}, []), True)
            train([only := Run(plan, 1, Path("out/seed1"))], Launching(at_once=at_once), output)
        if only.problem:
            return only.problem
        if Path("trainings").read_text() == before:
            return "kept"
        return "continued" if len(only.metrics()) > 1 else "anew"

    return run


def edit_the_trainer():
    Path("checkout", PACKAGE.name, "trainer.py").write_text(TRAINER + "# mended")


def remove_the_model():
    shutil.rmtree("out/seed1/policy/model")


def spoil_the_model():
    Path("out/seed1/policy/model/model.safetensors").write_text("other weights")


def forget_the_record():
    """As an earlier release would have left it."""
    Path("out/seed1", keeping.RECORD).unlink()


def edit_the_data():
    Path("queries.txt").write_text("b")


@pytest.mark.parametrize(
    "slip", [edit_the_trainer, remove_the_model, spoil_the_model, forget_the_record, edit_the_data]
)
def test_a_short_run_is_trained_anew_after_any_change(slip, launched, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path.cwd()))  # a parent of the checkout
    assert [launched(), launched()] == ["anew", "kept"]
    slip()
    assert [launched(), launched()] == ["anew", "kept"]
    assert len(list(Path("out").glob(".earlier-*/seed1"))) == 1


def test_other_options_libraries_or_ways_of_launching_train_anew(launched, monkeypatch):
    launched()
    assert launched(ppo={"lr": 2}) == launched() == launched(at_once=2) == launched() == "anew"
    monkeypatch.setattr(keeping, "version_of", lambda _: "another")
    assert launched() == "anew"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert launched() == "anew"


def test_only_content_counts(launched):
    launched()
    trainer = Path("checkout", PACKAGE.name, "trainer.py")
    trainer.write_text(TRAINER)
    trainer.chmod(0o700)
    assert launched(queries=shutil.move("queries.txt", "moved.txt")) == "kept"
    assert len(list(Path("out/.snapshots").iterdir())) == 1


def test_a_long_run_continues_with_another_micro_batch_or_without_its_model(launched):
    launched(10_000)
    assert launched(10_000, {"micro_batch_size": 4}) == "continued"
    remove_the_model()
    assert launched(10_000) == "continued"
    with pytest.raises(UserError, match="a long run with other options"):
        launched(10_000, {"lr": 2})


@pytest.mark.parametrize("slip", [edit_the_trainer, spoil_the_model, forget_the_record])
def test_a_long_run_is_neither_given_up_nor_judged_without_proof(slip, launched):
    launched(10_000)
    slip()
    before = snapshot("out")
    with pytest.raises(UserError, match="may be a run of other code or data"):
        launched(10_000)
    assert snapshot("out") == before and launched(10_000, accept_edits=True) == "continued"


def test_a_new_commit_on_the_hub_is_other_data(launched, monkeypatch):
    commits = {"newest": "a", "cached": "a"}
    monkeypatch.setattr(Repository, "newest_commit", lambda _: commits["newest"])
    monkeypatch.setattr(Repository, "cached_commit", lambda _: commits["cached"])
    assert [launched(queries="team/queries"), launched(queries="team/queries")] == ["anew", "kept"]
    commits.update(newest="b", cached="b")
    assert launched(queries="team/queries") == "anew"
    commits.update(newest="c", cached="d")  # It changes again while the run trains.
    assert "new commit" in launched(queries="team/queries")
