"""What a GPU run relies on, as far as a CPU can show it."""

import pytest
import torch
from accelerate.state import AcceleratorState
from processes import run_python
from replay import watch
from torch.overrides import TorchFunctionMode
from toys import assert_same_stage, curves, policy, reward, weights
from transformers import AutoModelForCausalLM

from lm_human_preference_details import runs


@pytest.fixture
def bf16(monkeypatch):
    """As under `accelerate launch --mixed_precision bf16`. accelerate keeps its settings in a singleton."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


def test_bf16_fakes_no_kl_and_trips_no_clip(toy, bf16, tmp_path, monkeypatch):
    sampled = watch(monkeypatch, policy, "sample_responses", lambda _, result: result[1].clone())
    rollouts = watch(monkeypatch, policy, "collect_rollout")
    dtypes = watch(
        monkeypatch, policy, "ppo_loss", lambda args, result: {args[0].dtype, args[1].dtype, result[0].dtype}
    )
    inner = watch(monkeypatch, torch.nn.GELU, "forward", lambda args, _: args[1].dtype)
    toy.train(
        "both",
        tmp_path,
        policy__ppo__noptepochs=1,
        policy__ppo__micro_batch_size=3,
        policy__ppo__sampling_micro_batch_size=32,
    )
    lines = curves(tmp_path / "policy")
    assert torch.bfloat16 in inner and all(found == {torch.float32} for found in dtypes)
    assert (sampled[0].sum(1).sort()[0] - rollouts[0].logprobs.sum(1).sort()[0]).abs().max() > 1e-4  # they do disagree
    assert lines[0]["objective/kl"] == 0
    assert all(
        line["ppo/policy/approxkl"] == line["ppo/policy/clipfrac"] == line["ppo/val/clipfrac"] == 0 for line in lines
    )
    assert all(x.dtype == torch.float32 for stage in ("reward", "policy") for x in weights(tmp_path / stage).values())


def test_frozen_models_in_bfloat16(toy, tmp_path, monkeypatch):
    dtypes = watch(monkeypatch, policy, "load_model", lambda _, model: model.dtype)
    toy.train("policy", tmp_path / "half", frozen_dtype="bfloat16")
    assert dtypes == [torch.float32, torch.bfloat16, torch.bfloat16]
    toy.train("policy", tmp_path / "full")
    half, full = (curves(tmp_path / name / "policy")[0] for name in ("half", "full"))
    assert 0 < abs(half["objective/kl"]) < 0.05 and half["objective/score"] == pytest.approx(
        full["objective/score"], abs=0.05
    )


class HostWaits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name == "tensor" and isinstance(args[0], list) and not args[0]:  # an empty cache: nothing is copied
            name = ""
        by_mask = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        self.count += by_mask or name in (
            "item",
            "tolist",
            "__bool__",
            "__int__",
            "__float__",
            "cpu",
            "numpy",
            "nonzero",
            "tensor",
        )
        return function(*args, **(kwargs or {}))


def test_the_sampling_loop_never_waits_for_the_device(toy):
    lm = policy.load_model(AutoModelForCausalLM, str(toy.model), runs.connect())
    contexts, noise = policy.pad_left([[1], [2, 3]], lm.device), policy.gumbel_noise(lm, 2, 8, "test")
    with HostWaits() as waits:
        responses, _, _ = policy.sample_responses(lm, contexts, noise, 0.7)
        assert waits.count == 0
        responses.tolist()
    assert waits.count == 1


@pytest.mark.parametrize(("trainer", "option"), [(reward, "micro_batch_size"), (policy, "ppo__micro_batch_size")])
def test_more_micro_batches_add_no_waits(trainer, option, toy, tmp_path, monkeypatch):
    counts = []
    for size in (1, 8):
        with HostWaits() as waits:
            toy.train("reward" if trainer is reward else "policy", tmp_path / str(size), **{option: size})
        counts.append(waits.count)
    assert counts[0] == counts[1] > 0


COUNT_EXCHANGES = """
import torch
from lm_human_preference_details import runs, train_policy_accelerate as policy
all_reduce, calls = torch.distributed.all_reduce, []
torch.distributed.all_reduce = lambda x, *rest, **options: calls.append(x.shape) or all_reduce(x, *rest, **options)
runs.main(policy.train, policy.preset_args)
print("exchanges of the position embedding:", calls.count((128, 16)))
"""


def test_gradients_are_exchanged_once_a_step(toy, tmp_path):
    (tmp_path / "count.py").write_text(COUNT_EXCHANGES)
    output = run_python(["count.py", *toy.flags("policy", tmp_path, ppo__micro_batch_size=2)], processes=2)
    assert "position embedding: 6\n" in output  # 3 updates of 2 epochs


def test_tf32_is_off_unless_asked_for(toy, tmp_path):
    for tf32 in (True, False):
        toy.train("policy", tmp_path / str(tf32), tf32=tf32)
        assert torch.backends.cuda.matmul.allow_tf32 == tf32


@pytest.mark.slow
def test_compiling_changes_only_rounding(toy, tmp_path):
    for compile in (True, False):
        toy.train("both", tmp_path / str(compile), compile=compile)
    for stage in ("reward", "policy"):
        assert_same_stage(tmp_path / "True" / stage, tmp_path / "False" / stage)
