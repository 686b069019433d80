"""A run keeps the hub's models and data sets that it began with. The libraries read their settings on import, so the
trainers run in an interpreter of their own, against a stand-in hub."""

import json
import os
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import hub
import pytest
from toys import ROOT, assert_same_stage, curves, make_model, write_jsonl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

TRAIN = """
import json, sys, time, traceback
time.sleep = lambda seconds: None  # the libraries wait before they try again
import pytest, tyro
from toys import policy, runs, small_reward
from lm_human_preference_details.lib.data import hub

runs.display.draw_curves = lambda *_: None
for line in sys.stdin:
    tier, flags, stop_at = json.loads(line)
    hub.begin_run(None)  # as in a new process
    end = runs.Run.end_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs.Run, "end_step", lambda run, step, state: 1 / (step != stop_at) and end(run, step, state))
        try:
            if tier == "full":
                policy.train(runs.parse_args(policy.preset_args, flags))
            else:
                small_reward.train(tyro.cli(small_reward.Args, args=flags))
        except BaseException:
            print("Failed:", traceback.format_exc())
    print("done", flush=True)
"""


def publish(folder, version):
    """The stand-in's commit is a hash of the folder's name, so the earlier one stays at its own."""
    base = make_model(folder / f"models/team/base/{version}", initializer_range=0.1 * version)
    judge = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    judge.save_pretrained(folder / f"models/team/judge/{version}")
    AutoTokenizer.from_pretrained(base).save_pretrained(folder / f"models/team/judge/{version}")
    texts = [{"text": f"{word} {'x' * version}"} for word in ("sea", "sky", "rain")]
    write_jsonl(hub.place(folder, f"datasets/team/queries/{version}/train.jsonl"), texts)
    for repository in folder.glob("*/team/*"):
        (repository / "main").unlink(missing_ok=True)
        (repository / "main").symlink_to(str(version))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with hub.serving(folder) as stand_in:
        env = (
            os.environ | stand_in.env | {"PYTHONPATH": os.pathsep.join([f"{ROOT}/benchmark", f"{ROOT}/tests/helpers"])}
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TRAIN], env=env, **pipes) as child:

            def train(flags, stop_at=None, tier="full"):
                print(json.dumps([tier, flags, stop_at]), file=child.stdin, flush=True)
                printed = "".join(takewhile("done\n".__ne__, child.stdout))
                assert ("ZeroDivisionError" in printed) if stop_at else ("Failed:" not in printed), printed

            stand_in.train = train
            yield stand_in


@pytest.fixture
def flags(toy, served):
    served.is_limiting = False
    shutil.rmtree(served.env["HF_HOME"], ignore_errors=True)
    publish(served.folder, 1)
    names = {"base_model": "team/base", "rewards__trained_model": "team/judge", "task__query_dataset": "team/queries"}
    return lambda run: toy.flags("policy", Path(run).resolve(), **names, save_interval=1)


def test_a_stopped_run_goes_on_with_its_own_commits_and_a_new_run_takes_the_newest(served, flags):
    served.train(flags("unbroken"))
    served.train(flags("run"), stop_at=1)
    shutil.copytree("run", "earlier")
    config = json.loads(Path("earlier/policy/config.json").read_text())
    assert set(config.pop("commits")) == {"model team/base", "model team/judge", "dataset team/queries"}
    Path("earlier/policy/config.json").write_text(json.dumps(config))  # as release 1.4 wrote it

    publish(served.folder, 2)
    for run in ("earlier", "new", "run"):
        served.train(flags(run))
    for run in ("earlier", "run"):
        assert_same_stage(f"{run}/policy", "unbroken/policy", exact=True)
    assert curves("new/policy")[0] != curves("unbroken/policy")[0]


def test_when_the_hub_refuses_either_tier_runs_from_the_cache(served, flags, toy):
    names = {"base_model": "team/base", "task__query_dataset": "team/queries"}
    served.train(flags("unbroken"))
    served.train(flags("run"), stop_at=1)
    served.train(toy.small_flags("reward", Path("small").resolve(), **names), tier="small")
    served.is_limiting = True
    for run in ("run", "new"):
        served.train(flags(run))
        assert_same_stage(f"{run}/policy", "unbroken/policy", exact=True)
    served.train(toy.small_flags("reward", Path("small again").resolve(), **names), tier="small")
    assert curves("small again/reward") == curves("small/reward")
