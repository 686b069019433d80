"""What a GPU run relies on, as far as a CPU can show it."""

import pytest
import torch
from accelerate.state import AcceleratorState
from processes import run_python
from replay import watch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from toys import assert_same_stage, curves, make_model, policy, reward, weights
from transformers import AutoModelForCausalLM

from lm_human_preference_details.lib import data, runs


@pytest.fixture
def bf16(monkeypatch):
    """As under `accelerate launch --mixed_precision bf16`. accelerate keeps its settings in a singleton."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_bf16_fakes_no_kl_and_trips_no_clip(lora_rank, toy, bf16, tmp_path, monkeypatch):
    """Whether the sampler rounds otherwise than a full pass depends on the processor, so here it is made to."""

    def rounds_otherwise(*args, sample=policy.sample_responses, **options):
        responses, logprobs, states = sample(*args, **options)
        return responses, logprobs + 0.01, states + 0.01

    monkeypatch.setattr(policy, "sample_responses", rounds_otherwise)
    dtypes = watch(
        monkeypatch, policy, "ppo_loss", lambda args, result: {args[0].dtype, args[1].dtype, result[0].dtype}
    )
    inner = watch(monkeypatch, torch.nn.GELU, "forward", lambda args, _: args[1].dtype)
    toy.train(
        "both",
        tmp_path,
        reward__lora_rank=lora_rank,
        policy__lora_rank=lora_rank,
        policy__ppo__noptepochs=1,
        policy__ppo__micro_batch_size=3,
        policy__ppo__sampling_micro_batch_size=32,
    )
    lines = curves(tmp_path / "policy")
    assert torch.bfloat16 in inner and all(found == {torch.float32} for found in dtypes)
    assert lines[0]["objective/kl"] == 0
    assert all(
        line["ppo/policy/approxkl"] == line["ppo/policy/clipfrac"] == line["ppo/val/clipfrac"] == 0 for line in lines
    )
    assert all(x.dtype == torch.float32 for stage in ("reward", "policy") for x in weights(tmp_path / stage).values())


def ppo_gradient(lm, contexts, responses):
    model, mask = policy.Policy(lm), torch.Generator().manual_seed(0)
    with torch.no_grad():
        logprobs = policy.read_responses(lm, contexts, responses, 0.7)[0]
    rollout = policy.Rollout(contexts, responses, logprobs, logprobs, 0 * logprobs, responses >= 0)[
        torch.arange(len(contexts))[:, None]
    ]
    advantages = torch.randn(rollout.logprobs.shape, generator=mask).to(lm.device)
    stats = policy.backward_loss(model, rollout, advantages, 0 * advantages, policy.Args(), runs.connect())
    assert stats["ppo/policy/approxkl"] == 0
    return torch.cat([parameter.grad.flatten() for parameter in lm.parameters()])


@pytest.mark.slow
def test_gpt2_s_gradient_in_bf16_is_within_two_percent(gpt2_tokenizer, request):
    lm = policy.load_model(AutoModelForCausalLM, "openai-community/gpt2", runs.connect())
    _, contexts, _ = policy.QueryStream(
        data.load_texts("demo/prompts.txt", gpt2_tokenizer, 8), policy.Task(), lm.device
    ).next_batch(4)
    with torch.no_grad():
        responses = policy.sample_responses(lm, contexts, policy.gumbel_noise(lm, 4, 24, "test"), 0.7)[0]
    exact = ppo_gradient(lm, contexts, responses)
    request.getfixturevalue("bf16")
    lm = policy.load_model(AutoModelForCausalLM, "openai-community/gpt2", runs.connect())
    error = (ppo_gradient(lm, contexts, responses) - exact).double().norm() / exact.double().norm()
    print(f"error of the gradient: {error:.2%}")
    assert 0 < error < 0.02


def test_bf16_holds_logits_that_are_far_from_zero(toy, bf16):
    lm = policy.load_model(AutoModelForCausalLM, str(toy.model), runs.connect())
    hidden = torch.rand(50, 16, generator=torch.Generator().manual_seed(0)).to(lm.device)
    lm.lm_head.weight.data -= 12  # as in GPT-2, every logit is now near -100
    layer, exact = policy.OutputLayer(lm, 0.7), (lm.lm_head(hidden) / 0.7).log_softmax(-1)
    assert layer.weight.dtype == torch.bfloat16 and len(layer.weight) % 64 == 0
    torch.testing.assert_close(policy.next_token_logprobs(lm, hidden, 0.7), exact, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "phi"])  # Phi's output layer has a bias
def test_the_lean_log_probabilities_have_autograd_s_gradient(kind, tmp_path):
    lm = policy.load_model(AutoModelForCausalLM, str(make_model(tmp_path / "base", kind)), runs.connect())
    if kind == "phi":
        torch.nn.init.normal_(lm.lm_head.bias)
    contexts, responses = torch.randint(30, (2, 5, 6), device=lm.device)
    logprobs, distributions, hidden = policy.read_responses(lm, contexts, responses, 0.7)
    lean, entropies = policy.logprobs_and_entropies(lm, hidden, responses, 0.7)
    weights = torch.randn_like(lean)
    plain, fast = (torch.autograd.grad(x, list(lm.parameters()), weights, retain_graph=True) for x in (logprobs, lean))
    torch.testing.assert_close((lean, fast), (logprobs, plain), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(entropies, -(distributions.exp() * distributions).sum(2))


class LargePasses(TorchDispatchMode):
    """Counts each time that an operation reads or writes a tensor with a number for every token of the vocabulary."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "view" not in function.__name__:
            self.count += sum(torch.is_tensor(x) and x.numel() >= 40 * 50 * 1000 for x in [*args, result])
        return result


@pytest.mark.parametrize(("precision", "passes"), [("float32", 10), ("bf16", 14)])
def test_an_epoch_passes_few_times_over_the_distributions(precision, passes, tmp_path, request):
    if precision == "bf16":
        request.getfixturevalue("bf16")
    lm = policy.load_model(AutoModelForCausalLM, str(make_model(tmp_path / "base", vocab_size=1000)), runs.connect())
    tokens, numbers = torch.ones(40, 1, 50, dtype=torch.long), torch.zeros(40, 1, 50)
    with LargePasses() as large:
        rollout = policy.Rollout(tokens[..., :2], tokens, numbers, numbers, numbers, tokens >= 0)
        policy.backward_loss(policy.Policy(lm), rollout, numbers, numbers, policy.Args(), runs.connect())
    assert 0 < large.count <= passes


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
from lm_human_preference_details import train_policy_accelerate as policy
from lm_human_preference_details.lib import runs
all_reduce, calls = torch.distributed.all_reduce, []
torch.distributed.all_reduce = lambda x, *rest, **options: calls.append(x.shape) or all_reduce(x, *rest, **options)
runs.main(policy.train, policy.preset_args)
print("exchanges of gradients:", sum(shape.numel() > 128 * 16 for shape in calls))
"""


def test_gradients_are_exchanged_once_a_step(toy, tmp_path):
    (tmp_path / "count.py").write_text(COUNT_EXCHANGES)
    output = run_python(["count.py", *toy.flags("policy", tmp_path, ppo__micro_batch_size=2)], processes=2)
    assert "gradients: 6\n" in output  # 3 updates of 2 epochs


def test_tf32_is_off_unless_asked_for(toy, tmp_path):
    for flag in (True, ...):
        toy.train("policy", tmp_path / str(flag), tf32=flag)
        assert torch.backends.cuda.matmul.allow_tf32 == (flag is True)


@pytest.mark.slow
def test_compiling_changes_only_rounding(toy, tmp_path):
    for compile in (True, False):
        toy.train("both", tmp_path / str(compile), compile=compile)
    for stage in ("reward", "policy"):
        assert_same_stage(tmp_path / "True" / stage, tmp_path / "False" / stage)
