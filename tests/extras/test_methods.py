"""The methods that came after PPO: RLOO, GRPO and DPO."""

import types

import pytest
import torch
from lib.ablation.arms import choose_arms
from lib.launching.snapshots import snapshot_package
from processes import run_python
from toys import PACKAGE, assert_same_stage, curves, make_labels, make_model, policy, vowels, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_human_preference_details.extras import train_dpo_accelerate as dpo
from lm_human_preference_details.lib import data, runs


def variant(name, folder):
    """The policy trainer with a shipped diff applied, as a module."""
    (arm,) = choose_arms([], [name], [], [])
    snapshot_package(code := folder / name)
    arm.edit(code)
    module = types.ModuleType(policy.__name__)
    module.__file__ = str(path := code / PACKAGE.name / "train_policy_accelerate.py")
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def vowels_in_samples(folder):
    """In a response of 8 letters."""
    lm = policy.load_model(AutoModelForCausalLM, str(folder), runs.connect())
    contexts = torch.arange(256, device=lm.device)[:, None] % 26
    with torch.no_grad():
        responses = policy.sample_responses(lm, contexts, policy.gumbel_noise(lm, 256, 8), 0.7)[0]
    return (
        sum(map(vowels, AutoTokenizer.from_pretrained(folder).batch_decode(responses, skip_special_tokens=True))) / 256
    )


@pytest.mark.parametrize("name", ["rloo", "grpo"])
def test_a_variant_learns_a_planted_rule_and_not_from_the_query_alone(name, toy, tmp_path):
    trainer, base = variant(name, tmp_path), make_model(tmp_path / "model", initializer_range=0.02, hidden_size=32)
    changes = {"base_model": base, "rewards__trained_model": ..., "task__truncate_token": None, "ppo__lr": 5e-3}
    changes |= {"ppo__total_episodes": 1280, "rewards__kl_coef": 0.02}
    rules = {
        "rule": lambda _, responses: [vowels(y.replace("<|endoftext|>", "")) for y in responses],
        "control": lambda queries, _: list(map(vowels, queries)),
    }
    counts = {}
    for run, rule in rules.items():
        args = runs.parse_args(trainer.preset_args, toy.flags("policy", tmp_path / run, **changes))
        args.rewards.function = rule
        counts[run] = vowels_in_samples(trainer.train(args))
    assert counts["rule"] > 5 and counts["control"] < 2


def test_the_variants_advantages_worked_by_hand(tmp_path):
    mask, totals = torch.tensor([[1, 0]] * 4), torch.tensor([0.0, 0, 3, 9])
    rloo = variant("rloo", tmp_path).leave_one_out(totals[:, None] * mask, mask)
    assert rloo.tolist() == [[-4, 0], [-4, 0], [0, 0], [8, 0]]
    grpo = variant("grpo", tmp_path).group_advantages(totals, mask)
    torch.testing.assert_close(grpo, (totals[:, None] - 3) * mask / 18**0.5, rtol=1e-4, atol=0)


def dpo_flags(toy, folder, **changes):
    return toy.flags("reward", folder, normalize_samples=..., rollout_batch_size=..., **changes)


def test_dpo_learns_a_planted_rule_and_not_from_labels_without_one(toy, tmp_path):
    base, results = make_model(tmp_path / "model", initializer_range=0.02, hidden_size=32), {}
    for run, rule in {"rule": vowels, "control": lambda text: 0}.items():  # the control's first sample always wins
        labels = write_jsonl(tmp_path / f"{run}.jsonl", make_labels(2000, prefer=rule))
        flags = dpo_flags(
            toy, run, base_model=base, label_dataset=labels, labels__num_train=1600, batch_size=32, lr=5e-3
        )
        model = dpo.train(runs.parse_args(dpo.preset_args, flags))
        results[run] = curves(model.parent)[-1]["test/accuracy"], vowels_in_samples(model)
    assert results["rule"][0] > 0.6 and results["rule"][1] > 5
    assert results["control"][0] < 0.33 and results["control"][1] < 3


def test_dpo_is_the_same_on_two_processes(toy, tmp_path):
    dpo.train(runs.parse_args(dpo.preset_args, dpo_flags(toy, "one", epochs=2)))
    run_python([dpo.__file__, *dpo_flags(toy, "two", epochs=2, micro_batch_size=3)], processes=2)
    assert_same_stage(tmp_path / "one/dpo", tmp_path / "two/dpo")
    assert len(curves(tmp_path / "one/dpo")) == 10


PAIRS = [([1, 2, 3], [4, 5], [6, 7, 8, 9]), ([10], [11, 12, 13], [14])]


@pytest.fixture
def our_loss(toy, tmp_path):
    """Of PAIRS, with the two models' folders."""
    folders = make_model(tmp_path / "tuned", initializer_range=0.1), toy.model
    lms = [policy.load_model(AutoModelForCausalLM, str(folder), runs.connect()) for folder in folders]
    labels = [data.Label("best_of_n", prompt, [chosen, rejected], 0) for prompt, chosen, rejected in PAIRS]
    return dpo.dpo_loss(*lms, labels, dpo.Args(beta=0.3), runs.connect())[0].item(), *folders


def test_dpo_s_loss_is_its_paper_s_equation_7(our_loss):
    def logprob(lm, x, y):
        return -lm(torch.tensor([x + y]), labels=torch.tensor([[-100] * len(x) + y])).loss * len(y)

    pi, rho = map(AutoModelForCausalLM.from_pretrained, our_loss[1:])
    ratios = torch.tensor([[(logprob(pi, x, y) - logprob(rho, x, y)).item() for y in ys] for x, *ys in PAIRS])
    assert our_loss[0] == pytest.approx(-(0.3 * (ratios[:, 0] - ratios[:, 1])).sigmoid().log().mean().item(), rel=1e-4)


@pytest.mark.slow
def test_dpo_s_loss_is_trl_s(our_loss, tmp_path):
    trl, datasets = pytest.importorskip("trl", reason="pip install trl==1.12.0"), pytest.importorskip("datasets")
    pi, rho = map(AutoModelForCausalLM.from_pretrained, our_loss[1:])
    config = trl.DPOConfig(str(tmp_path), beta=0.3, bf16=False, use_cpu=True, gradient_checkpointing=False)
    texts = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    tokenizer = AutoTokenizer.from_pretrained(our_loss[1], pad_token="<|endoftext|>")
    trainer = trl.DPOTrainer(pi, rho, config, train_dataset=texts, processing_class=tokenizer)
    batch = trainer.data_collator([{"prompt_ids": x, "chosen_ids": a, "rejected_ids": b} for x, a, b in PAIRS])
    assert our_loss[0] == pytest.approx(trainer.compute_loss(pi.eval(), batch).item(), rel=1e-5)
