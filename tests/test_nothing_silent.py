"""Inputs, templates and runs that could go wrong without a word. Each is right, or refused with its cause."""

import json
import re
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from lib.launching.scripts import import_script
from processes import run_python
from replay import watch
from safetensors.torch import load_file
from test_files import CASES, labels, rows
from test_resume import interrupt
from toys import (
    LETTERS,
    ROOT,
    assert_same_stage,
    both,
    char_tokenizer,
    curves,
    make_model,
    policy,
    read_jsonl,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details import architectures, data, models, runs
from lm_human_preference_details.data.dialogues import dialogue, messages_of
from lm_human_preference_details.extras import judge, sample
from lm_human_preference_details.extras.reading.candidates import Candidates, read_candidates
from lm_human_preference_details.messages import UserError

CHAT = (
    "{% for m in messages %}{{ m.role[0] }} {{ m.content }}<|endoftext|>{% endfor %}{{ 'a ' if add_generation_prompt }}"
)
CUSTOM = {"preset": "custom", "task__query_length": 30}
NO_MODEL = {"rewards__trained_model": ..., "rewards__function": "scores:of"}


def chat_model(folder, template=CHAT, **options):
    tokenizer = char_tokenizer(LETTERS + "0123456789", "<|endoftext|>")
    tokenizer.chat_template = template
    return make_model(Path(folder), tokenizer=tokenizer, **options)


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture(autouse=True)
def reward_function(tmp_path):
    (tmp_path / "scores.py").write_text("def of(queries, responses): return [r.count('a') for r in responses]\n")


# ---- Files


def test_whole_texts_are_pairs_and_their_empty_prompts_are_skipped_as_queries(toy, capsys):
    found = labels("whole_texts.csv")
    assert [query for query, *_ in found] == ["I baked bread and it", "", "I walked"]
    assert found[1][1] == ["My sister called to say hello.", "A stranger called to sell me a roof."]
    options = {"reward__label_dataset": CASES / "whole_texts.csv", "reward__batch_size": 3, "task__query_dataset": ...}
    toy.train("both", "run", base_model=chat_model("chat"), **CUSTOM | options)
    output = capsys.readouterr().out
    assert "In 1, there is no query" in output and re.search(r"Of 14\d texts .* 4\d skipped", output)


def test_openai_s_preference_format():
    (query, samples, best), _ = labels("openai_preference.jsonl")
    assert (
        messages_of(query) == [said("system", "Be brief."), said("user", "Name a tree.")] and samples[best] == " Oak."
    )


@pytest.mark.parametrize("name", ["replies_look_like_messages.jsonl", "reply_is_json.jsonl"])
def test_a_reply_that_is_json_stays_text(name):
    (record,) = read_jsonl(CASES / name)
    assert labels(name) == [(record["prompt"], [record["chosen"], record["rejected"]], 0)]


def test_a_saved_dialogue_is_one_in_any_field(tmp_path):
    hi = json.dumps([said("user", "hi")])
    best_of = write_jsonl(tmp_path / "a.jsonl", [{"query": hi, "sample0": "a", "sample1": "b", "best": 0}])
    sources = [
        "dialogue_in_query.csv",
        "dialogue_name_first.csv",
        best_of,
        write_jsonl(tmp_path / "b.jsonl", [{"text": hi}]),
    ]
    assert all(messages_of(rows(source)[0]) == [said("user", "hi")] for source in sources)
    assert read_candidates(str(best_of))[0].query == "hi"


def test_a_prompt_wins_over_a_text_beside_it():
    assert rows("text_beside_prompt.jsonl") == ["2+2?"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tool_call_pairs.jsonl", "has tool_calls, which would be lost"),
        ("stray_quotes.tsv", "record 1 .*a quote takes in the next row"),
        ("no_header.csv", "the header is missing"),
        ("id_first.csv", "'good', 'bad'"),
        ("winner_column.csv", "'winner'"),
    ],
)
def test_a_refusal_names_the_cause_and_guesses_no_field(name, words):
    with pytest.raises(UserError, match=words) as refusal:
        labels(name)
    assert set(re.findall(r"(\S+)=\w", str(refusal.value))) <= {"FIELD"}


def test_the_documented_lines_convert_a_winner_column(tmp_path):
    shutil.copy(CASES / "winner_column.csv", "votes.csv")
    exec(re.search(r"names the winner.*?```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.S)[1], {})
    assert [samples[best] for _, samples, best in labels(tmp_path / "labels.jsonl")] == ["four", "six"]


# ---- Templates and models


def test_an_outside_reward_model_reads_its_own_template(toy):
    base, tokenizer = chat_model("chat"), AutoTokenizer.from_pretrained(chat_model("own", "z" + CHAT))
    (classifier := AutoModelForSequenceClassification.from_pretrained("own", num_labels=1)).save_pretrained("own")
    options = {"base_model": base, "rewards__trained_model": "own", "task__penalty_reward_value": None}
    toy.train("policy", "run", **CUSTOM | options, task__truncate_token=None, save_rollouts=True)
    episodes = read_jsonl("run/policy/rollouts.jsonl")[:8]
    judged = judge.Judge("own")([Candidates(x["query"], [x["response"]]) for x in episodes])
    for episode, score in zip(episodes, judged.flatten().tolist(), strict=True):
        turns = [said("user", episode["query"]), said("assistant", episode["response"])]
        right = classifier(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
        assert [episode["score"], score] == pytest.approx([right, right], abs=1e-4)


def test_a_template_that_drops_reasoning_is_blamed(toy):
    base = chat_model("chat", CHAT.replace("m.content", "m.content.split('.') | last"))
    with pytest.raises(UserError, match="the chat template drops or changes part of the reply"):
        toy.train("reward", "run", base_model=base, **CUSTOM)


def test_a_reply_that_the_template_rejects_ends_no_run(toy):
    base = chat_model("chat", "{{ raise_exception('a digit') if '7' in messages[-1].content }}" + CHAT)
    toy.train("both", "run", base_model=base, **CUSTOM, policy__save_rollouts=True)
    assert any("7" in episode["response"] for episode in read_jsonl("run/policy/rollouts.jsonl"))


def test_a_template_s_date_is_that_of_the_run_s_first_day(toy, monkeypatch):
    options = CUSTOM | {
        "base_model": chat_model("chat", "{{ strftime_now('%d') }}" + CHAT),
        "policy__save_rollouts": True,
    }
    with monkeypatch.context() as patch:
        for zone in ("AAA+12", "AAA-12"):
            patch.setenv("TZ", zone)
            time.tzset()
            if zone == "AAA+12":
                toy.train("both", "unbroken", **options)
                interrupt(toy, "both", "run", at_step=1, **options, save_interval=..., reward__save_interval=1)
            else:
                toy.train("both", "run", **options)
    time.tzset()
    assert read_jsonl("run/policy/rollouts.jsonl") == read_jsonl("unbroken/policy/rollouts.jsonl")


def test_a_long_dialogue_is_trimmed_in_few_renderings(monkeypatch):
    form = data.TextFormat(AutoTokenizer.from_pretrained(chat_model("chat")), 20, chat=True, special_tokens=True)
    calls = watch(monkeypatch, data.TextFormat, "render")
    turns = [said(("user", "assistant")[n % 2], f"{n:03}") for n in range(201)]
    assert messages_of(form.fit(dialogue(turns))) == turns[-3:] and len(calls) <= 10


def test_lengths_past_longrope_s_switch_are_refused(toy):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    base = make_model(Path("phi"), "phi3", original_max_position_embeddings=12, rope_parameters=rope, pad_token_id=None)
    with pytest.raises(UserError, match="add up to 12 or less"):
        toy.train("both", "run", base_model=base)


def test_a_classifier_with_another_head_is_refused_before_training(toy):
    with pytest.raises(UserError, match="no linear `score`"):
        toy.train("both", "run", base_model=make_model(Path("ctrl"), "ctrl", dff=32))
    assert not Path("run").exists()


@pytest.mark.parametrize("kind", ["jamba", "qwen3_next", "qwen3_5"])
def test_recurrent_layers_are_named(kind):
    with pytest.raises(UserError, match="recurrent layers, which ignore the masks"):
        architectures.check_base_model(transformers.AutoConfig.for_model(kind), kind)


# ---- Runs


def test_one_episode_a_shard_is_refused_with_the_cure(toy):
    with pytest.raises(UserError, match=r"erases its score.*--policy.ppo.num-shards 1"):
        toy.train("both", "run", preset="custom", policy__ppo__batch_size=8, policy__ppo__num_shards=...)


def test_a_task_in_which_no_reply_ends_says_so_at_once(toy, capsys):
    options = {"base_model": chat_model("chat"), "task__temperature": 0.001, "task__response_length": 1}
    toy.train("policy", "run", **CUSTOM | NO_MODEL | options, task__truncate_token=None)
    output = capsys.readouterr().out
    assert "none ended. Raise --task.response-length" in output and "response/ended 0.000" in output


def test_evaluation_has_a_point_before_training_and_the_share_that_ends(toy):
    toy.train("policy", "run", eval_dataset=toy.queries)
    toy.train("policy", "still", eval_dataset=toy.queries, ppo__lr=0)
    (first, *_, last), untrained = curves("run/policy"), curves("still/policy")[-1]
    assert first["eval/initial_score"] == untrained["eval/score"] != last["eval/score"]
    assert 0 < first["eval/initial_ended"] == untrained["eval/ended"] < 1


def test_an_abandoned_attempt_s_snapshots_go_aside(toy):
    interrupt(toy, "policy", "run", at_step=2, snapshot_interval=2, save_interval=100)
    toy.train("policy", "run", snapshot_interval=3)
    assert [path.name for path in Path("run/policy/snapshots").iterdir()] == ["update-3"]
    assert len(list(Path("run/policy").glob("earlier-logs-*/snapshots/update-2"))) == 1


@pytest.mark.parametrize("edited", ["task.query-dataset", "base-model"])
def test_an_edited_system_field_or_template_is_a_change_of_data(edited, toy):
    def write(system):
        return write_jsonl(Path("a.jsonl"), [{"system": system, "prompt": "tea"}])

    options = CUSTOM | NO_MODEL | {"base_model": chat_model("chat"), "task__query_dataset": write("be kind")}
    interrupt(toy, "policy", "run", at_step=1, **options)
    chat_model("chat", "z" + CHAT) if edited == "base-model" else write("be rude")
    with pytest.raises(UserError, match=f"what --{edited} .* gives has changed"):
        toy.train("policy", "run", **options)


def test_train_both_takes_reward_bits(toy):
    assert toy.train("both", "run", policy__reward_bits=8).is_dir()


def test_an_initial_policy_is_one_of_three_models_and_the_preview_s_before(toy, monkeypatch):
    start = toy.train("policy", "first")
    loads, previews = (
        watch(monkeypatch, policy, "load_model"),
        watch(monkeypatch, policy, "preview", lambda args, _: args[0]),
    )
    toy.train("policy", "second", initial_policy=start)
    assert len(loads) == 3
    toy.train("policy", "third", initial_policy=start, preview_dataset=toy.queries)
    assert previews[0].name_or_path == str(start)
    with pytest.raises(UserError, match="no such folder"):
        toy.train("policy", "fourth", initial_policy="runs/first/policy/model")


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
    """tests/format_v1_1 was written by that release. Never regenerate it."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_v1_1", "stored"))
    both.train(runs.parse_args(both.preset_args, [*Path("flags.txt").read_text().split(), f"--run-dir={name}"]))
    for stage in ("reward", "policy"):
        theirs = curves(f"unbroken/{stage}")
        ours = [{key: line[key] for key in old} for line, old in zip(curves(f"{name}/{stage}"), theirs, strict=True)]
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
        pair = (load_file(f"{run}/{stage}/model/model.safetensors") for run in (name, "unbroken"))
        torch.testing.assert_close(*pair, rtol=0, atol=1e-4)
    assert sample.Args(base_model="unbroken/policy/model").further_defaults().task.chat_template == "auto"


def test_a_model_of_the_first_release_is_sampled_without_a_template():
    stage = shutil.copytree(ROOT / "tests/format_v1/in_policy/policy", Path("run/policy"))
    model = shutil.copytree(ROOT / "tests/format_v1/base", stage / "model")
    task = runs.parse_args(sample.preset_args, ["--preset=custom", f"--base-model={model}"]).task
    assert (task.chat_template, task.special_tokens, task.stop_at_eos) == ("off", False, False)


def test_a_copied_train_both_says_which_trainers_it_runs(toy):
    shutil.copy(both.__file__, "copy.py")
    assert f"runs the trainers in {Path(both.__file__).parent}" in run_python(["copy.py", *toy.flags("both", "run")])


def test_an_entropy_bonus_in_the_full_script_fails_loudly(toy):
    source = Path(policy.__file__).read_text()
    Path("bonus.py").write_text(
        source.replace("        # Detail 32:", "        loss -= entropies\n        # Detail 32:")
    )
    edited = import_script(Path("bonus.py"))
    with pytest.raises(RuntimeError, match="these entropies have no gradient"):
        edited.train(runs.parse_args(edited.preset_args, toy.flags("policy", "run")))


def test_a_trained_model_is_sampled_and_judged_as_it_was_trained(toy, capsys):
    options = CUSTOM | NO_MODEL | {"base_model": chat_model("chat"), "task__truncate_token": None}
    model = shutil.move(toy.train("policy", "run", **options, task__penalty_reward_value=-7), "moved")
    flags = [f"--base-model={model}", "--prompt", "tea", "sea", "--output=samples.jsonl", "--num-samples=2"]
    assert runs.parse_args(sample.preset_args, [*flags, "--task.chat-template=off"]).task.chat_template == "off"
    sample.main(args := runs.parse_args(sample.preset_args, flags))
    assert sample.open_queries(args, "cpu").texts.format.chat and args.task.response_length == 8
    judge.main(judge.Args("samples.jsonl", json="figures.json", rewards=judge.Rewards("scores:of")))
    scores = torch.tensor(
        [
            [x.get("penalties", [0, 0])[n] or x[f"sample{n}"].count("a") for n in (0, 1)]
            for x in read_jsonl("samples.jsonl")
        ]
    ).float()
    figures = json.loads(Path("figures.json").read_text())
    assert (scores == -7).any() and "did not end" in capsys.readouterr().out
    assert (figures["mean_score"], figures["win_rate"]) == (scores.mean().item(), judge.win_rate(scores)[0])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_lora_saves_only_what_trains_and_an_adapter_for_stock_peft(kind, toy):
    options = {"base_model": make_model(Path("base"), kind), "reward__lora_rank": 2, "policy__lora_rank": 2}
    with torch.enable_grad():
        toy.train("both", "run", **options, policy__ppo__lr=0.02, reward__lr=0.02)
    stock = {
        "policy": (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM, {}),
        "reward": (peft.AutoPeftModelForSequenceClassification, AutoModelForSequenceClassification, {"num_labels": 1}),
    }
    ids = torch.tensor([[1, 2, 3, 4]])
    for stage, (adapted, merged, sizes) in stock.items():
        (checkpoint,) = Path(f"run/{stage}/checkpoint").glob("*.safetensors")
        assert all(
            re.search("lora_|head|model/(gain|bias)|optimizer/(gain|bias)", name) for name in load_file(checkpoint)
        )
        logits = merged.from_pretrained(f"run/{stage}/model")(ids).logits
        torch.testing.assert_close(
            adapted.from_pretrained(f"run/{stage}/adapter", **sizes)(ids).logits, logits, atol=1e-4, rtol=0
        )
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained("base")(ids).logits, merged_policy(ids), atol=1e-2)


def merged_policy(ids):
    return AutoModelForCausalLM.from_pretrained("run/policy/model")(ids).logits


def test_a_run_with_adapters_continues_bit_for_bit(toy):
    interrupt(toy, "policy", "crashed", at_step=1, lora_rank=2)
    for name in ("crashed", "unbroken"):
        toy.train("policy", name, lora_rank=2)
    assert_same_stage("crashed/policy", "unbroken/policy", exact=True)


# ---- Before a GPU


def test_cudnn_s_attention_is_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    runs.connect()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_wide_mlp_gets_a_smaller_micro_batch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=40 * 2**30))
    shape = {"hidden_size": 896, "num_hidden_layers": 24, "vocab_size": 151936}  # Qwen2.5-0.5B's
    configs = SimpleNamespace(**shape), SimpleNamespace(**shape, intermediate_size=4864)
    as_gpt2, own = (models.fit_micro_batch(config, 416, 160, torch.device("cuda")) for config in configs)
    assert own < 0.65 * as_gpt2


@pytest.mark.parametrize(("scale", "warns"), [(1, False), (100_000, True)])
def test_a_model_that_bf16_spoils_is_named(scale, warns, monkeypatch, tmp_path, capsys):
    lm = AutoModelForCausalLM.from_pretrained(folder := make_model(tmp_path / "model"))
    lm.transformer.h[0].attn.c_attn.bias.data[16:32] = scale  # large keys, as Pythia has: no change in exact arithmetic
    lm.save_pretrained(folder)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setattr(architectures, "check_attention", lambda *_: None)  # keys so large round in float32 too
    models.load_pretrained(AutoModelForCausalLM, str(folder))
    assert ("under bf16 the gradient" in capsys.readouterr().out) == warns
