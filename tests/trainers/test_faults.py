"""Faults that users of other RLHF code have met. Those of label files are in test_labels.py."""

import math
import random

import pytest
import torch
from processes import finish, start
from replay import watch
from safetensors.torch import load_file, save_file
from toys import (
    EOS,
    LETTERS,
    PACKAGE,
    assert_same_stage,
    curves,
    make_labels,
    make_model,
    policy,
    random_text,
    read_jsonl,
    snapshot,
    weights,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from lm_human_preference_details.lib import data, models, runs
from lm_human_preference_details.lib.checks import UserError


def scorer_of(model_dir, toy):
    return policy.Scorer(str(model_dir), models.load_tokenizer(str(toy.model)), None, runs.connect())


def score(scorer, queries, responses):
    device = scorer.model.device
    return scorer(policy.pad_left(queries, device), policy.pad_left([r[::-1] for r in responses], device).flip(1))


def uneven_queries(folder):
    rng = random.Random(0)
    return write_jsonl(folder / "uneven.jsonl", [{"text": random_text(rng, n, n)} for n in (1, 64) * 8])


def test_the_base_model_s_generation_settings_are_ignored(toy, tmp_path):
    base = make_model(tmp_path / "base")
    GenerationConfig(do_sample=True, top_k=5, min_length=50, eos_token_id=EOS).save_pretrained(base)
    toy.train("policy", tmp_path / "odd", base_model=base)
    toy.train("policy", tmp_path / "plain")
    assert_same_stage(tmp_path / "odd/policy", tmp_path / "plain/policy", exact=True)
    assert abs(curves(tmp_path / "odd/policy")[0]["objective/kl"]) < 1e-5


@pytest.mark.parametrize("temperature", [0.3, 0.7, 1.0])
def test_the_first_ratio_is_one(temperature, toy, tmp_path, monkeypatch):
    log_ratios = watch(monkeypatch, policy, "ppo_loss", lambda args, _: (args[0] - args[2].logprobs).abs().max())
    base = make_model(tmp_path / "base", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    task = {"task__query_dataset": uneven_queries(tmp_path), "task__query_length": 64, "task__temperature": temperature}
    toy.train("policy", tmp_path, base_model=base, **task)
    assert log_ratios[0] < 1e-4 < log_ratios[1]


def test_nothing_moves_at_learning_rate_zero(toy, tmp_path):
    toy.train(
        "policy",
        tmp_path,
        ppo__lr=0,
        ppo__micro_batch_size=2,
        task__query_dataset=uneven_queries(tmp_path),
        task__query_length=64,
    )
    lines = curves(tmp_path / "policy")
    assert len(lines) == 3 and all(abs(x["objective/kl"]) < 1e-5 and x["ppo/policy/approxkl"] < 1e-10 for x in lines)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_checkpoint_trains_in_float32(dtype, toy, tmp_path):
    toy.train("both", tmp_path, base_model=make_model(tmp_path / "base", dtype=dtype))
    for stage in ("reward", "policy"):
        assert all(x.dtype == torch.float32 and x.isfinite().all() for x in weights(tmp_path / stage).values())


@pytest.mark.parametrize(
    ("query", "response"), [([1, EOS, 2], [3, 4]), ([1, 2], [EOS, 4]), ([1, 2], [3, EOS]), ([EOS], [0])]
)
@torch.no_grad()
def test_end_of_text_is_never_padding(query, response, toy):
    scorer, lm = (
        scorer_of(toy.reward_model, toy),
        policy.load_model(AutoModelForCausalLM, str(toy.model), runs.connect()),
    )
    tokens = torch.tensor([query + response], device=lm.device)
    plain = (
        scorer.model.score(scorer.model.base_model(tokens).last_hidden_state[0, -1]) + scorer.model.config.score_offset
    )
    torch.testing.assert_close(score(scorer, [query], [response]), plain)
    logprobs, _, _ = policy.read_responses(lm, tokens[:, : len(query)], tokens[:, len(query) :], 1.0)
    torch.testing.assert_close(logprobs[0, -1], lm(tokens).logits[0, -2].log_softmax(0)[response[-1]])


def test_a_score_does_not_depend_on_its_neighbours(toy):
    scorer = scorer_of(toy.reward_model, toy)
    beside = score(scorer, [[1, 2], [5] * 8], [[3], [6] * 8])
    torch.testing.assert_close(beside[:1], score(scorer, [[1, 2]], [[3]]))


def test_one_by_eight_equals_four_by_two(toy, tmp_path):
    for size in (8, 2):
        sizes = {"ppo__batch_size": 8, "ppo__num_shards": 1, "ppo__total_episodes": 24, "ppo__micro_batch_size": size}
        toy.train("policy", tmp_path / str(size), **sizes)
    assert_same_stage(tmp_path / "8/policy", tmp_path / "2/policy")


def test_awkward_sizes_on_two_processes(toy, tmp_path):
    """33 labels leave one held out, so one process has none to test. No response can end, so all get the penalty."""
    changes = {
        "reward__label_dataset": write_jsonl(tmp_path / "labels.jsonl", make_labels(33)),
        "task__query_dataset": write_jsonl(tmp_path / "five.jsonl", [{"prompt": text} for text in "abcde"]),
        "task__truncate_after": 7,
        "policy__ppo__total_episodes": 3,
        "policy__ppo__batch_size": 8,
        "policy__ppo__num_shards": 2,
        "policy__ppo__whiten_rewards": False,
        "policy__save_rollouts": True,
    }
    codes, outputs = finish(start(toy.command("both", tmp_path, **changes), processes=2))
    assert codes == [0, 0], outputs
    assert len(curves(tmp_path / "reward")) == 4 and "test/loss" in curves(tmp_path / "reward")[-1]
    scores = [episode["score"] for episode in read_jsonl(tmp_path / "policy/rollouts.jsonl")]
    assert len(scores) == 8 and [-1] * 4 in (scores[0::2], scores[1::2])
    trained, base = weights(tmp_path / "policy"), load_file(toy.model / "model.safetensors")
    assert all(x.isfinite().all() for x in trained.values()) and any(not torch.equal(trained[n], base[n]) for n in base)


SABOTAGE = """
import itertools, os, sys
from lm_human_preference_details import train_policy_accelerate as policy
from lm_human_preference_details.lib import runs
name, calls, loss, linear = sys.argv.pop(1), itertools.count(), policy.ppo_loss, policy.linear
def spoil(x, after):
    return x * float("nan") if os.environ["RANK"] == "1" and next(calls) >= after else x
if name == "gradient":
    policy.ppo_loss = lambda logprobs, *rest: loss(spoil(logprobs, 2), *rest)
else:
    policy.linear = lambda layer, x: spoil(linear(layer, x), 1) if layer.out_features == 1 else linear(layer, x)
runs.main(policy.train, policy.preset_args)
"""


@pytest.mark.parametrize("what", ["gradient", "score"])
def test_a_nan_on_one_process_stops_all(what, toy, tmp_path):
    (tmp_path / "sabotage.py").write_text(SABOTAGE)
    codes, outputs = finish(start(["sabotage.py", what, *toy.flags("policy", tmp_path, save_interval=1)], processes=2))
    assert codes == [1, 1] and all(f"{what} is NaN" in output and "Traceback" not in output for output in outputs)
    assert len(curves(tmp_path / "policy")) == 1 and not (tmp_path / "policy/model").exists()
    toy.train("policy", tmp_path)  # the checkpoint is good
    toy.train("policy", tmp_path / "unbroken")
    assert_same_stage(tmp_path / "policy", tmp_path / "unbroken/policy")


def test_a_reward_model_that_diverges_is_not_saved(toy, tmp_path):
    with pytest.raises(UserError, match="NaN or infinite"):
        toy.train("reward", tmp_path, lr=1e30)
    assert not (tmp_path / "reward/model").exists()


def test_normalising_on_equal_rewards_is_refused(toy, tmp_path):
    one_query = write_jsonl(tmp_path / "one.jsonl", [{"text": "a"}])
    with pytest.raises(UserError, match="same reward"):
        toy.train("reward", tmp_path, task__query_dataset=one_query, task__temperature=1e-4)


@torch.no_grad()
def test_the_base_model_scores_zero_plus_minus_one_after_hard_training(toy, tmp_path):
    with torch.enable_grad():
        model_dir = toy.train("reward", tmp_path, lr=0.05, normalize_samples=2048, rollout_batch_size=512)
    lm, tokenizer = (
        policy.load_model(AutoModelForCausalLM, str(toy.model), runs.connect()),
        models.load_tokenizer(str(toy.model)),
    )
    queries, contexts, _ = policy.QueryStream(
        data.load_texts(str(toy.queries), tokenizer, 8), policy.Task(query_length=8), lm.device
    ).next_batch(2000)
    responses, _, _ = policy.sample_responses(lm, contexts, policy.gumbel_noise(lm, 2000, 8, "fresh"), 0.7)
    std, mean = torch.std_mean(scorer_of(model_dir, toy)(queries, responses))
    assert abs(mean) < 0.1 and abs(std - 1) < 0.1


@pytest.mark.parametrize(
    ("script", "changes", "message"),
    [
        ("policy", {"task__truncate_after": 8}, "every score would be the penalty. Use 0 to 7"),
        ("both", {"task__truncate_after": 9}, "every score would be the penalty"),
        ("both", {"policy__ppo__batch_size": 33}, "--policy.ppo.batch-size 33 does not split .* 32 or 36 would"),
        ("both", {"reward__lr": -1}, "--reward.lr is -1.0; it must be 0 or more"),
        ("both", {"task__query_length": 125}, "must add up to 128 or less"),
        ("both", {"policy__preview_dataset": "nowhere.txt"}, "no such file"),
        ("both", {"policy__rewards__trained_model": "x"}, "trains its own reward model"),
        ("policy", {"task__query_suffix": "a" * 113}, "must add up to 15 or less"),
        ("policy", {"ppo__batch_size": 16}, "needs 8 episodes .* batch of 32 or more"),
        ("policy", {"ppo__total_episodes": 0}, "--ppo.total-episodes is 0; it must be 1 or more"),
        ("policy", {"ppo__lr": math.nan}, "finite"),
        ("policy", {"ppo__gamma": 2}, "from 0 to 1"),
        ("policy", {"rewards__kl_horizon": 3}, "Use 7 or more"),
        ("policy", {"rewards__trained_model": "/no/such/folder"}, "no such folder"),
        ("policy", {"task__temperature": 0}, "above 0"),
        ("policy", {"task__truncate_token": 30}, "ids run from 0 to 29"),
        ("policy", {"task__start_text": "two"}, "--task.start-text: 'two' is not exactly one token"),
        ("policy", {"task__end_text": "\n"}, "none of 50 texts tried gives a query.*--task.end-text"),
        ("reward", {"normalize_samples": 1, "rollout_batch_size": 1}, "one sample has no deviation"),
        ("reward", {"labels__num_train": 33}, "multiple of --batch-size .* 32 would work"),
        ("reward", {"labels__num_train": 48}, "has 44 labels. 40 would work"),
        ("reward", {"batch_size": 64}, "--batch-size to 44 or less"),
        ("reward", {"preset": "custom", "label_dataset": ...}, "--label-dataset is needed"),
        ("reward", {"base_model": "./nowhere"}, "could not load the model './nowhere'"),
    ],
)
def test_impossible_settings_are_refused_before_anything_is_written(script, changes, message, toy, tmp_path):
    with pytest.raises(UserError, match=message):
        toy.train(script, tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_models_that_cannot_serve(toy, tmp_path):
    with pytest.raises(UserError, match="is no reward model"):
        toy.train("policy", tmp_path / "run", rewards__trained_model=toy.model)
    base = make_model(tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if "ln_f" not in name}, base / "model.safetensors")
    with pytest.raises(UserError, match=r"no weights for transformer\.ln_f"):
        toy.train("reward", tmp_path / "run", base_model=base)
    torch.save(
        {name: x.clone() for name, x in load_file(toy.model / "model.safetensors").items()}, base / "pytorch_model.bin"
    )
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        toy.train("reward", tmp_path / "run", base_model=base)
    assert not snapshot(tmp_path / "run")


def test_running_out_of_memory_names_the_flag(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "ppo_loss", lambda *_: torch.empty(1 << 55))
    with pytest.raises(UserError, match=r"out of memory .* --ppo.micro-batch-size \(now 4\)"):
        toy.train("policy", tmp_path, ppo__micro_batch_size=4)


def test_one_episode_a_shard_is_refused_with_the_cure(toy):
    with pytest.raises(UserError, match=r"erases its score.*--policy.ppo.num-shards 1"):
        toy.train("both", "run", preset="custom", policy__ppo__batch_size=8, policy__ppo__num_shards=8)


@pytest.mark.parametrize(("batch_size", "shards"), [(512, 8), (32, 4), (24, 3), (8, 1)])
def test_the_default_shards_fit_the_batch(batch_size, shards, toy):
    assert toy.args("policy", "run", ppo__batch_size=batch_size, ppo__num_shards=...).ppo.num_shards == shards


def test_a_run_says_how_many_shards_it_has(toy, capsys):
    toy.train("both", "run", policy__ppo__num_shards=...)
    assert "global batch 32; shards 4" in capsys.readouterr().out


@pytest.mark.parametrize("setting", [{"pad_token_id": -1}, {"length_penalty": 2.0}])
def test_generation_settings_that_the_library_will_not_save_lose_no_run(setting, toy, tmp_path):
    base = make_model(tmp_path / "base")
    write_jsonl(base / "generation_config.json", [setting])
    assert GenerationConfig.from_pretrained(toy.train("policy", "run", base_model=base)).do_sample


def scores_by_ending(toy, reward, **changes):
    """Of each update, the scores of the responses that end on an e, and those of the others."""
    args = toy.args("policy", "run", task__truncate_token="e", task__truncate_after=0, save_rollouts=True, **changes)
    args.rewards.trained_model, args.rewards.function = (None, reward) if callable(reward) else (str(reward), None)
    policy.train(args)
    updates = [[x for x in read_jsonl("run/policy/rollouts.jsonl") if x["step"] == step] for step in range(3)]
    e = LETTERS.index("e")
    return [[[x["score"] for x in xs if (e in x["response_ids"]) == ends] for ends in (True, False)] for xs in updates]


def from_minus_ten_to_zero(queries, responses):
    return [-(sum(response.encode()) % 11) for response in responses]


@pytest.mark.parametrize("kind", ["function", "classifier"])
def test_by_default_an_outside_reward_never_pays_for_not_ending(kind, toy, tmp_path):
    reward = from_minus_ten_to_zero
    if kind == "classifier":
        classifier = AutoModelForSequenceClassification.from_pretrained(
            reward := make_model(tmp_path / "wide"), num_labels=1
        )
        classifier.score.weight.data *= 30
        classifier.save_pretrained(reward)
    updates = scores_by_ending(toy, reward)
    assert all(max(unended) < min(ended) for ended, unended in updates)
    assert min(min(ended) for ended, _ in updates) < -1


@pytest.mark.parametrize("kind", ["given", "own model", "high scores"])
def test_a_penalty_stays_where_it_was_given_or_suits_the_scale(kind, toy):
    reward = {"given": from_minus_ten_to_zero, "own model": toy.reward_model}.get(kind, lambda _, ys: [3] * len(ys))
    updates = scores_by_ending(toy, reward, task__penalty_reward_value=-1 if kind == "given" else ...)
    assert {score for _, unended in updates for score in unended} == {-1}


def test_after_a_bf16_trainer_in_the_same_process_neither_tier_takes_bf16_unasked(toy, tmp_path):
    (tmp_path / "cells.py").write_text(
        "import runpy, sys, accelerate\n"
        "accelerate.Accelerator(mixed_precision='bf16', cpu=True)\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')\n"
    )
    for name in ("train_reward.py", "train_reward_accelerate.py"):
        (code,), (output,) = finish(start(["cells.py", PACKAGE / name, *toy.small_flags("reward", "run")]))
        assert code == 1 and "restart" in output.lower() and "Traceback" not in output
