"""Whole runs under a chat template: one that prints a date, drops text, raises, or is edited."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from replay import watch
from toys import (
    LETTERS,
    char_tokenizer,
    interrupt,
    make_model,
    read_jsonl,
    write_jsonl,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.extras import judge, sample
from lm_human_preference_details.extras.lib.candidates import Candidates
from lm_human_preference_details.lib import data, runs
from lm_human_preference_details.lib.data.dialogues import dialogue, messages_of
from lm_human_preference_details.lib.messages import UserError

CHAT = (
    "{% for m in messages %}{{ m.role[0] }} {{ m.content }}<|endoftext|>{% endfor %}{{ 'a ' if add_generation_prompt }}"
)
CUSTOM = {"preset": "custom", "task__query_length": 30}
NO_MODEL = {"rewards__trained_model": ..., "rewards__function": "test_chat_templates:count_a"}


def chat_model(folder, template=CHAT, **options):
    tokenizer = char_tokenizer(LETTERS + "0123456789", "<|endoftext|>")
    tokenizer.chat_template = template
    return make_model(Path(folder), tokenizer=tokenizer, **options)


def said(role, content):
    return {"role": role, "content": content}


def count_a(queries, responses):
    return [response.count("a") for response in responses]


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


def test_a_task_in_which_no_reply_ends_says_so_at_once(toy, capsys):
    options = {"base_model": chat_model("chat"), "task__temperature": 0.001, "task__response_length": 1}
    toy.train("policy", "run", **CUSTOM | NO_MODEL | options, task__truncate_token=None)
    output = capsys.readouterr().out
    assert "none ended, raise --task.response-length" in output and "response/ended 0.000" in output


@pytest.mark.parametrize("edited", ["task.query-dataset", "base-model"])
def test_an_edited_system_field_or_template_is_a_change_of_data(edited, toy):
    def write(system):
        return write_jsonl(Path("a.jsonl"), [{"system": system, "prompt": "tea"}])

    options = CUSTOM | NO_MODEL | {"base_model": chat_model("chat"), "task__query_dataset": write("be kind")}
    interrupt(toy, "policy", "run", at_step=1, **options)
    chat_model("chat", "z" + CHAT) if edited == "base-model" else write("be rude")
    with pytest.raises(UserError, match=f"what --{edited} .* gives has changed"):
        toy.train("policy", "run", **options)


def test_a_trained_model_is_sampled_and_judged_as_it_was_trained(toy, capsys):
    options = CUSTOM | NO_MODEL | {"base_model": chat_model("chat"), "task__truncate_token": None}
    model = shutil.move(toy.train("policy", "run", **options, task__penalty_reward_value=-7), "moved")
    flags = [f"--base-model={model}", "--prompt", "tea", "sea", "--output=samples.jsonl", "--num-samples=2"]
    flags[2:2] = "abcdefgh"
    assert runs.parse_args(sample.preset_args, [*flags, "--task.chat-template=off"]).task.chat_template == "off"
    sample.main(args := runs.parse_args(sample.preset_args, flags))
    assert sample.open_queries(args, "cpu").texts.format.chat and args.task.response_length == 8
    judge.main(judge.Args("samples.jsonl", json="figures.json", rewards=judge.Rewards("test_chat_templates:count_a")))
    records = read_jsonl("samples.jsonl")
    counts = torch.tensor([[x[f"sample{n}"].count("a") for n in (0, 1)] for x in records]).float()
    is_penalised = torch.tensor([[each == -7 for each in x.get("penalties", [0, 0])] for x in records])
    scores = torch.where(is_penalised, counts[~is_penalised].min(), counts)
    figures = json.loads(Path("figures.json").read_text())
    assert f"{is_penalised.sum()} did not end" in capsys.readouterr().out
    assert (figures["mean_score"], figures["win_rate"]) == (scores.mean().item(), judge.win_rate(scores)[0])


@pytest.mark.parametrize("loop", ["messages if m.role != 'system'", "messages[-2:]"])
def test_a_message_that_the_template_drops_is_refused_before_any_step(loop, toy):
    base = chat_model("chat", CHAT.replace("in messages", f"in {loop}"))
    asked = [said("user", "tea"), said("assistant", "no"), said("user", "do")]
    records = [{"prompt": "tea"}] * 99 + [{"system": "be kind", "prompt": asked}]
    options = {"base_model": base, "task__query_dataset": write_jsonl(Path("a.jsonl"), records)}
    with pytest.raises(UserError, match="the chat template drops the system message 'be kind'"):
        toy.train("policy", "run", **CUSTOM | NO_MODEL | options)
    assert not Path("run").exists()
