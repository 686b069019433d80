"""The small scripts: alone, short, complete, and fit to work with the full ones."""

import ast
import inspect
import json
import random
import re
import shutil
import sys
import tomllib
from dataclasses import asdict
from pathlib import Path

import hub
import pytest
import rehearsal
import report
import torch
from exercises import functions_of
from lib.launching.scripts import import_script
from lib.reporting import curves as reported
from processes import run_python
from toys import (
    LETTERS,
    PACKAGE,
    SCRIPTS,
    SMALL,
    WORDS,
    char_tokenizer,
    curves,
    make_labels,
    make_model,
    small_policy,
    snapshot,
    weights,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details import runs
from lm_human_preference_details.messages import UserError
from lm_human_preference_details.options import flatten

SOURCES = {stage: inspect.getsource(script) for stage, script in SMALL.items()}
LIBRARIES = {"torch", "transformers", "accelerate", "tyro", "datasets", "numpy", "wandb"}


@pytest.mark.parametrize(("stage", "limit"), [("reward", 350), ("policy", 450), ("both", 60)])
def test_each_is_short_and_stands_alone(stage, limit):
    assert len(SOURCES[stage].splitlines()) <= limit
    nodes = list(ast.walk(ast.parse(SOURCES[stage])))
    names = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    own = {"train_reward", "train_policy"} if stage == "both" else set()
    assert {name.split(".")[0] for name in names} - set(sys.stdlib_module_names) <= LIBRARIES | {"tqdm"} | own
    metadata = tomllib.loads(re.match(r"# /// script\n(.*?)# ///", SOURCES[stage], re.S)[1].replace("# ", ""))
    assert {re.match(r"\w+", each)[0] for each in metadata["dependencies"]} == LIBRARIES


def test_twins_are_equal_letter_for_letter():
    first, second = (
        {name: ast.get_source_segment(SOURCES[stage], node) for name, node in functions_of(SOURCES[stage]).items()}
        for stage in ("reward", "policy")
    )
    twins = first.keys() & second.keys() - {"train", "backward_loss", "log"}
    assert len(twins) == 13 and all(first[name] == second[name] for name in twins)
    for name in ("PAD", "MODEL_TYPES", "HUB_OPTIONS"):
        assert getattr(SMALL["reward"], name) == getattr(SMALL["policy"], name)
    assert inspect.getsource(SMALL["reward"].Task) == inspect.getsource(SMALL["policy"].Task)


def test_the_original_s_details_are_all_there_but_one():
    assert {int(n) for n in re.findall(r"# Detail (\d+):", "".join(SOURCES.values()))} == set(range(1, 30)) - {14}


@pytest.mark.parametrize("stage", SMALL)
def test_every_flag_is_the_full_script_s_with_its_default(stage, toy):
    small, full = flatten(asdict(SMALL[stage].Args())), flatten(asdict(SCRIPTS[stage].preset_args()))
    small = {name: x for name, x in small.items() if name.partition(".")[2] not in SMALL["both"].SHARED}
    assert small.keys() <= full.keys()
    differing = {name.split(".")[-1] for name in small if small[name] != full[name]}
    assert differing <= {"run_dir", "micro_batch_size", "num_train"}  # which the full script works out
    runs.parse_args(SCRIPTS[stage].preset_args, toy.small_flags(stage, "run"))


def test_three_copies_train_both_stages_on_two_processes(toy, tmp_path):
    for stage in SMALL:
        shutil.copy(PACKAGE / f"train_{stage}.py", tmp_path)
    output = run_python([tmp_path / "train_both.py", *toy.small_flags("both", ..., track=True)], processes=2)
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
    lm, _ = small_policy.load_model(AutoModelForCausalLM, folder, small_policy.Task())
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
    ids, task = tokenizer("a sea. oboe", return_tensors="pt").input_ids, small_policy.Task(truncate_token=None)
    expected = stock(ids).logits[:, 0].detach() + stock.config.score_offset
    ours = small_policy.load_reward_model(str(folder), AutoTokenizer.from_pretrained(toy.model), task)
    ids = ids.to(ours.device)
    torch.testing.assert_close(small_policy.score_responses(ours, ids[:, :4], ids[:, 4:], task, 1).cpu(), expected)


def test_an_entropy_bonus_of_one_line_raises_the_entropy(toy, tmp_path):
    line = "        loss = pg_loss + ppo.vf_coef * vf_loss\n"
    (tmp_path / "bonus.py").write_text(SOURCES["policy"].replace(line, line + "        loss -= entropies.mean()\n"))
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
    for n, source in enumerate([toy.labels, "ids.json", "windows [1].jsonl"]):
        toy.train_small("reward", f"run{n}", label_dataset=source)
        torch.testing.assert_close(weights(f"run{n}/reward"), weights("run0/reward"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reward__label_dataset": "nothing.jsonl"}, "no such"),
        ({"reward__label_dataset": "pairs.jsonl"}, r"has \['chosen', 'rejected'\], not \['query', 'sample0'"),
        ({"reward__label_dataset": "from_one.jsonl"}, "label 1: best is 4"),
        ({"reward__label_dataset": "broken.json"}, "could not read broken.json"),
        ({"reward__labels__num_train": 48}, "has 44 labels"),
        ({"reward__labels__num_train": 41}, "multiple of --batch-size"),
        ({"task__query_dataset": "pairs.jsonl"}, "needs a field `text`"),
        ({"task__start_text": "\n"}, "gives a query"),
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
    if "base_model" in changes:
        make_model(tmp_path / "capped", "gemma2", head_dim=8)
    with pytest.raises(SystemExit, match=words):
        toy.train_small("both", "run", **changes)
    assert not Path("run").exists()


def test_no_run_is_written_over(toy):
    toy.train_small("both", "run")
    before = snapshot("run")
    for stage in SMALL:
        with pytest.raises(SystemExit, match="holds a run already"):
            toy.train_small(stage, "run")
    assert snapshot("run") == before


def test_a_reward_model_that_reads_chats_is_refused(toy, tmp_path):
    tokenizer = char_tokenizer(LETTERS, "<|endoftext|>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}.{% endfor %}"
    chat = toy.train(
        "reward", "chat", base_model=make_model(tmp_path / "base", tokenizer=tokenizer), task__chat_template="on"
    )
    with pytest.raises(SystemExit, match="reads chats"):
        toy.train_small("policy", "run", rewards__trained_model=chat)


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
    with pytest.raises(UserError) as refusal:
        report.published_reference("sentiment", [reported.read_run(tmp_path / "run")])
    differences = re.findall(r"--[\w.-]+", str(refusal.value))
    assert set(differences) == {"--base-model", "--task.truncate-token"}  # the tiny model's id of the full stop
