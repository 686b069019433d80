"""The worked example of docs/scaling.md: one edit, made in the small trainer and in the full one."""

import subprocess
from pathlib import Path

import pytest
import torch
from lib.launching.scripts import import_script
from processes import run_python
from toys import PACKAGE, ROOT, assert_same_stage, curves, policy, small_policy

from lm_human_preference_details.lib import runs


def patched(diff, script):
    subprocess.run(["patch", "-o", "warmup.py", PACKAGE / script, ROOT / "benchmark/variants" / diff], check=True)
    return Path("warmup.py").resolve()


@pytest.mark.parametrize("tier", ["small", "full"])
@pytest.mark.parametrize("warmup", [0, 2])
def test_the_policy_stays_put_while_its_values_learn(tier, warmup, toy):
    changes = {"ppo__warmup_updates": warmup, "ppo__total_episodes": 128}
    if tier == "small":
        toy.train_small("policy", "run", import_script(patched("small_warmup.diff", "train_policy.py")), **changes)
    else:
        script = import_script(patched("warmup.diff", "train_policy_accelerate.py"))
        script.train(runs.parse_args(script.preset_args, toy.flags("policy", "run", **changes)))
    logged = curves("run/policy")
    has_moved = [abs(line["objective/kl"]) > 1e-4 for line in logged]
    assert has_moved == [update > warmup for update in range(4)]
    assert logged[0]["ppo/val/mean"] == 0 != logged[1]["ppo/val/mean"]


def test_both_tiers_take_the_same_steps_when_a_weight_starts_late():
    def trained(step):
        weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
        optimizer = torch.optim.Adam(weights, fused=True)
        for t in range(1, 6):
            for weight in weights[t < 3 :]:
                weight.grad = torch.tensor([1e-4, 1.0]) * t
            step(optimizer, t)
        return torch.stack(weights)

    small = trained(lambda optimizer, t: small_policy.adam_step(optimizer, 0.1, t))
    full = trained(lambda optimizer, _: policy.adam_step(optimizer, 0.1, True, runs.connect()))
    assert torch.equal(small, full) and (small[0] > small[1]).all()


def test_the_full_trainer_warms_up_on_two_processes_as_on_one(toy):
    script = patched("warmup.diff", "train_policy_accelerate.py")
    for processes in (1, 2):
        run_python([script, *toy.flags("policy", f"run{processes}", ppo__warmup_updates=1)], processes)
    assert_same_stage("run1/policy", "run2/policy")
