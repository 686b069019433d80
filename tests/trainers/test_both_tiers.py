"""Inputs and surroundings that the two tiers must treat alike."""

import json
import shutil
from pathlib import Path

import pytest
import wandb
from replay import watch
from toys import curves, small_reward, write_jsonl

from lm_human_preference_details.lib.messages import UserError

TIERS = ("small", "full")
REFUSAL = (SystemExit, UserError)


def train(toy, tier, script, run_dir="run", **changes):
    return (toy.train_small if tier == "small" else toy.train)(script, run_dir, **changes)


@pytest.fixture
def fresh_wandb():
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("policy__ppo__lr", -1e-5),
        ("policy__ppo__lr", "nan"),
        ("policy__ppo__vf_coef", -1),
        ("policy__ppo__cliprange", -0.2),
        ("policy__ppo__lam", 95),
        ("policy__rewards__kl_coef", -0.1),
        ("policy__rewards__kl_target", 0),
        ("policy__snapshot_interval", -1),
        ("reward__lr", -1e-5),
        ("task__truncate_after", -1),
    ],
)
def test_a_number_out_of_its_range_is_refused_before_any_step(tier, option, value, toy):
    with pytest.raises(REFUSAL, match=option.rpartition("__")[2].replace("_", "[-_]")):
        train(toy, tier, "both", **{option: value})
    assert not list(Path().rglob("metrics.jsonl"))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("script", ["both", "policy"])
def test_a_quantised_base_model_is_refused_before_any_step(tier, script, toy):
    config = shutil.copytree(toy.model, Path("packed")) / "config.json"
    packing = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    config.write_text(json.dumps(json.loads(config.read_text()) | packing))
    with pytest.raises(REFUSAL, match="quantised"):
        train(toy, tier, script, base_model="packed")
    assert not Path("run").exists()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("track", [False, True])
def test_a_caller_s_open_wandb_run_stays_the_caller_s(tier, track, toy, monkeypatch, fresh_wandb):
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    mine = wandb.init(project="my-study")
    logs = watch(monkeypatch, wandb.Run, "log", lambda args, _: (args[0].id, args[0].project, args[1]))
    mine.log({"note": 0})
    train(toy, tier, "reward", track=track)
    wandb.log({"note": 1})
    assert wandb.run is mine
    ours = [(project, line["global_step"]) for run, project, line in logs if run != mine.id]
    assert ours == [("mine", step) for step in range(5 * track)]
    assert all("note" in line for run, _, line in logs if run == mine.id)


@pytest.mark.parametrize("tier", TIERS)
def test_a_sweep_s_one_run_is_not_given_the_steps_of_two_stages(tier, toy, monkeypatch, fresh_wandb):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "trial1")
    with pytest.raises(REFUSAL, match="sweep"):
        train(toy, tier, "both", track=True)
    assert not Path("run").exists()
    logs = watch(monkeypatch, wandb.Run, "log", lambda args, _: (args[0].id, args[1].get("global_step")))
    train(toy, tier, "policy", track=True)
    assert [log for log in logs if log[1] is not None] == [("trial1", step) for step in range(3)]


def label(query, *samples, **more):
    return {"query": query, **{f"sample{n}": sample for n, sample in enumerate(samples)}, "best": 0, **more}


TYPED = label("The film was", "a delight.", "too long.")


def first_row(records, tokenizer):
    args = small_reward.Args(label_dataset=str(write_jsonl(Path("labels.jsonl"), records)))
    args.labels.num_train = 1
    row = small_reward.load_labels(args, tokenizer)[0][0, 0]
    return tokenizer.decode(row[row >= 0])


@pytest.mark.parametrize(
    "records",
    [
        [TYPED],
        [label("The film was ", "a delight.", "too long.")],
        [label("Фильм был", "хорош.", "скучен.")],
        [label("It ended.", '"Good," he said.', "Then he left.")],
        [label("The film", ", alas.", "was long."), TYPED],
    ],
)
def test_the_small_scripts_refuse_labels_that_lack_their_spaces(records, gpt2_tokenizer):
    with pytest.raises(SystemExit, match="space"):
        first_row(records, gpt2_tokenizer)


@pytest.mark.parametrize(
    "records",
    [
        [label("She was walk", "ing.", "ed.", exact_spaces=True)],
        [label("She was walk", "ing.", "ed.")] * 2100 + [label("The film was", " a delight.", " too long.")],
        [label("这部电影", "很好。", "太长了。")],
        [label("Question:\n", "Yes.", "No.")],
    ],
)
def test_they_read_a_file_whose_spaces_are_exact_as_it_is(records, gpt2_tokenizer):
    assert first_row(records, gpt2_tokenizer) == records[0]["query"] + records[0]["sample0"]


def test_a_typed_penalty_trains_as_the_same_default_does(toy):
    for name, penalty in {"default": ..., "auto": "auto", "typed": -1, "lowest": "lowest"}.items():
        toy.train("policy", name, task__penalty_reward_value=penalty)
    assert curves("default/policy") == curves("auto/policy") == curves("typed/policy") != curves("lowest/policy")
