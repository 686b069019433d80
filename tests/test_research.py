"""Around a run: snapshots, held-out queries, training on, judging a reward model, and model cards."""

import json
import random

import pytest
import reward_bits
import torch
from huggingface_hub import ModelCard
from processes import run_python
from safetensors.torch import load_file
from test_resume import interrupt
from toys import (
    assert_drawn,
    assert_same_stage,
    char_tokenizer,
    curves,
    make_labels,
    make_model,
    random_text,
    read_jsonl,
    snapshot,
    weights,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lm_human_preference_details import data, runs
from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.checks import UserError
from lm_human_preference_details.extras import judge
from lm_human_preference_details.runs.agreement import wilson_interval


@pytest.fixture
def watched(tmp_path):
    rng = random.Random(9)
    held_out = write_jsonl(tmp_path / "held_out.jsonl", [{"text": random_text(rng, 1, 8)} for _ in range(40)])
    return {"eval_dataset": held_out, "snapshot_interval": 2, "ppo__total_episodes": 32 * 5}


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_snapshots_and_evaluation_leave_the_training_as_it_is(lora_rank, toy, tmp_path, watched):
    toy.train("policy", tmp_path / "plain", ppo__total_episodes=32 * 5, lora_rank=lora_rank)
    toy.train("policy", tmp_path / "watched", **watched, lora_rank=lora_rank)
    stage = tmp_path / "watched/policy"
    torch.testing.assert_close(weights(stage), weights(tmp_path / "plain/policy"), rtol=0, atol=0)
    assert [line["elapsed/updates"] for line in curves(stage) if {"eval/score", "eval/kl"} <= set(line)] == [2, 4, 5]
    assert sorted(path.name for path in (stage / "snapshots").iterdir()) == ["update-2", "update-4"]
    early, late = (AutoModelForCausalLM.from_pretrained(stage / f"snapshots/update-{n}").state_dict() for n in (2, 4))
    assert any(not torch.equal(early[name], late[name]) for name in early)


def test_a_snapshot_is_the_policy_that_was_evaluated(toy, tmp_path, watched):
    toy.train("policy", tmp_path / "first", **watched)
    still = {"ppo__lr": 0, "ppo__total_episodes": 32, "initial_policy": tmp_path / "first/policy/snapshots/update-4"}
    toy.train("policy", tmp_path / "second", **watched | still)
    then, now = curves(tmp_path / "first/policy")[3], curves(tmp_path / "second/policy")[0]
    assert [now["eval/score"], now["eval/kl"]] == pytest.approx([then["eval/score"], then["eval/kl"]], abs=1e-5)
    assert abs(now["objective/kl"]) > 1e-3  # from the base model, and not from where this run began


def test_they_survive_a_crash_and_a_second_process(toy, tmp_path, watched):
    toy.train("policy", tmp_path / "one", **watched)
    interrupt(toy, "policy", tmp_path / "crashed", at_step=1, **watched)
    toy.train("policy", tmp_path / "crashed", **watched)
    run_python(toy.command("policy", tmp_path / "two", **watched), processes=2)
    for name in ("crashed", "two"):
        assert_same_stage(tmp_path / "one/policy", tmp_path / name / "policy", exact=name == "crashed")
        pair = [load_file(tmp_path / run / "policy/snapshots/update-2/model.safetensors") for run in ("one", name)]
        torch.testing.assert_close(*pair, rtol=0, atol=1e-4)


def test_the_refusal_to_lengthen_a_run_names_the_way(toy, tmp_path):
    model = toy.train("policy", tmp_path)
    with pytest.raises(UserError, match=f"--initial-policy {model}"):
        toy.train("policy", tmp_path, ppo__total_episodes=128)


def test_an_initial_policy_with_other_tokens_is_refused(toy, tmp_path):
    other = make_model(tmp_path / "other", tokenizer=char_tokenizer("abc.", "<|endoftext|>"))
    with pytest.raises(UserError, match="another vocabulary"):
        toy.train("policy", tmp_path, initial_policy=other)


def test_agreement_worked_by_hand(capsys):
    labels = [data.Label("best_of_n", [], [[1], [1, 1]], best) for best in (0, 1, 1, 1)]
    figures = runs.report_agreement(labels, torch.tensor([[1.0, 0], [0, 1], [1, 0], [0, 0]]))
    assert (figures["accuracy"], figures["chance"], figures["longest_wins"], figures["count"]) == (0.625, 0.5, 0.75, 4)
    assert "not shown to be better than chance" in capsys.readouterr().out
    assert runs.report_agreement(labels[:2] * 10, torch.eye(2).repeat(10, 1))["accuracy_low"] > 0.8
    assert "Warning" not in capsys.readouterr().out
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


def test_the_judge_and_the_reward_stage_report_the_same(toy, tmp_path, capsys):
    records = make_labels(200)
    labels = write_jsonl(tmp_path / "all.jsonl", records)
    model = toy.train("reward", tmp_path, label_dataset=labels, labels__num_train=96)
    (summary,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Accuracy on 104 choices")]
    judge.main(judge.Args(str(write_jsonl(tmp_path / "test.jsonl", records[96:])), str(model), json="out/figures.json"))
    assert summary in capsys.readouterr().out
    figures = json.loads((tmp_path / "out/figures.json").read_text())
    assert set(figures) == {"accuracy", "accuracy_low", "accuracy_high", "chance", "longest_wins", "count"}
    assert figures["accuracy"] == pytest.approx(curves(tmp_path / "reward")[-1]["test/accuracy"])
    for picture in ("out/figures.png", "reward/calibration.png"):
        assert_drawn(tmp_path / picture, "C0")


def test_the_judge_reads_pairs_and_overwrites_nothing(toy, tmp_path):
    pairs = str(write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b c", "rejected": "d"}] * 3))
    judge.main(args := judge.Args(pairs, str(toy.reward_model), json="figures.json"))
    figures, before = json.loads((tmp_path / "figures.json").read_text()), snapshot(tmp_path)
    assert (figures["count"], figures["chance"], figures["longest_wins"]) == (3, 0.5, 1)
    with pytest.raises(UserError, match="exists already"):
        judge.main(args)
    assert snapshot(tmp_path) == before


def test_each_model_has_a_card(toy, tmp_path):
    toy.train("both", tmp_path)
    for stage, figure in (("reward", "test/accuracy"), ("policy", "objective/score")):
        card = ModelCard.load(tmp_path / stage / "model/README.md")
        assert f'"{figure}": {curves(tmp_path / stage)[-1][figure]}' in card.text and card.data.tags == ["rlhf"]
        assert all(str(part) in card.text for part in (toy.model, toy.labels, '"task.response_length": 8'))


@pytest.mark.parametrize("bits", [8, 4])
def test_reward_bits_change_the_scores_a_little_and_the_reference_not_at_all(bits, toy, tmp_path):
    base = make_model(tmp_path / "base", hidden_size=64, initializer_range=0.05)
    options = {"base_model": base, "task__penalty_reward_value": "None"}
    reward_model = toy.train("reward", "run", **options)
    options |= {"rewards__trained_model": reward_model, "save_rollouts": True, "ppo__total_episodes": 32}
    toy.train("policy", "exact", **options)
    toy.train("policy", "small", **options, reward_bits=bits)
    exact, small = (read_jsonl(f"{name}/policy/rollouts.jsonl") for name in ("exact", "small"))
    assert [x["ref_logprobs"] for x in exact] == [x["ref_logprobs"] for x in small]
    scores = torch.tensor([[x["score"] for x in episodes] for episodes in (exact, small)])
    assert scores.corrcoef()[0, 1] > 0.9 and not torch.equal(*scores)
    model = ppo.load_model(AutoModelForSequenceClassification, str(reward_model), runs.connect(), f"int{bits}")
    assert model.score.weight.dtype == torch.float32 != model.transformer.h[0].mlp.c_fc.weight.dtype


def test_a_reward_function_cannot_be_quantised(toy):
    with pytest.raises(UserError, match="there is none"):
        toy.train("policy", "run", rewards__trained_model=..., rewards__function="builtins:max", reward_bits=8)


@pytest.mark.slow
def test_a_real_classifier_in_8_bits_is_smaller_and_scores_alike():
    """The control is 4 bits, whose noise the same measure must see."""
    exact, eight, four = reward_bits.measure(judge.SENTIMENT).values()
    assert eight["correlation"] >= 0.99 and four["correlation"] < eight["correlation"]
    assert four["megabytes"] < eight["megabytes"] < 0.7 * exact["megabytes"]
