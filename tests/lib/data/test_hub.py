"""The real `datasets` and `huggingface_hub` against a stand-in hub. They read their settings on import, so each
test that needs them has an interpreter of its own."""

import json
import os
import random
import subprocess
import sys
from itertools import takewhile

import hub
import pyarrow.parquet
import pytest
import rehearsal
from toys import WORDS, curves, make_labels, make_model, write_jsonl

from lm_human_preference_details.lib import models

SENTENCE = "Mr. Brandt left the café before the rain came, and nobody on the quay saw which way he went. "
READ = """
import json, sys
from lm_human_preference_details.lib import data, messages
data.sources.PAPER_LABEL_HOST, found = sys.argv.pop(1), {}
for source in sys.argv[1:]:
    try:
        texts = data.load_texts(source, None, 64)
        found[source] = [len(texts), texts.cleaned([0])[0], texts.fingerprint()]
    except messages.UserError as error:
        found[source] = str(error)
print(json.dumps(found))
"""


def test_hub_data_sets_and_openai_s_labels_load_and_then_load_offline(tmp_path, server):
    for name, records in {
        "abisee/cnn_dailymail/main/3.0.0/train": [{"article": "(CNN) -- news", "highlights": "no"}],
        "some/books/main/train": [{"text": SENTENCE * 300, "title": "t"}],
        "some/pairs/main/train": [{"prompt": "seen", "chosen": "a", "rejected": "b"}],
        "some/pairs/main/test": [{"prompt": "unseen", "chosen": "a", "rejected": "b"}],
    }.items():
        path = hub.place(tmp_path, f"datasets/{name}.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    card = "---\nconfigs:\n- config_name: 3.0.0\n  data_files: 3.0.0/train.parquet\n---\n"
    hub.place(tmp_path, "datasets/abisee/cnn_dailymail/main/README.md").write_text(card)
    mirror = hub.place(tmp_path, "datasets/vwxyzjn/lm-human-preferences/main/sentiment/offline_5k.json")
    mirror.write_text(json.dumps(make_labels(3)))
    for task in ("sentiment", "descriptiveness"):
        hub.place(server.folder, f"{task}/offline_5k.json").write_text(json.dumps(make_labels(5)))
    expected = {"abisee/cnn_dailymail": [1, "news"], "some/books": [60], "some/pairs@test": [1, "unseen"]}
    expected |= {"sentiment/offline_5k.json": [3], "descriptiveness/offline_5k.json": [5]}

    def read(env):
        command = [sys.executable, "-c", READ, server.url, *expected, "nobody/nothing"]
        result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    with hub.serving(tmp_path) as stand_in:
        online = read(stand_in.env)
    offline = read(stand_in.env | {"HF_HUB_OFFLINE": "1"})
    for source, values in expected.items():
        assert online[source][: len(values)] == values and offline[source] == online[source], online[source]
    assert "hub data set" in online["nobody/nothing"] and "local copy" in offline["nobody/nothing"]
    assert server.requests == ["/descriptiveness/offline_5k.json"]  # OpenAI's address: only for what the mirror lacks


LOAD = """
import sys, time, transformers
from lm_human_preference_details.lib import data, messages, models
time.sleep = lambda seconds: None  # the libraries wait before they try again
loads = [
    lambda: data.load_texts("some/prompts", None, 8).source,
    lambda: models.load_base_model_parts("some/model")[0].name_or_path,
    lambda: models.load_pretrained(transformers.AutoModelForCausalLM, "some/model").name_or_path,
]
for run_dir in sys.stdin:
    data.hub.begin_run(run_dir)
    for load in loads:
        try:
            print(load())
        except messages.UserError as error:
            print(error)
    print("done", flush=True)
"""


def test_the_hub_is_asked_once_for_each_thing_and_its_limit_is_named(tmp_path):
    make_model(tmp_path / "models/some/model/main")
    write_jsonl(hub.place(tmp_path, "datasets/some/prompts/main/train.jsonl"), [{"prompt": "a"}])
    with hub.serving(tmp_path) as stand_in:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", LOAD], env=os.environ | stand_in.env, **pipes) as child:

            def load(run_dir):
                stand_in.requests.clear()
                print(run_dir, file=child.stdin, flush=True)
                return "".join(takewhile("done\n".__ne__, child.stdout))

            stand_in.is_limiting = True
            assert load("run").count("too many requests from here (429)") == 3
            stand_in.is_limiting = False
            assert load("run").endswith("some/model\n")
            calls = [request for request in stand_in.requests if "/api/models" in request]
            assert len(calls) == len(set(calls)) > 0
            assert load("run").endswith("some/model\n") and stand_in.requests == []
            assert load("another run") and stand_in.requests


def test_a_local_model_that_changes_is_read_anew(tmp_path):
    for layers in (1, 2):
        folder = str(make_model(tmp_path / "base", num_hidden_layers=layers))
        assert models.load_config(folder).num_hidden_layers == layers


@pytest.mark.slow
def test_the_main_command_through_a_kill_and_an_offline_restart(tmp_path):
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) + " ." for _ in range(500)]
    flags = ("--policy.ppo.total-episodes=3000", "--policy.save-interval=1")
    args = rehearsal.Args(tmp_path, rows=200_000, labels=100, processes=2, kill_after=2, flags=flags)
    before, after = rehearsal.rehearse(args, sentences)
    assert "Read 200,000 texts from bookcorpus/bookcorpus" in before and "2 processes, on cpu, in float32" in before
    assert "global batch 512" in after and "Continuing after step" in after
    assert [line["step"] for line in curves(tmp_path / "run/policy")] == list(range(6))
