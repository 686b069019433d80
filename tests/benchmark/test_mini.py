"""The benchmark on the mini task: whole runs against every seed of OpenAI's code."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import launch
import numpy as np
import pytest
import report
import tyro
from lib.reporting import mini, settings
from lib.reporting.curves import REWARD_LOSS, read_run, smooth
from toys import PACKAGE, assert_plots, both, policy, read_jsonl, small_both, small_policy, write_jsonl

from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.inputs import resolved_penalty
from lm_human_preference_details.lib.options import flatten
from lm_human_preference_details.mini.rule import true_reward


def seeds_of(curves, seeds):
    return [{metric: values[seed] for metric, values in curves.items()} for seed in seeds]


def outcomes(ours, reference=None):
    return {verdict.metric: verdict.outcome for verdict in mini.judge(reference or mini.openai_curves(), ours)}


def test_openai_s_own_seeds_raise_few_false_alarms():
    curves, rng, alarms = mini.openai_curves(), np.random.default_rng(0), 0
    for _ in range(400):
        order = rng.permutation(24)
        others = {metric: values[order[4:]] for metric, values in curves.items()}
        alarms += "regression" in outcomes(seeds_of(curves, order[:4]), others).values()
    assert alarms < 0.05 * 400


@pytest.mark.parametrize(
    ("metric", "change"),
    [
        ("objective/kl", lambda x: x + 0.9),
        ("ppo/loss/value", lambda x: 1.15 * x),
        ("objective/score", lambda x: x * np.nan),
    ],
)
def test_a_phase_is_judged_by_how_its_mean_varies(metric, change):
    changed = [run | {metric: change(run[metric])} for run in seeds_of(mini.openai_curves(), range(4))]
    assert [name for name, outcome in outcomes(changed).items() if outcome != "match"] == [metric]


def write_run(folder, updates=150, without=(REWARD_LOSS,)):
    """A run of the mini preset that has the curves of OpenAI's first seed."""
    (stage := Path(folder, "policy")).mkdir(parents=True)
    config = asdict(policy.preset_args("mini")) | {"format_version": 1, "code": {}}
    config["task"]["truncate_token"], config["rewards"]["label_dataset"] = 13, "mini/labels.jsonl"
    (stage / "config.json").write_text(json.dumps(config))
    curves = {name: x[0] for name, x in mini.openai_curves().items() if name not in (REWARD_LOSS, *without)}
    write_jsonl(stage / "metrics.jsonl", [{"step": n} | {k: x[n] for k, x in curves.items()} for n in range(updates)])
    return report.main(report.Args([Path(folder)], Path("report")))


def test_the_report_opens_with_its_verdict_and_its_figure(figures):
    assert write_run("run", without=["ppo/loss/value"]) == 0
    verdict, figure, table, *_ = Path("report/report.md").read_text().split("\n\n")
    assert "mini: match (not logged: " in verdict and "ppo/loss/value" in verdict and "only by their names" in verdict
    assert "(mini.png)" in figure and "`ppo/loss/value` | not logged" in table
    band = mini.bands(["objective/kl"])["objective/kl"]
    assert_plots(figures[0], band.mean)
    assert_plots(figures[0], smooth(mini.openai_curves()["objective/kl"][0], band))


def test_an_unfinished_run_is_never_a_match(monkeypatch):
    monkeypatch.setattr(report, "draw", lambda *_: None)
    assert write_run("run", updates=100) == 2


def test_the_flags_and_the_preset_are_one_task():
    small = flatten(asdict(tyro.cli(small_both.Args, args=(PACKAGE / "mini/flags.txt").read_text().split())))
    full = flatten(asdict(both.preset_args("mini")))
    assert small.pop("reward.labels.num_train") == full["reward.labels.max_train"]
    assert small.pop("task.penalty_reward_value") == resolved_penalty(full["task.penalty_reward_value"], False)
    assert all(full[name] == value for name, value in small.items() if "micro_batch" not in name)


def test_the_rule_is_the_one_that_made_the_labels():
    labels = read_jsonl(PACKAGE / "mini/labels.jsonl")
    rewards = np.array([true_reward([], [label[f"sample{n}"] for n in range(4)]) for label in labels])
    chosen = rewards[range(len(labels)), [label["best"] for label in labels]]
    assert (np.log(np.exp(rewards).sum(1)) - chosen).mean() == pytest.approx(0.92, abs=0.01)


def launched(script, *flags):
    return launch.main(["--presets", "mini", "--script", str(script), "--seeds", "1", "--output", "out", *flags])


def test_one_seed_of_the_small_scripts_matches():
    assert launched(small_policy.__file__) == 0
    written = Path("out/report/report.md").read_text()
    assert written.startswith("## mini: match, as") and written.count("| match |") == 20


def test_a_spoiled_copy_fails():
    """The mistake is in a default, which the report must not take for another experiment."""
    Path("my copy").write_text(inspect.getsource(small_policy).replace("noptepochs: int = 4", "noptepochs: int = 2"))
    assert launched("my copy") == 1
    assert "--ppo.noptepochs is 2, not 4" in Path("out/report/report.md").read_text()


@pytest.mark.parametrize("tier", [small_both, pytest.param(both, marks=pytest.mark.slow)])
def test_the_mini_task_is_known_by_its_content(tier, monkeypatch):
    def causes(name):
        flags = (PACKAGE / "mini/flags.txt").read_text().replace("mini/", f"{name}/").split()
        flags += ["--run-dir", f"{name}-run", "--policy.ppo.total-episodes=16", "--reward.rollout-batch-size=16"]
        flags += ["--reward.normalize-samples=16"]
        monkeypatch.setattr(tier.train_reward, "adam_step", lambda optimizer, *_: optimizer.zero_grad())
        tier.train(
            runs.parse_args(both.preset_args, ["--preset=mini", *flags])
            if tier is both
            else tyro.cli(tier.Args, args=flags)
        )
        run = read_run(Path(f"{name}-run"))
        assert settings.task_of(run) == "mini"
        found = settings.differences_from_preset(run, "mini", stand_in=False)
        return {text.split()[2] for text in found if "hyperparameters" not in text}

    shutil.copytree(PACKAGE / "mini", "intact")
    Path("intact/queries.txt").write_bytes(Path("intact/queries.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert not causes("intact")
    os.rename("intact", "mini")
    for name in ("queries.txt", "labels.jsonl"):
        Path("mini", name).write_text(Path("mini", name).read_text().replace(" the ", " a ", 1))
    weights = Path("mini/model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert causes("mini") == {"--base-model", "--task.query-dataset", "--label-dataset"}


@pytest.mark.slow
def test_a_script_that_is_missing_exits_2():
    done = subprocess.run([sys.executable, launch.__file__, "--presets=mini", "--script=none.py"], capture_output=True)
    assert done.returncode == 2 and b"none.py: no such file" in done.stderr


@pytest.mark.slow
def test_four_seeds_of_the_full_scripts_match():
    assert launch.main(["--presets", "mini"]) == 0
