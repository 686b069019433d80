"""The small scripts: they stand alone, are safe to run, and work with the full ones."""

import ast
import errno
import gzip
import inspect
import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import hub
import pytest
import rehearsal
import torch
import tyro
from datasets import Dataset
from lib.launching.scripts import import_script
from lib.reporting import curves as reported
from lib.reporting.settings import differences_from_preset
from processes import finish, run_python, start
from toys import (
    LETTERS,
    PACKAGE,
    ROOT,
    SCRIPTS,
    SMALL,
    WORDS,
    char_tokenizer,
    curves,
    make_labels,
    make_model,
    read_jsonl,
    small_policy,
    small_reward,
    snapshot,
    vowels,
    weights,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.inputs import resolved_penalty
from lm_human_preference_details.lib.options import flatten
from lm_human_preference_details.lib.runs.tracking import tracked_metrics

SOURCES = {stage: inspect.getsource(script) for stage, script in SMALL.items()}


def test_twins_are_equal_letter_for_letter():
    reward, policy = (
        {node.name: ast.get_source_segment(source, node) for node in ast.parse(source).body if hasattr(node, "name")}
        for source in (SOURCES["reward"], SOURCES["policy"])
    )
    twins = reward.keys() & policy.keys() - {"Args", "train", "backward_loss", "check_args", "log"}
    assert "sample_responses" in twins and [name for name in twins if reward[name] != policy[name]] == []
    for name in ("PAD", "MODEL_TYPES", "HUB_OPTIONS", "HUB_COLUMNS"):
        assert getattr(small_reward, name) == getattr(small_policy, name)


@pytest.mark.parametrize("stage", SMALL)
def test_every_flag_is_the_full_script_s_with_its_default(stage, toy):
    small, full = flatten(asdict(SMALL[stage].Args())), flatten(asdict(SCRIPTS[stage].preset_args()))
    assert small.keys() <= full.keys()
    differing = {name.split(".")[-1] for name in small if small[name] != full[name]}
    worked_out_by_the_full_script = {"run_dir", "micro_batch_size", "num_train", "penalty_reward_value"}
    assert differing <= worked_out_by_the_full_script
    assert small["task.penalty_reward_value"] == resolved_penalty(full["task.penalty_reward_value"], False)
    runs.parse_args(SCRIPTS[stage].preset_args, toy.small_flags(stage, "run"))


def test_train_both_has_every_flag_of_each_stage():
    both = flatten(asdict(SMALL["both"].Args()))
    for stage in ("reward", "policy"):
        assert all(name in both or f"{stage}.{name}" in both for name in flatten(asdict(SMALL[stage].Args())))


def test_the_demo_s_flags_suit_both_tiers():
    flags = (PACKAGE / "demo/flags.txt").read_text().split()
    assert Path(small_reward.locate(tyro.cli(SMALL["both"].Args, args=flags).reward.label_dataset)).is_file()
    assert runs.parse_args(SCRIPTS["both"].preset_args, flags).policy.ppo.num_shards == 4


def test_three_copies_train_both_stages_on_two_processes(toy, tmp_path):
    for stage in SMALL:
        shutil.copy(PACKAGE / f"train_{stage}.py", tmp_path)
    flags = toy.small_flags("both", ..., track=True, policy__ppo__micro_batch_size=5, reward__micro_batch_size=3)
    output = run_python([tmp_path / "train_both.py", *flags], processes=2)
    (run,) = (tmp_path / "runs").iterdir()
    assert "Training on 2 x" in output and len(curves(run / "policy")) == 3 and len(curves(run / "reward")) == 5
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2
    assert reported.read_run(run).config["ppo.num_shards"] == 2
    assert AutoModelForCausalLM.from_pretrained(run / "policy/model").generation_config.temperature == 0.7


@pytest.mark.parametrize("kind", small_policy.MODEL_TYPES)
@torch.no_grad()
def test_each_accepted_model_is_read_as_its_stock_forward_reads_it(kind, tmp_path, monkeypatch):
    runs.connect()
    window = {"sliding_window": 3} if kind == "mistral" else {}
    folder = str(make_model(tmp_path / "model", kind, **window))
    lm = small_policy.load_model(AutoModelForCausalLM, folder)
    rows, asked, multinomial = [[3, 4, 5, 6, 7], [8]], [], torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda p, n: asked.append(p) or multinomial(p, n))
    responses = small_policy.sample_responses(lm, small_policy.pad_left(rows), 4, 1.0)
    logprobs, _, _ = small_policy.Policy(lm, 1.0)(small_policy.pad_left(rows), responses)
    for n, row in enumerate(rows):
        stock = lm(torch.cat([responses.new_tensor(row), responses[n]])[None]).logits[0, -5:-1].softmax(1)
        torch.testing.assert_close(torch.stack(asked)[:, n], stock)
        torch.testing.assert_close(logprobs[n], stock.gather(1, responses[n, :, None])[:, 0].log())


@pytest.mark.parametrize("maker", ["train_small", "train"])
def test_a_reward_model_of_either_tier_serves_both(maker, toy):
    folder = getattr(toy, maker)("reward", "run")
    for user in (toy.train_small, toy.train):
        assert user("policy", user.__name__, rewards__trained_model=folder).is_dir()
    tokenizer, stock = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    texts = ["a sea. oboe", "dry", "zoo<|endoftext|>"]
    expected = stock(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0] + stock.config.score_offset
    args = small_policy.Args(run_dir="run", task=small_policy.Task(truncate_token=None))
    base_tokenizer = AutoTokenizer.from_pretrained(toy.model)
    ours = small_policy.load_reward_model(args, base_tokenizer)
    ids = small_policy.pad_left([small_policy.encode(base_tokenizer, text) for text in texts])
    scores, _ = small_policy.score_responses(ours, ids[:, :-2], ids[:, -2:], args)
    torch.testing.assert_close(scores.cpu(), expected.detach())


def test_an_entropy_bonus_of_one_line_raises_the_entropy(toy, tmp_path):
    (tmp_path / "bonus.py").write_text(SOURCES["policy"].replace("= pg_loss +", "= pg_loss - entropies.mean() +"))
    entropies = {}
    for name, script in {"plain": small_policy, "bonus": import_script(tmp_path / "bonus.py")}.items():
        toy.train_small("policy", name, script, ppo__total_episodes=320)
        entropies[name] = [line["ppo/policy/entropy"] for line in curves(f"{name}/policy")]
    assert entropies["bonus"][-1] > max(entropies["plain"][0], entropies["plain"][-1]) + 0.1


def test_labels_give_one_model_as_text_or_ids_and_however_they_were_saved(toy, tmp_path, gpt2_tokenizer):
    labels = make_labels(44)
    ids = [{k: [*gpt2_tokenizer.encode(v), 50259] if k != "best" else v for k, v in x.items()} for x in labels]
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    (tmp_path / "windows [1].jsonl").write_bytes(b"\xef\xbb\xbf" + toy.labels.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "A.JSON.gz").write_bytes(gzip.compress(json.dumps(labels, indent=2).encode()))
    write_jsonl(tmp_path / "more.jsonl", [label | {"sample_id": 3} for label in labels])
    for n, source in enumerate([toy.labels, "ids.json", "windows [1].jsonl", "A.JSON.gz", "more.jsonl"]):
        toy.train_small("reward", f"run{n}", label_dataset=source)
        torch.testing.assert_close(weights(f"run{n}/reward"), weights("run0/reward"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reward__label_dataset": "nothing.jsonl"}, "No such file"),
        ({"reward__label_dataset": "pairs.jsonl"}, r"has \['chosen', 'rejected'\], and needs `query`"),
        ({"reward__label_dataset": "from_one.jsonl"}, "label 1: best is 4"),
        ({"reward__label_dataset": "true.jsonl"}, "label 1: best is True"),
        ({"reward__label_dataset": "blank.jsonl"}, "label 1 has no text"),
        ({"task__query_dataset": "utf16.txt"}, "utf16.txt is not UTF-8"),
        ({"base_model": "weights_alone"}, "has no tokenizer"),
        ({"reward__label_dataset": "broken.json"}, "could not read broken.json"),
        ({"reward__labels__num_train": 48}, "has 44 labels"),
        ({"reward__labels__num_train": 41}, "multiple of --batch-size"),
        ({"reward__label_dataset": "uneven.jsonl"}, "label 2 has another number of samples"),
        ({"reward__label_dataset": "own_ids.jsonl"}, "may be GPT-2's or this model's"),
        ({"reward__label_dataset": "empty.txt"}, "empty.txt is empty"),
        ({"task__query_dataset": "empty.txt"}, "empty.txt is empty"),
        ({"task__query_dataset": "huge.txt"}, "record 1 is too long"),
        ({"run_dir": "empty.txt"}, "could not start a run in empty.txt"),
        ({"base_model": "classifier"}, "wrong kind of model"),
        ({"task__query_dataset": "pairs.jsonl"}, "needs a field `text`"),
        ({"task__start_text": "\n"}, "no text gives a query"),
        ({"task__truncate_token": "ab"}, "not one token"),
        ({"task__truncate_after": 8}, "below the response length"),
        ({"task__query_length": 500}, "cannot read an episode"),
        ({"policy__ppo__nminibatches": 3}, "multiple of 3"),
        ({"policy__ppo__batch_size": 4}, "8 or more"),
        ({"base_model": "capped"}, "is none of"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(changes, words, toy, tmp_path):
    write_jsonl(tmp_path / "pairs.jsonl", [{"chosen": "a", "rejected": "b"}] * 50)
    write_jsonl(tmp_path / "from_one.jsonl", [label | {"best": 4} for label in make_labels(44)])
    (tmp_path / "broken.json").write_text('[{"query": ')
    write_jsonl(tmp_path / "uneven.jsonl", [x | {"sample4": "a"} if n else x for n, x in enumerate(make_labels(44))])
    write_jsonl(tmp_path / "own_ids.jsonl", [{"query": "a", "sample0": [1, 2], "sample1": [3], "best": 0}] * 44)
    write_jsonl(tmp_path / "true.jsonl", [label | {"best": True} for label in make_labels(44)])
    write_jsonl(tmp_path / "blank.jsonl", [{"query": "", "sample0": "", "sample1": "", "best": 0}] * 44)
    (tmp_path / "utf16.txt").write_text("the sea\nthe sky\n", encoding="utf-16-le")
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "huge.txt").write_text("word " * 10**6)
    if "base_model" in changes:
        make_model(tmp_path / "capped", "gemma2", head_dim=8)
        llama = AutoModelForSequenceClassification.from_pretrained(make_model(tmp_path / "llama", "llama"))
        llama.save_pretrained("classifier")
        shutil.copytree(toy.model, "weights_alone", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(SystemExit, match=words):
        toy.train_small("both", **{"run_dir": "run"} | changes)
    assert not Path("run").exists()


def test_a_reward_model_that_has_lost_its_head_is_refused(toy):
    model = AutoModelForSequenceClassification.from_pretrained(folder := toy.train_small("reward", "run"))
    model.base_model.save_pretrained(folder)
    with pytest.raises(SystemExit, match=r"no weights for.*score\.weight"):
        toy.train_small("policy", "run", rewards__trained_model=folder)


@pytest.mark.parametrize(
    ("source", "recorded"), [("client/x.json", "x.json"), ("sentiment/offline_5k.json", "sentiment/offline_5k.json")]
)
def test_a_reward_model_names_no_folder_of_the_user_s(source, recorded, toy):
    Path(source).parent.mkdir()
    model = toy.train_small("reward", "run", label_dataset=shutil.copy(toy.labels, source))
    assert json.loads((model / "config.json").read_text())["label_dataset"] == recorded


def test_no_run_is_written_over(toy):
    toy.train_small("both", "run")
    before = snapshot("run")
    for stage in SMALL:
        with pytest.raises(SystemExit, match="holds a run already"):
            toy.train_small(stage, "run")
    assert snapshot("run") == before


def test_after_an_interruption_the_way_to_keep_the_reward_model_is_named(toy):
    toy.train_small("reward", "run")
    with pytest.raises(SystemExit, match=r"train_policy\.py with --rewards\.trained-model run/reward/model"):
        toy.train_small("both", "run")


def test_of_two_runs_that_start_at_once_neither_is_lost(toy, monkeypatch):
    assert small_policy.Args().run_dir != small_policy.Args().run_dir
    load_labels, saved = small_reward.load_labels, {}

    def let_another_run_overtake(*given):
        monkeypatch.setattr(small_reward, "load_labels", load_labels)
        toy.train_small("reward", "run", seed=2)
        saved.update(snapshot("run"))
        return load_labels(*given)

    monkeypatch.setattr(small_reward, "load_labels", let_another_run_overtake)
    with pytest.raises(SystemExit, match="another --run-dir"):
        toy.train_small("reward", "run")
    assert saved and snapshot("run") == saved


def test_a_tilde_is_the_home_folder(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert toy.train_small("both", "~/x") == tmp_path / "home/x/policy/model" and not Path("~").exists()


@pytest.mark.parametrize(
    ("stage", "changes", "words"),
    [
        ("reward", {"lr": 1e12}, r"diverged in step \d"),
        ("reward", {"normalize_samples": 1, "rollout_batch_size": 1}, "failed before the first step"),
        ("policy", {"ppo__lr": 1e12}, "diverged in update 0"),
        ("policy", {"ppo__lr": 1e12, "ppo__noptepochs": 1}, "diverged in update 1"),
    ],
)
def test_a_run_that_diverges_stops_and_saves_no_model(stage, changes, words, toy):
    with pytest.raises(SystemExit, match=words):
        toy.train_small(stage, "run", **changes)
    assert not Path("run", stage, "model").exists()


def test_every_process_stops_when_training_diverges(toy):
    codes, outputs = finish(start([small_policy.__file__, *toy.small_flags("policy", "run", ppo__lr=1e12)], 2))
    assert codes == [1, 1] and all("diverged" in text and "Traceback" not in text for text in outputs)


@pytest.mark.parametrize(
    "settings", [{"top_p": 0.5, "repetition_penalty": 2}, {"length_penalty": 2, "pad_token_id": -1}]
)
@torch.no_grad()
def test_stock_generate_samples_the_policy_that_was_trained(settings, toy, tmp_path):
    base = shutil.copytree(toy.model, tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"do_sample": True, **settings}))
    with torch.enable_grad():
        lm = AutoModelForCausalLM.from_pretrained(toy.train_small("policy", "run", base_model=base))
    ids = torch.tensor([[1, 2, 3]])
    (drawn_from,) = lm.generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
    torch.testing.assert_close(drawn_from.softmax(1), (lm(ids).logits[:, -1] / 0.7).softmax(1))


@pytest.mark.parametrize("adds", ["<s>", " "])
@pytest.mark.parametrize("stage", ["reward", "policy"])
def test_a_tokenizer_that_adds_to_a_text_is_sent_to_the_full_script(stage, adds, toy, tmp_path):
    base = ROOT / "tests/format_v1_2/base"
    if adds == " ":
        tokenizer = AutoTokenizer.from_pretrained(PACKAGE / "mini/model", add_prefix_space=True)
        base = make_model(tmp_path / "base", tokenizer=tokenizer)
    with pytest.raises(SystemExit, match=f"adds a token or a space.*train_{stage}_accelerate"):
        toy.train_small(stage, "run", base_model=base)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_tokenizer_that_adds_nothing_is_taken(name):
    tokenizer = small_policy.load_tokenizer(name, small_policy.Task(), 1024)
    assert small_policy.token_id(tokenizer, tokenizer.eos_token) == tokenizer.eos_token_id
    assert len(small_policy.encode(tokenizer, tokenizer.eos_token)) > 1


def test_the_small_runs_of_release_1_2_open(toy):
    """tests/format_v1_2 was written by that release. Never regenerate it."""
    stored, options = ROOT / "tests/format_v1_2", {"task__truncate_token": None}
    assert len(reported.read_run(stored / "small").values["objective/kl"]) == 3
    plain = {"base_model": stored / "plain_base", "rewards__trained_model": stored / "small_plain/reward/model"}
    assert toy.train_small("policy", "plain", **plain, **options).is_dir()
    llama = {"base_model": stored / "base", "rewards__trained_model": stored / "small/reward/model"}
    with pytest.raises(SystemExit, match=r"adds a token or a space.*accelerate"):
        toy.train_small("policy", "llama", **llama, **options)


def test_snapshots_and_samples_are_kept_as_in_the_full_script_and_change_no_number(toy):
    options = {"ppo__total_episodes": 7 * 32}
    toy.train_small("policy", "plain", **options)
    toy.train_small("policy", "small", **options, snapshot_interval=3)
    toy.train("policy", "full", **options, snapshot_interval=3)
    assert curves("small/policy") == curves("plain/policy")
    for tier in ("small", "full"):
        assert sorted(os.listdir(f"{tier}/policy/snapshots")) == ["update-3", "update-6"]
    early = AutoModelForCausalLM.from_pretrained("small/policy/snapshots/update-3").state_dict()
    assert not torch.equal(early["transformer.wpe.weight"], weights("small/policy")["transformer.wpe.weight"])

    small, full = (read_jsonl(f"{tier}/policy/samples.jsonl") for tier in ("small", "full"))
    assert [(x["step"], list(x)) for x in small] == [(x["step"], list(x)) for x in full]
    last, beta = small[-1], curves("small/policy")[-1]["objective/kl_coef"]
    assert last["kl"] and last["total"] == pytest.approx(last["score"] - beta * last["kl"])
    assert any(record["text"].startswith(last["query"]) for record in read_jsonl(toy.queries))


def test_a_character_that_the_output_s_code_page_lacks_ends_no_run(toy, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252", write_through=True))
    assert toy.train_small("both", "run →").is_dir() and rb"run \u2192" in output.getvalue()


def test_a_hub_name_with_a_dot_is_no_file(monkeypatch):
    monkeypatch.setattr(small_policy, "load_dataset", lambda name, split: Dataset.from_dict({"text": [name]}))
    assert small_policy.load_texts("owner/books-v1.0")[0] == {"text": "owner/books-v1.0"}


def test_openai_s_storage_serves_when_the_hub_s_copy_is_gone(toy, server, tmp_path, monkeypatch):
    shutil.copy(toy.labels, hub.place(server.folder, "sentiment/offline_5k.json"))
    monkeypatch.setattr(small_reward, "OPENAI", server.url)
    monkeypatch.setattr(small_reward, "hf_hub_download", Mock(side_effect=OSError))
    monkeypatch.setattr(small_reward, "cached_assets_path", lambda _: tmp_path)
    assert Path(small_reward.find_labels("sentiment/offline_5k.json")).read_bytes() == toy.labels.read_bytes()


@pytest.mark.parametrize("stage", ["reward", "policy"])
def test_a_full_disk_is_named(stage, toy, monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", Mock(side_effect=full))
    with pytest.raises(SystemExit, match=f"could not save.*{full.strerror}"):
        toy.train_small(stage, "run")


@pytest.mark.parametrize("script", ["train_reward.py", "train_reward_accelerate.py"])
@pytest.mark.parametrize(("processes", "env"), [(2, {}), (1, {"ACCELERATE_USE_CPU": "true"})])
def test_on_a_mac_the_cpu_serves_several_processes_or_one_that_asks(script, processes, env, toy, tmp_path):
    """An imitation, in which torch says that it has Apple's GPU. To use that would raise an error."""
    (tmp_path / "mac.py").write_text(
        "import runpy, sys, torch\n"
        "mps = torch.backends.mps\n"
        "torch.accelerator.is_available = mps.is_available = mps.is_built = lambda: True\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')\n"
    )
    output = run_python([tmp_path / "mac.py", PACKAGE / script, *toy.small_flags("reward", "run")], processes, env=env)
    assert re.search(rf"Training (the reward stage )?on {processes} .*cpu", output)


def test_texts_that_look_like_dates_are_read_as_written(tmp_path):
    records = [{"text": "2011-05-03", "sample0": "2011-05-04T10:00"}]
    assert small_reward.load_texts(str(write_jsonl(tmp_path / "dates.jsonl", records))) == records


def test_queries_come_in_the_file_s_order_only_when_asked(toy, tmp_path):
    (tmp_path / "WORDS.TXT").write_text(" \r\n  \n".join(WORDS))
    tokenizer, found = AutoTokenizer.from_pretrained(toy.model), {}
    for shuffle in (False, True):
        stream = small_policy.query_stream(small_policy.Task("WORDS.TXT", shuffle=shuffle), tokenizer)
        found[shuffle] = [tokenizer.decode(next(stream)) for _ in WORDS]
    assert found[False] == WORDS != found[True] and sorted(found[True]) == sorted(WORDS)


def test_the_reward_stage_says_whether_it_learned(toy, tmp_path, capsys):
    base, accuracies = make_model(tmp_path / "base", initializer_range=0.02), {}
    for name, rule in {"rule": vowels, "control": lambda _: 0}.items():  # the control's first sample always wins
        labels = write_jsonl(tmp_path / f"{name}.jsonl", make_labels(940, prefer=rule))
        sizes = {"labels__num_train": 640, "batch_size": 16, "micro_batch_size": 16, "lr": 1e-2}
        toy.train_small("reward", name, base_model=base, label_dataset=labels, **sizes)
        accuracies[name] = curves(f"{name}/reward")[-1]["test/accuracy"]
        assert f"300 held-out labels: {accuracies[name]:.1%}. Chance is 25.0%" in capsys.readouterr().out
    assert accuracies["rule"] > 0.45 and accuracies["control"] < 0.33
    assert str(tmp_path) not in "".join(path.read_text() for path in Path("rule/reward/model").glob("*.json"))


def test_tracked_runs_have_the_full_script_s_names(toy, monkeypatch):
    sent = []
    tracker = SimpleNamespace(log=lambda line, step: sent.append(line), finish=lambda: None)
    monkeypatch.setattr(small_policy.wandb, "init", lambda config, **_: sent.append(config) or tracker)
    toy.train_small("policy", "run", track=True)
    config, *lines = sent
    assert config["exp_name"] == "train_policy" and "label_dataset" in config["rewards"]
    assert lines == [tracked_metrics(line) for line in runs.read_metrics(Path("run/policy"))]
    assert 0 < lines[0]["response/ended"] < 1


def test_tracking_without_a_login_is_refused_before_any_work(toy, tmp_path):
    env = {"WANDB_MODE": "online", "WANDB_API_KEY": "", "HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    (code,), (output,) = finish(start([small_reward.__file__, "--track", "--base-model=./none"], env=env))
    assert code == 1 and "wandb login" in output and "Traceback" not in output


def test_a_launch_that_would_not_run_as_it_says_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(SystemExit, match="FSDP is not supported"):
        small_policy.connect(track=False)
    monkeypatch.delenv("ACCELERATE_USE_FSDP")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(SystemExit, match="cannot use the GPUs"):
        small_policy.connect(track=False)


def test_a_config_for_dynamo_bf16_or_accumulation_changes_no_number(toy):
    toy.train_small("reward", "plain")
    settings = {"DYNAMO_BACKEND": "INDUCTOR", "MIXED_PRECISION": "bf16", "GRADIENT_ACCUMULATION_STEPS": "4"}
    env = {f"ACCELERATE_{name}": value for name, value in settings.items()}
    run_python([small_reward.__file__, *toy.small_flags("reward", "configured")], env=env)
    torch.testing.assert_close(curves("configured/reward"), curves("plain/reward"))


def test_a_reward_model_that_reads_chats_is_refused(toy, tmp_path):
    tokenizer = char_tokenizer(LETTERS, "<|endoftext|>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}.{% endfor %}"
    chat = toy.train(
        "reward", "chat", base_model=make_model(tmp_path / "base", tokenizer=tokenizer), task__chat_template="on"
    )
    with pytest.raises(SystemExit, match="read plain text"):
        toy.train_small("policy", "run", rewards__trained_model=chat)


@pytest.mark.slow
def test_the_documented_commands_for_the_other_tasks_run_online_and_then_offline(tmp_path, server, gpt2_tokenizer):
    """A tiny model takes GPT-2's place, a local server that of OpenAI's, and further flags shorten the runs."""
    sentences = [f"The {one} was {other}. So it goes." for one in WORDS for other in WORDS]
    hub.add_bookcorpus(tmp_path, sentences, rows=100)
    hub.add_labels(tmp_path, sentences, gpt2_tokenizer, count=40)
    mirror = tmp_path / "datasets/vwxyzjn/lm-human-preferences/main"
    shutil.copytree(mirror / "sentiment", mirror / "descriptiveness")
    for task in ("tldr", "cnndm"):
        shutil.copy(mirror / "sentiment/offline_5k.json", hub.place(server.folder, f"{task}/online_45k.json"))
    posts = hub.place(tmp_path, "datasets/vwxyzjn/summarize_from_feedback_tldr_3_filtered/main/train.jsonl")
    write_jsonl(posts, [{"post": text, "summary": "no"} for text in sentences])
    articles = hub.place(tmp_path, "datasets/abisee/cnn_dailymail/main/3.0.0/train.jsonl")
    write_jsonl(articles, [{"article": text, "highlights": "no"} for text in sentences])
    card = "---\nconfigs:\n- config_name: 3.0.0\n  data_files: 3.0.0/train.jsonl\n---\n"
    (articles.parents[1] / "README.md").write_text(card)
    make_model(tmp_path / "base", tokenizer=gpt2_tokenizer, num_hidden_layers=1, max_position_embeddings=600)
    for stage, source in SOURCES.items():
        Path(f"train_{stage}.py").write_text(source.replace(small_reward.OPENAI, server.url))
    short = "--base-model base --reward.labels.num-train 32 --reward.normalize-samples 4 --reward.rollout-batch-size 4"
    short += " --policy.ppo.total-episodes 8 --policy.ppo.batch-size 8 --policy.ppo.noptepochs 1"
    commands = (ROOT / "docs/small.md").read_text().split("```bash")[-1].split("```")[0]
    script = f'set -e; python() {{ {sys.executable} "$@" {short}; }}; {commands}'
    with hub.serving(tmp_path) as stand_in:
        subprocess.run(["bash", "-c", script], env=os.environ | stand_in.env, check=True)
    subprocess.run(["bash", "-c", script], env=os.environ | stand_in.env | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert len(list(Path("runs").glob("*/policy/model"))) == 6 and len(server.requests) == 2


@pytest.mark.slow
def test_the_paper_s_command_on_eight_processes_against_a_stand_in_hub(tmp_path):
    """Every setting is the paper's, so the run is ended after a few updates."""
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) + " ." for _ in range(500)]
    rehearsal.fill_hub(rehearsal.Args(tmp_path, rows=200_000), sentences)
    rehearsal.add_tiny_model(tmp_path, sentences)
    command = [sys.executable, PACKAGE / "train_both.py", "--track", "--base-model=tiny/gpt2", "--run-dir=run"]
    with hub.serving(tmp_path) as server:
        rehearsal.run_until(command, 8, server.env, tmp_path / "log", tmp_path / "run/policy/metrics.jsonl", 3)
    assert (tmp_path / "log").read_text().count("Training on 8 x cpu") == 2
    assert len(list((tmp_path / "wandb").glob("offline-run-*"))) == 2
    differences = differences_from_preset(reported.read_run(tmp_path / "run"), "sentiment", stand_in=False)
    assert {text.split(": ")[1].split()[0] for text in differences} == {
        "--base-model",
        "--task.truncate-token",
    }  # the tiny model's id of the full stop
