"""Runs and models that earlier releases wrote, in tests/format_v1*. Never regenerate those folders."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import tyro
from safetensors.torch import load_file
from toys import (
    CPU,
    ROOT,
    SCRIPTS,
    assert_same_stage,
    both,
    curves,
    policy,
    read_jsonl,
    small_both,
    write_jsonl,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.extras import judge, sample
from lm_human_preference_details.extras import train_dpo_accelerate as dpo
from lm_human_preference_details.extras.lib.candidates import Candidates
from lm_human_preference_details.lib import data, models, runs
from lm_human_preference_details.lib.messages import UserError


def test_a_folder_of_format_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_v1", tmp_path / "v1"))
    both = SCRIPTS["both"]
    flags = (ROOT / "tests/format_v1/flags.txt").read_text().split()
    as_then = "--task.no-stop-at-eos --task.no-special-tokens --task.query-keep=start --policy.ppo.whiten-rewards"
    as_then += " --reward.labels.hold-out=last"
    with monkeypatch.context() as patch:  # and its queries kept the spaces at their ends
        patch.setattr(data.spacing, "without_end_spaces", lambda prompt: prompt)
        both.train(runs.parse_args(both.preset_args, [*flags, *as_then.split(), "--run-dir=unbroken"]))
    for name, stage, kept in (("in_reward", "reward", 2), ("in_policy", "policy", 1)):
        logged = read_jsonl(f"{name}/{stage}/metrics.jsonl")
        both.train(runs.parse_args(both.preset_args, [*flags, f"--run-dir={name}"]))
        assert read_jsonl(f"{name}/{stage}/metrics.jsonl")[:kept] == logged[:kept]  # their times too: not run again
        for compared in ("reward", "policy"):
            assert_same_stage(f"{name}/{compared}", f"unbroken/{compared}")


def test_a_stored_run_whose_data_was_misread_is_refused_with_that_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_v1", tmp_path / "v1"))
    write_jsonl(tmp_path / "v1/labels.jsonl", read_jsonl("labels.jsonl")[::-1])
    flags = [*(ROOT / "tests/format_v1/flags.txt").read_text().split(), "--run-dir=in_reward"]
    with pytest.raises(UserError, match="if the data has not, the earlier release misread it"):
        SCRIPTS["both"].train(runs.parse_args(SCRIPTS["both"].preset_args, flags))


def test_only_args_counts_for_a_run_of_the_first_release(monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_v1", "v1"))
    monkeypatch.setattr(sys, "argv", ["other", "--no-whiten-rewards"])
    flags = [*Path("flags.txt").read_text().split(), "--run-dir=in_reward"]
    with pytest.raises(UserError, match="chat-template was 'off' and is now 'on'|has none"):  # noqa: RUF043
        both.train(runs.parse_args(both.preset_args, [*flags, "--task.chat-template=on"]))
    both.train(runs.parse_args(both.preset_args, flags))
    assert json.loads(Path("in_reward/policy/config.json").read_text())["ppo"]["whiten_rewards"]


@pytest.mark.parametrize("name", ["in_reward", "in_policy"])
def test_a_run_of_release_1_1_with_adapters_continues(name, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_v1_1", "stored"))
    both.train(runs.parse_args(both.preset_args, [*Path("flags.txt").read_text().split(), f"--run-dir={name}"]))
    for stage in ("reward", "policy"):
        assert_same_curves(f"{name}/{stage}", f"unbroken/{stage}")
        pair = (load_file(f"{run}/{stage}/model/model.safetensors") for run in (name, "unbroken"))
        torch.testing.assert_close(*pair, rtol=0, atol=1e-4)
    assert sample.Args(base_model="unbroken/policy/model").further_defaults().task.chat_template == "auto"


def test_a_model_of_the_first_release_is_sampled_without_a_template():
    stage = shutil.copytree(ROOT / "tests/format_v1/in_policy/policy", Path("run/policy"))
    model = shutil.copytree(ROOT / "tests/format_v1/base", stage / "model")
    task = runs.parse_args(sample.preset_args, ["--preset=custom", f"--base-model={model}"]).task
    assert (task.chat_template, task.special_tokens, task.stop_at_eos) == ("off", False, False)


def assert_continues(script, flags, name, unbroken):
    script.train(runs.parse_args(script.preset_args, [*Path(flags).read_text().split(), f"--run-dir={name}"]))
    for stage in Path(unbroken).iterdir():
        assert_same_stage(f"{name}/{stage.name}", stage)


def work_in_a_copy_of(folder, monkeypatch):
    """Its reward functions can be imported from there."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / folder, "stored"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def release_1_2(monkeypatch):
    """Its base model has a Llama tokenizer, which it read without the opening token."""
    work_in_a_copy_of("format_v1_2", monkeypatch)
    monkeypatch.delitem(sys.modules, "length", raising=False)


def train(script, *flags):
    stored = Path("flags.txt" if script is both else "policy_flags.txt").read_text().split()
    return script.train(runs.parse_args(script.preset_args, [*stored, *flags]))


def assert_same_curves(stage, unbroken):
    theirs = curves(unbroken)
    ours = [{key: line[key] for key in old} for line, old in zip(curves(stage), theirs, strict=True)]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["in_reward", "in_policy"])
def test_a_run_of_release_1_2_continues(name, release_1_2):
    train(both, f"--run-dir={name}")
    for stage in ("reward", "policy"):
        assert_same_stage(f"{name}/{stage}", f"unbroken/{stage}")


def test_a_run_of_release_1_2_keeps_its_class(release_1_2):
    flags = ["--rewards.trained-model=classifier", "--run-dir=classifier_in_policy"]
    with pytest.raises(UserError, match=r"holds another run: --rewards.good-class"):
        train(policy, *flags, "--rewards.good-class=POSITIVE")
    train(policy, *flags)
    assert_same_curves("classifier_in_policy/policy", "classifier_unbroken/policy")


def test_a_run_of_release_1_2_keeps_its_function(release_1_2):
    flags, source = ["--rewards.function=length:reward", "--run-dir=function_in_policy"], Path("length.py").read_text()
    Path("length.py").write_text(source.replace("[len", "[-len"))
    with pytest.raises(UserError, match="the reward function changed"):
        train(policy, *flags)
    Path("length.py").write_text(source)
    del sys.modules["length"]
    train(policy, *flags)
    assert_same_curves("function_in_policy/policy", "function_unbroken/policy")


def scores_apart(model, pairs):
    """As release 1.2 trained: query and response are tokenised apart, and nothing opens them."""
    classifier = AutoModelForSequenceClassification.from_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [[id for ids in data.encode(tokenizer, pair) for id in ids[:8]] for pair in pairs]
    return [classifier(torch.tensor([row])).logits.item() + classifier.config.score_offset for row in rows]


@pytest.mark.parametrize("run", ["unbroken", "small", "small_plain"])
def test_the_judge_reads_labels_as_release_1_2_did(run, release_1_2):
    pairs = [("abc", ".de"), ("a query that is too long", " and a response too")]
    judging = judge.Judge(run, of_labels=True)
    scores = judging([Candidates(query, [response]) for query, response in pairs]).flatten().tolist()
    assert scores == pytest.approx(scores_apart(f"{run}/reward/model", pairs), abs=1e-4) and judging.num_cut == 1


@pytest.mark.parametrize("base", ["base", "plain_base"])
def test_sampling_scores_as_release_1_2_trained_whatever_the_policy_s_tokens(base, release_1_2):
    flags = "--task.query-length=8 --task.response-length=8 --prompt abc --reward-model=small --output=a.jsonl"
    sample.main(runs.parse_args(sample.preset_args, [*flags.split(), f"--base-model={base}", "--num-samples=16"]))
    (record,) = read_jsonl("a.jsonl")
    plain = [n for n in range(16) if "<" not in record[f"sample{n}"]]
    expected = scores_apart("small/reward/model", [("abc", record[f"sample{n}"]) for n in plain])
    assert plain and [record["scores"][n] for n in plain] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("run", ["unbroken", "small"])
def test_a_policy_of_release_1_2_is_sampled_without_the_opening_token(run, release_1_2):
    args = runs.parse_args(sample.preset_args, [f"--base-model={run}/policy/model", "--prompt", "abc"])
    assert not sample.open_queries(args, "cpu").texts.format.beginning


@pytest.mark.parametrize(("run", "base"), [("small", "base"), ("small_plain", "plain_base")])
def test_the_small_scripts_models_of_release_1_2_serve_the_full_ones(run, base, release_1_2):
    models_of_run = [f"--rewards.trained-model={run}", f"--initial-policy={run}/policy/model"]
    train(policy, *models_of_run, f"--base-model={base}", "--run-dir=new")
    assert len(curves("new/policy")) == 3


@pytest.fixture
def release_1_3(monkeypatch):
    """Its pairs are sorted and have no leading spaces, its queries end in spaces, and its DPO pairs fork early."""
    work_in_a_copy_of("format_v1_3", monkeypatch)


@pytest.mark.parametrize(
    ("script", "flags", "name", "unbroken"),
    [
        (both, "flags.txt", "in_reward", "unbroken"),
        (both, "flags.txt", "in_policy", "unbroken"),
        (policy, "function_flags.txt", "function_in_policy", "function_unbroken"),
        (dpo, "dpo_flags.txt", "in_dpo", "dpo_unbroken"),
    ],
)
def test_a_run_of_release_1_3_continues(script, flags, name, unbroken, release_1_3):
    assert_continues(script, flags, name, unbroken)


@pytest.mark.parametrize(("run", "base"), [("small", "base"), ("small_plain", "plain_base")])
def test_the_small_scripts_models_of_release_1_3_serve_the_full_ones(run, base, release_1_3):
    flags = "--task.query-dataset=queries.txt --task.query-length=8 --task.response-length=8 --task.truncate-token=None"
    flags += f" --rewards.trained-model={run} --initial-policy={run}/policy/model --base-model={base} --run-dir=new"
    policy.train(
        runs.parse_args(policy.preset_args, [*flags.split(), "--ppo.total-episodes=32", "--ppo.batch-size=16"])
    )
    assert len(curves("new/policy")) == 2


def test_a_run_of_release_1_3_still_cuts_a_text_before_it_looks_for_its_start(release_1_3):
    task = replace(policy.preset_task("custom"), query_length=8, start_text=".")
    tokenizer = AutoTokenizer.from_pretrained("plain_base")
    for run_dir, query in (("in_policy", " two"), ("new", " one or ")):
        form = models.load_text_format("plain_base", tokenizer, task, runs.stored_format(run_dir, "policy"))
        texts = data.load_texts([{"text": "so. one or so. two"}], tokenizer, 8, form)
        assert data.decode(tokenizer, policy.QueryStream(texts, task, CPU).next_batch(1)[0]) == [query]


@pytest.fixture
def release_1_4(monkeypatch):
    """Its function's default penalty was lowered, which a typed -1 was not."""
    work_in_a_copy_of("format_v1_4", monkeypatch)


@pytest.mark.parametrize(
    ("script", "flags", "name", "unbroken"),
    [
        (both, "flags.txt", "in_reward", "unbroken"),
        (both, "flags.txt", "in_policy", "unbroken"),
        (policy, "function_flags.txt", "function_in_policy", "function_unbroken"),
        (policy, "typed_flags.txt", "typed_in_policy", "typed_unbroken"),
        (policy, "function_flags.txt", "typed_in_policy", "typed_unbroken"),
    ],
)
def test_a_run_of_release_1_4_continues(script, flags, name, unbroken, release_1_4):
    assert_continues(script, flags, name, unbroken)


@pytest.mark.parametrize(("run", "penalty"), [("function_unbroken", "lowest"), ("typed_unbroken", -1)])
def test_a_policy_of_release_1_4_is_sampled_with_its_own_penalty(run, penalty, release_1_4):
    flags = [f"--base-model={run}/policy/model", "--prompt", "abc", "--num-samples=32", "--output=samples.jsonl"]
    sample.main(runs.parse_args(sample.preset_args, flags))
    assert set(read_jsonl("samples.jsonl")[0]["penalties"]) == {None, penalty}


def test_the_small_scripts_of_today_repeat_a_run_of_release_1_4_and_read_its_reward_model(release_1_4):
    flags = [*Path("small_flags.txt").read_text().split(), "--base-model=plain_base"]
    small_both.train(tyro.cli(small_both.Args, args=[*flags, "--run-dir=again"]))
    ppo_flags = [flag.replace("--policy.", "--") for flag in flags if not flag.startswith("--reward.")]
    ppo_flags += ["--rewards.trained-model=small_plain/reward/model", "--run-dir=second"]
    small_both.train_policy.train(tyro.cli(small_both.train_policy.Args, args=ppo_flags))
    for stage in ("again/reward", "again/policy", "second/policy"):
        assert_same_stage(stage, Path("small_plain", Path(stage).name))
