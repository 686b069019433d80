"""Our numbers against those recorded from OpenAI's TensorFlow code. See parity/README.md."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import replay
import torch
from lib.grading.cases import Case, prepare
from processes import run_python
from toys import CPU, ROOT, policy, small_policy, write_jsonl
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from lm_human_preference_details.lib import data, runs

FOLDER = Path(os.environ.get("PARITY_CASES") or ROOT / "tests/parity").resolve()
CASES = [Case(path.parent) for path in sorted(FOLDER.glob("*/case.json"))]


def cases(*kinds, ranks=1):
    chosen = [case for case in CASES if case.json["kind"] in kinds and case.json.get("world_size", 1) >= ranks]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.path.name)


def real_tokens(rows, padding):
    return [[token for token in row if token != padding] for row in rows]


def test_every_folder_is_a_case_that_is_replayed():
    assert CASES and [case.path for case in CASES] == sorted(path for path in FOLDER.iterdir() if path.is_dir())
    assert {case.json["kind"] for case in CASES} <= {"reward", "ppo", "queries", "logprobs"}


@cases("reward", "ppo")
def test_one_process(case, tmp_path):
    prepare(case, tmp_path)
    replay.replay(case, tmp_path)


@cases("reward", "ppo", ranks=2)
def test_a_process_for_each_rank(case, tmp_path):
    if 0 < torch.cuda.device_count() < case.json["world_size"]:
        pytest.skip("it needs a GPU for each rank")
    prepare(case, tmp_path)
    output = run_python([replay.__file__, case.path, tmp_path], processes=case.json["world_size"])
    assert f"on {case.json['world_size']} processes" in output


@cases("queries")
def test_queries(case, tmp_path, gpt2_tokenizer, monkeypatch):
    assert data.encode(gpt2_tokenizer, case.json["texts"]) == case.json["tokens"]
    source = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in case.json["texts"]])
    monkeypatch.setattr(policy, "shuffled", lambda n, *key: np.arange(n))
    for setting in case.json["settings"].values():
        names = ("query_length", "start_text", "end_text", "query_prefix", "query_suffix")
        task = policy.Task(**{name: setting[name] for name in names})
        stream = policy.QueryStream(data.load_texts(str(source), gpt2_tokenizer, task.query_length), task, CPU)
        assert (stream.start_token, stream.end_token) == (setting["start_token"], setting["end_token"])
        assert (stream.prefix, stream.suffix) == (setting["query_prefix_tokens"], setting["query_suffix_tokens"])
        expected = real_tokens([query or [] for query in setting["queries"]], case.padding)
        assert [stream.query_at(position) for position in range(len(expected))] == expected

        contexts = real_tokens(filter(None, setting["contexts"]), case.padding)
        assert real_tokens(stream.next_batch(len(contexts))[1].tolist(), policy.PAD) == contexts
        stream.position = 0
        for batches in zip(*setting.get("two_rank_batches", []), strict=True):
            queries, _, _ = stream.next_batch(sum(map(len, batches)))
            for rank, batch in enumerate(batches):
                assert real_tokens(queries[rank::2].tolist(), policy.PAD) == real_tokens(batch, case.padding)


@cases("logprobs")
@torch.no_grad()
def test_real_model(case):
    with open(cached_file(case.json["model"], "model.safetensors"), "rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == case.json["model_safetensors_sha256"]
    lm = policy.load_model(AutoModelForCausalLM, case.json["model"], runs.connect())
    contexts = policy.pad_left(real_tokens(case.json["queries"], case.padding), lm.device)
    responses, temperature = torch.tensor(case.json["responses"], device=lm.device), case.json["temperature"]

    logprobs, distributions, _ = policy.read_responses(lm, contexts, responses, temperature)
    case.check("logprobs", logprobs, case.json["logprobs"], "outputs")
    case.check("entropies", -(distributions.exp() * distributions).sum(-1), case.json["entropies"], "outputs")

    noise = replay.noise_that_draws(case.json["responses"], policy.gumbel_noise(lm, *responses.shape))
    sampled, logprobs, _ = policy.sample_responses(lm, contexts, noise, temperature)
    case.check("responses", sampled, responses)
    case.check("sampling_logprobs", logprobs, case.json["sampling_logprobs"], "outputs")


SMALL_CASES = [
    case
    for case in CASES
    if case.json["kind"] == "ppo" or (case.json["kind"] == "reward" and "best_of" in case.hparams["labels"]["type"])
]


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.path.name)
def test_small_scripts(case, tmp_path):
    """A process for each of the recording's ranks."""
    if (ranks := case.json["world_size"]) > torch.cuda.device_count() > 0:
        pytest.skip("it needs a GPU for each rank")
    prepare(case, tmp_path)
    if ranks == 1:
        replay.replay_small(case, tmp_path)
    else:
        assert f"Training on {ranks} x" in run_python([replay.__file__, case.path, tmp_path, "small"], processes=ranks)


@cases("queries")
def test_small_queries(case, tmp_path, gpt2_tokenizer, monkeypatch):
    runs.connect()
    assert [small_policy.encode(gpt2_tokenizer, text) for text in case.json["texts"]] == case.json["tokens"]
    source = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in case.json["texts"]])
    monkeypatch.setattr(torch, "randperm", lambda n, **_: torch.arange(n))
    for setting in case.json["settings"].values():
        names = ("query_length", "start_text", "end_text", "query_prefix", "query_suffix")
        task = small_policy.Task(str(source), shuffle=False, **{name: setting[name] for name in names})
        expected = [real_tokens(filter(None, setting[name]), case.padding) for name in ("queries", "contexts")]
        stream = small_policy.query_stream(task, gpt2_tokenizer)
        for _ in range(2):  # the stream repeats
            batch = small_policy.next_batch(stream, len(expected[0]), task, gpt2_tokenizer)
            assert [real_tokens(rows.tolist(), small_policy.PAD) for rows in batch] == expected
        for rank, batches in enumerate(setting.get("two_rank_batches", [])):
            with monkeypatch.context() as patch:
                for name, value in {"process_index": rank, "num_processes": 2}.items():
                    patch.setitem(vars(small_policy.PartialState()), name, value)
                stream = small_policy.query_stream(task, gpt2_tokenizer)
                for batch in batches:
                    queries, _ = small_policy.next_batch(stream, 2 * len(batch), task, gpt2_tokenizer)
                    assert real_tokens(queries.tolist(), small_policy.PAD) == real_tokens(batch, case.padding)


@cases("logprobs")
@torch.no_grad()
def test_small_real_model(case, monkeypatch):
    runs.connect()
    lm = small_policy.load_model(AutoModelForCausalLM, case.json["model"])
    contexts = small_policy.pad_left(real_tokens(case.json["queries"], case.padding))
    responses, temperature = torch.tensor(case.json["responses"], device=lm.device), case.json["temperature"]
    logprobs, entropies, _ = small_policy.Policy(lm, temperature)(contexts, responses)
    case.check("logprobs", logprobs, case.json["logprobs"], "outputs")
    case.check("entropies", entropies, case.json["entropies"], "outputs")

    drawn = []

    def draw_recorded(probabilities, _):
        drawn.append(probabilities.gather(1, token := responses[:, len(drawn), None]).log())
        return token

    monkeypatch.setattr(torch, "multinomial", draw_recorded)
    case.check("responses", small_policy.sample_responses(lm, contexts, responses.shape[1], temperature), responses)
    case.check("sampling_logprobs", torch.cat(drawn, 1), case.json["sampling_logprobs"], "outputs")
