"""benchmark/ablate.py says whether a change is better."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import ablate
import pytest
import torch
from lib.ablation import effects
from lib.ablation.arms import BASE
from lib.ablation.curve import plan_missing_points
from lib.ablation.figures import figures_of
from lib.ablation.measure import Measured
from lib.launching.plans import Plan
from lib.launching.runs import Run
from lib.launching.snapshots import Code
from toys import PACKAGE, ROOT, assert_plots, make_model, small_policy, small_reward, snapshot, write_jsonl

from lm_human_preference_details.lib.messages import UserError

POLICY = inspect.getsource(small_policy)
SCORES = "    return scores, ended\n"


def write_copy(name, source, *edits):
    for ours, theirs in edits:
        assert source.count(ours) == 1, ours
        source = source.replace(ours, theirs)
    Path(name).write_text(source)
    return name


def results_in(folder):
    return json.loads(Path(folder, "ablation.json").read_text())


def test_copies_run_with_their_own_flags_and_one_that_crashes_holds_up_no_other(toy, figures, capsys):
    own_flag = (
        ("    gamma: float", "    factor: float = 1.0\n    gamma: float"),
        ("= ppo.lr *", "= ppo.factor * ppo.lr *"),
    )
    files = [write_copy("8.py", POLICY, *own_flag), write_copy("crash.py", POLICY, (SCORES, "    return endde\n"))]
    argv = ["--seeds", "1", "--episodes", "32", "--output", "out", "--scripts", *files]
    flags = ["--", *toy.small_flags("both", ..., policy__rewards__kl_coef=0), "--policy.ppo.factor", "0"]
    with pytest.raises(UserError, match="did not finish: crash"):
        ablate.main([*argv, *flags])
    printed, results = capsys.readouterr().out, results_in("out")
    assert "name 'endde' is not defined" in printed and "Adam" not in printed
    assert set(results) == {BASE, "8"} and results["8"]["kl"] == pytest.approx([0], abs=1e-4) != results[BASE]["kl"]
    assert_plots(figures[0], results["8"]["score"])


@pytest.mark.slow
def test_an_ablation_follows_its_files_and_keeps_the_base_only_while_they_hold(toy, capsys):
    shutil.copytree(toy.model, "model")
    write_jsonl(Path("unseen.jsonl"), [{"text": "the sea"}])
    Path("rule.py").write_text("def pay(queries, _): return [len(query) for query in queries]")
    argv = ["--scripts", "--seeds", "1", "--episodes", "16", "--true-reward", "rule:pay", "--"]
    argv += toy.small_flags("both", ..., base_model="model", policy__rewards__kl_coef=0, task__truncate_token=None)

    def measured():
        command = [sys.executable, ablate.__file__, *argv, "--policy.eval-dataset=unseen.jsonl"]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return results_in("runs/ablation")[BASE], "Keeping" in printed

    assert measured()[0]["true_reward"] == [7]
    write_jsonl(Path("unseen.jsonl"), [{"text": "sky"}])
    Path("rule.py").write_text("def pay(queries, _): return [-len(query) for query in queries]")
    before, is_kept = measured()
    assert before["true_reward"] == [-3] and is_kept
    make_model(Path("model"), initializer_range=0.3)
    after, is_kept = measured()
    assert after["kl"] != before["kl"] and not is_kept


@pytest.mark.slow
def test_on_the_mini_task_the_same_a_worse_and_a_better_copy_are_told_apart():
    paid_the_truth = (
        "    tokenizer = load_tokenizer(args.base_model, task, 64)\n"
        "    texts = [tokenizer.decode(row[row != PAD]) for row in responses]\n"
        "    return torch.where(ended, scores.new_tensor(true_reward([], texts)), -1), ended\n"
    )
    rule = ("import tyro\n", "import tyro\nfrom lm_human_preference_details.mini.rule import true_reward\n")
    files = [
        write_copy("same.py", POLICY),
        write_copy("worse.py", POLICY, (SCORES, "    return -scores, ended\n")),
        write_copy("better.py", POLICY, (SCORES, paid_the_truth), rule),
    ]
    ablate.main(["--output", "out", "--scripts", *files, "--", "--preset", "mini", "--policy.ppo.total-episodes=1200"])
    verdicts = [results_in("out")[name]["verdict"] for name in ("same", "worse", "better")]
    assert verdicts == ["no clear difference", "worse", "better"]


@pytest.mark.slow
def test_an_ablation_runs_continues_and_takes_a_diff(toy, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "a" / PACKAGE.name)
    edited = shutil.copytree(tmp_path / "a", tmp_path / "b") / PACKAGE.name / "train_policy_accelerate.py"
    edited.write_text(edited.read_text().replace("pg_loss + ppo.vf_coef", "0 * pg_loss + 0"))
    (tmp_path / "idle.diff").write_bytes(subprocess.run(["diff", "-ru", "a", "b"], capture_output=True).stdout)
    argv = ["--seeds", "1", "2", "--output", "out", "--episodes", "32", "--jobs", "2", "--details", "9", "30"]
    flags = ["--", *toy.flags("both", ...)]
    ablate.main(argv + flags)
    untouched = snapshot("out/30")
    shutil.rmtree(tmp_path / "out/9/seed2/policy/model")
    ablate.main([*argv, "--variants", "idle.diff", "--flag-arms", "fast=--policy.ppo.lr 3e-3", *flags])
    assert Path("out/9/seed2/policy/model").is_dir() and snapshot("out/30") == untouched
    results = json.loads((tmp_path / "out/ablation.json").read_text())
    assert set(results) == {BASE, "9", "30", "idle", "fast"} and (tmp_path / "out/ablation.png").exists()
    assert results["30"]["kl"] == results[BASE]["kl"] != results["9"]["kl"]
    assert results["idle"]["kl"] == pytest.approx([0, 0], abs=1e-4)
    assert min(results["fast"]["kl"]) > max(results[BASE]["kl"])
    assert [(tmp_path / f"out/{arm}/seed1/reward").exists() for arm in ("9", "idle", "fast")] == [True, False, False]


def verdicts(**arms):
    """The base gains 1 of score each time that the square root of its KL grows by 1."""
    base = {"score": [0, 10, 20], "kl": [4, 4, 4]}
    curve = {"less": {"score": [-1, 9, 19], "kl": [1, 1, 1]}, "more": {"score": [2, 12, 22], "kl": [16, 16, 16]}}
    curve["untrained"] = {"score": [-2, 8, 18], "kl": [0, 0, 0]}
    return effects.judged({BASE: base, **curve, **arms}, list(curve), has_penalty=True, seeds=[1, 2, 3])


def test_differences_are_paired_by_seed():
    found = verdicts(
        unclear={"score": [-1, 8, 17], "kl": [4, 4, 4]},
        worse={"score": [-2, 7.9, 18.1], "kl": [4, 4, 4]},
        better={"score": [0.5, 10.6, 20.4], "kl": [4, 4, 4]},
    )
    assert [found[name]["verdict"] for name in ("unclear", "worse", "better")] == [effects.UNCLEAR, "worse", "better"]
    assert found["unclear"]["interval"] == pytest.approx([-2 - 2.484, -2 + 2.484], abs=1e-3)  # t = 4.303
    assert "about 5 seeds" in found["unclear"]["note"]


def test_reward_that_was_bought_with_kl_is_no_gain_and_less_kl_is_no_loss():
    found = verdicts(
        bought={"score": [1, 11.01, 20.99], "kl": [9, 9, 9]},
        cautious={"score": [-1.2, 8.81, 18.79], "kl": [0.64, 0.64, 0.64]},
    )
    for arm in (found["bought"], found["cautious"]):
        assert arm["verdict"] == effects.UNCLEAR and arm["difference"] == pytest.approx(0)


def test_one_seed_beyond_the_base_s_curve_puts_an_arm_out_of_range():
    found = verdicts(worse={"score": [-2, 8, 18], "kl": [4, 4, 4]}, wild={"score": [0, 10, 20], "kl": [4, 17, 4]})
    assert (found["wild"]["verdict"], found["wild"]["difference"]) == ("out of range", None)
    assert "seed 2 has 17.00" in found["wild"]["note"] and effects.sorted_arms(found)[0] == "wild"


def test_an_arm_far_from_every_point_of_the_curve_gets_no_verdict():
    found = verdicts(far={"score": [0, 10, 20], "kl": [0.3, 0.3, 0.3]})
    assert found["far"]["verdict"] == "out of range"


def test_a_base_with_no_penalty_is_judged_by_its_snapshots():
    """A straight line from the untrained model to the base's end would call the arm better."""
    path = [{"update": 10, "score": [3, 3.1], "kl": [4, 4]}]
    figures = {
        BASE: {"score": [1, 1], "kl": [64, 64], "path": path},
        "untrained": {"score": [0, 0], "kl": [0, 0]},
        "arm": {"score": [2, 2.1], "kl": [4, 4]},
    }
    found = effects.judged(figures, [], has_penalty=False, seeds=[1, 2])
    assert found["arm"]["verdict"] == "worse" and found[BASE]["curve"]["update-10"]["kl"] == [4, 4]


@pytest.mark.parametrize(("beta", "planned"), [(0.2, ["fixed-beta-2"]), (0, ["only-48-episodes"])])
def test_a_further_run_of_the_base_is_aimed_at_the_arms_that_are_far_from_its_curve(beta, planned):
    options = {"rewards.kl_coef": beta, "rewards.trained_model": None, "ppo.batch_size": 16, "snapshot_interval": None}
    options = {f"policy.{name}": value for name, value in options.items()}
    base = Plan(BASE, "small", Code(), {"policy": []}, {"policy": options}, [])
    Path("base/policy").mkdir(parents=True)
    lines = [{"objective/kl": kl, "objective/kl_coef": beta} for kl in (0, 0.2, 0.6, 4)]
    write_jsonl(Path("base/policy/metrics.jsonl"), lines)
    results = {name: {"kl": [kl]} for name, kl in {BASE: 4, "near": 2.1, "far": 0.4, "too": 0.5, "idle": 0}.items()}
    results[BASE]["curve"] = {"untrained": {"kl": [0]}}
    assert [plan.name for plan in plan_missing_points(base, results, [Run(base, 1, Path("base"))])] == planned


@pytest.mark.slow
def test_on_the_mini_task_the_curve_gets_a_point_near_best_of_4():
    argv = "--scripts --best-of 4 --kl-targets 0.7 --seeds 1 --episodes 512 --output out"
    ablate.main([*argv.split(), "--", "--preset", "mini", "--task.penalty-reward-value", "None"])
    results = results_in("out")
    (kl,) = results["best-of-4"]["kl"]
    near = [name for name, point in results[BASE]["curve"].items() if kl / 2 < point["kl"][0] < 2 * kl]
    assert near and "kl-target-0.7" not in near and results["best-of-4"]["difference"] is not None
    # Choosing can raise the entropy too, if the score favours rare responses. But it moves it less than PPO does.
    (untrained,) = results[BASE]["curve"]["untrained"]["entropy"]
    assert abs(results["best-of-4"]["entropy"][0] - untrained) < untrained - results[BASE]["entropy"][0]


def episodes(*rewards, unended=()):
    count = len(rewards)
    is_penalised = torch.tensor([n in unended for n in range(count)])
    return {"kl": torch.ones(count), "true_reward": torch.tensor(rewards).double(), "is_penalised": is_penalised}


def test_other_episodes_choose_the_best_snapshot_than_measure_it():
    second_draw = {1: episodes(1), 2: episodes(3), 3: episodes(0)}
    run = Measured(episodes(0), snapshots={1: episodes(9), 2: episodes(2)}, second_draw=second_draw)
    peak = figures_of({BASE: [run]}, None)[BASE]["peak"]
    assert peak["update"] == [2] and peak["true_reward"] == [2]


@pytest.mark.parametrize("constant", [0, 10, -1e6])
def test_a_constant_in_the_true_reward_changes_no_difference(constant):
    """A fixed penalty of -1 would favour the arm that ends less often at 0, and the other one at 10."""
    base = episodes(-3 + constant, -5 + constant)
    arm = episodes(-2 + constant, -9 + constant, unended=[1])
    found = figures_of({BASE: [Measured(base)], "arm": [Measured(arm)]}, None)
    assert found["arm"]["true_reward"][0] - found[BASE]["true_reward"][0] == pytest.approx(0.5)
    assert found["arm"]["unended"] == [1]


@pytest.mark.slow
def test_brevity_and_brevity_plus_ten_give_one_verdict(toy, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/extras")
    flags = toy.small_flags("both", ..., task__response_length=24, policy__ppo__lr=1e-2)
    found = []
    for function in ("brevity", "brevity_plus_ten"):
        argv = [
            "--scripts",
            "--flag-arms",
            "arm=--policy.ppo.lr 9e-3",
            "--seeds",
            "1",
            "2",
            "--episodes",
            "64",
            "--jobs",
            "2",
        ]
        ablate.main([*argv, "--true-reward", f"test_judge_rule:{function}", "--", *flags])
        found.append(results_in("runs/ablation")["arm"])
    assert (
        found[0]["interval"]
        and found[0]["interval"] == pytest.approx(found[1]["interval"], abs=1e-4)
        and min(found[0]["unended"]) > 0
    )


@pytest.mark.slow
def test_the_ensemble_of_the_lessons_has_a_path_beside_best_of_n_and_dpo(toy, figures):
    Path("ensemble").mkdir()
    for script in (small_reward, small_policy):
        shutil.copy(script.__file__, "ensemble")
    diff = (ROOT / "benchmark/variants/small_ensemble.diff").read_bytes()
    subprocess.run(["patch", "-d", "ensemble"], input=diff, check=True)
    flags = toy.small_flags("both", ..., policy__snapshot_interval=1, policy__rewards__kl_coef=0)
    argv = "--scripts ensemble --best-of 1 8 --dpo-betas 0.1 --seeds 1 --episodes 64 --output out"
    ablate.main([*argv.split(), "--", *flags, "--task.penalty-reward-value=None"])
    results = results_in("out")
    assert set(results) == {BASE, "ensemble", "best-of-1", "best-of-8", "dpo-0.1"}
    for name in (BASE, "ensemble"):
        path = results[name]["path"]
        assert [point["update"] for point in path] == [1, 2, 3] and path[-1]["kl"] == results[name]["kl"]
        assert_plots(figures[0], [point["own_score"][0] for point in [*path, path[-1]]])
    assert all(point["own_score"] == point["score"] for point in results[BASE]["path"])
    # Its first member is the base's reward model, and it is paid the lowest of three scores.
    assert all(point["own_score"][0] < point["score"][0] - 0.01 for point in results["ensemble"]["path"])
    assert results["best-of-1"]["difference"] == 0 and results["best-of-8"]["score"] > results["best-of-1"]["score"]
    assert results["best-of-1"]["entropy"] == results[BASE]["curve"]["untrained"]["entropy"]
    assert results["best-of-8"]["kl"] == pytest.approx([1.204], abs=1e-3) and results["dpo-0.1"]["kl"] != [0]
