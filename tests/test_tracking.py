"""Weights & Biases, offline."""

import json

import pytest
import wandb
from processes import finish, start
from replay import watch
from test_resume import interrupt


@pytest.fixture(autouse=True)
def fresh_wandb():
    yield
    wandb.teardown()


def test_each_stage_is_a_run_with_config_metrics_and_samples(toy, tmp_path, monkeypatch):
    configs = watch(monkeypatch, wandb, "init", lambda _, run: run.config)
    logs = watch(monkeypatch, wandb.Run, "log", lambda args, _: args[1])
    toy.train("both", tmp_path, track=True)
    assert [config["exp_name"] for config in configs] == ["train_reward_accelerate", "train_policy_accelerate"]
    assert configs[1]["rewards"]["label_dataset"] == str(toy.labels)
    updates = [log for log in logs if "objective/score" in log]
    assert [log["global_step"] for log in updates] == [0, 1, 2]
    assert all(
        log["objective/scores"] == log["objective/score"] and "ppo/policy/approxkl_avg" in log for log in updates
    )
    assert any(isinstance(log.get("samples"), wandb.Table) for log in logs)
    assert len(list(tmp_path.glob("*/wandb/offline-run-*/*.wandb"))) == 2


def test_a_continued_stage_continues_its_run(toy, tmp_path, monkeypatch):
    ids = watch(monkeypatch, wandb, "init", lambda _, run: run.id)
    interrupt(toy, "policy", tmp_path, at_step=1, track=True)
    toy.train("policy", tmp_path, track=True)
    assert ids == [json.loads((tmp_path / "policy/config.json").read_text())["wandb_id"]] * 2


def test_with_no_login_it_says_so_before_any_work(toy, tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    env = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    codes, (output,) = finish(start(toy.command("both", tmp_path / "run", policy__track=True), env=env))
    assert codes == [1] and "needs a W&B login" in output and "Traceback" not in output
    assert not (tmp_path / "run").exists()
