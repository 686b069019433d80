"""Going back to an earlier policy: evaluation, snapshots and --initial-policy."""

from pathlib import Path

import pytest
from replay import watch
from test_resume import interrupt
from toys import (
    curves,
    policy,
)

from lm_human_preference_details.messages import UserError


def test_evaluation_has_a_point_before_training_and_the_share_that_ends(toy):
    toy.train("policy", "run", eval_dataset=toy.queries)
    toy.train("policy", "still", eval_dataset=toy.queries, ppo__lr=0)
    (first, *_, last), untrained = curves("run/policy"), curves("still/policy")[-1]
    assert first["eval/initial_score"] == untrained["eval/score"] != last["eval/score"]
    assert 0 < first["eval/initial_ended"] == untrained["eval/ended"] < 1


def test_an_abandoned_attempt_s_snapshots_go_aside(toy):
    interrupt(toy, "policy", "run", at_step=2, snapshot_interval=2, save_interval=100)
    toy.train("policy", "run", snapshot_interval=3)
    assert [path.name for path in Path("run/policy/snapshots").iterdir()] == ["update-3"]
    assert len(list(Path("run/policy").glob("earlier-logs-*/snapshots/update-2"))) == 1


def test_an_initial_policy_is_one_of_three_models_and_the_preview_s_before(toy, monkeypatch):
    start = toy.train("policy", "first")
    loads, previews = (
        watch(monkeypatch, policy, "load_model"),
        watch(monkeypatch, policy, "preview", lambda args, _: args[0]),
    )
    toy.train("policy", "second", initial_policy=start)
    assert len(loads) == 3
    toy.train("policy", "third", initial_policy=start, preview_dataset=toy.queries)
    assert previews[0].name_or_path == str(start)
    with pytest.raises(UserError, match="no such folder"):
        toy.train("policy", "fourth", initial_policy="runs/first/policy/model")
