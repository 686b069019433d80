"""Both tiers reach the exact optimum, and wrong ones do not. The seed is exact.py's default."""

import difflib
import inspect
import json
from pathlib import Path

import exact
import pytest
import torch
from lib.optimum import results, theory
from lib.optimum.task import Task, kl
from toys import assert_plots, policy, small_policy

from lm_human_preference_details.lib.messages import UserError


def gaps(*argv):
    exact.main(["--json", "out/exact.json", "--figure", "out/exact.png", *argv])
    return {arm: x["gap_closed"] for arm, x in json.loads(Path("out/exact.json").read_text()).items()}


def test_both_tiers_close_nine_tenths_of_the_distance(figures):
    found = gaps()
    assert found.keys() == {"small", "full"} and min(found["small"] + found["full"]) >= 0.9
    path = json.loads(Path("out/exact.json").read_text())["small"]["path"]
    assert_plots(figures[0], [1 - gap_closed for _, gap_closed, *_ in path])


def test_a_flipped_penalty_and_another_beta_fall_short():
    def closed(script, *flags):
        return gaps("--updates", "40", "--script", script, *flags)[Path(script).stem][0]

    Path("flipped.py").write_text(inspect.getsource(small_policy).replace("= -kl_coef *", "= kl_coef *"))
    assert closed(small_policy.__file__) > 0.8
    assert closed("flipped.py") < 0.5
    assert closed(small_policy.__file__, "--kl-coef", "1", "--", "--rewards.kl-coef=0.4") < 0.5


@pytest.mark.parametrize("chat", [False, True])
def test_no_policy_beats_the_optimum(chat, tmp_path):
    task = Task(tmp_path, chat)
    torch.testing.assert_close(task.rho.exp().sum(1), torch.ones(4, dtype=torch.float64))

    def objective(logprobs):
        distance, reward = task.point(logprobs)
        return reward - 0.4 * distance

    best = task.optimum(0.4)
    for other in (task.rho, task.optimum(0.3), (best + torch.randn_like(best)).log_softmax(1)):
        assert objective(best) - objective(other) == pytest.approx(0.4 * kl(other, best)) and kl(other, best) > 0


def test_a_strong_forward_penalty_stays_at_the_base_model_and_a_weak_one_leaves_it(tmp_path):
    task = Task(tmp_path)
    assert kl(theory.forward_kl_policy(task, 1000), task.rho) < 1e-4
    assert task.point(theory.forward_kl_policy(task, 0.1))[1] > task.point(task.rho)[1] + 1


def test_a_plain_diff_is_an_arm_and_runs_its_own_code(tmp_path):
    source = inspect.getsource(policy)
    edited = source.replace("lr = ppo.lr * (1 - update / num_updates)", "lr = 0.0")
    names = "/somewhere/train_policy_accelerate.py\t2020-01-01", "mine.py"
    Path("still.diff").write_text(
        "".join(difflib.unified_diff(source.splitlines(True), edited.splitlines(True), *names))
    )
    found = gaps("--variants", "still.diff", "--updates", "5")
    assert found["still"] == [0] and found["full"][0] > 0.05


def test_a_diff_of_the_small_script_is_no_arm(tmp_path):
    lines = inspect.getsource(small_policy).splitlines(True)
    Path("small.diff").write_text("".join(difflib.unified_diff(lines, [*lines, "# more\n"], "train_policy.py", "a.py")))
    with pytest.raises(UserError, match="changes nothing in the full scripts"):
        exact.main(["--variants", "small.diff"])


def test_verdicts_tell_slow_from_wrong():
    arms = {"full": (0.98, 0.99), "same": (0.98, None), "fine": (0.97, None), "slow": (0.8, 0.97), "wrong": (0.8, 0.82)}
    found = {name: {"gap_closed": [a]} | ({"gap_closed_longer": [b]} if b else {}) for name, (a, b) in arms.items()}
    verdicts = [results.verdict(found, name) for name in found]
    assert verdicts == ["", "changed nothing", "does not matter", "slower", "wrong answer"]
