"""A run recorded from OpenAI's code (tests/parity/README.md): its numbers, its tolerances, and its inputs as files."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel, PreTrainedTokenizerFast

__all__ = ["RECORDINGS", "Case", "Mismatch", "char_tokenizer", "prepare", "task_options", "whole_batch", "write_jsonl"]

RECORDINGS = Path(__file__).parents[3] / "tests/parity"
HEADS = ("value_head", "reward_head", "reward_gain", "reward_bias")


class Mismatch(AssertionError):
    """A number is not the expected one."""


def compare(what: str, actual: Any, expected: Any, allowed: Any) -> None:
    got, wanted = (np.asarray(x.detach().cpu() if torch.is_tensor(x) else x, dtype=float) for x in (actual, expected))
    if got.shape != wanted.shape:
        raise Mismatch(f"{what}: expected shape {wanted.shape}, got {got.shape}")
    wrong = ~((abs(got - wanted) <= allowed) | np.isnan(got) & np.isnan(wanted))
    if wrong.any():
        first = np.unravel_index(wrong.argmax(), got.shape)
        place = f" at {[int(n) for n in first]} (the first of {wrong.sum()} in {wrong.size})" if got.ndim else ""
        raise Mismatch(f"{what}{place}: expected {wanted[first]:.6g}, got {got[first]:.6g}")


class Case:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.json = json.loads((self.path / "case.json").read_text())
        self.hparams = self.json.get("hparams")
        self.padding = self.json["padding_token"]

    @property
    def rollouts(self) -> list[dict[str, Any]]:
        """PPO's updates, or the reward model's normalisations."""
        return self.json.get("updates") or [*filter(None, map(self.json.get, ("normalize_before", "normalize_after")))]

    def weights(self, name: str) -> dict[str, torch.Tensor]:
        return load_file(self.path / f"{name}.safetensors")

    def text(self, ids: Iterable[int]) -> str:
        return "".join(chr(0x4E00 + id) for id in ids if id != self.padding)

    def check(self, what: str, actual: Any, expected: Any, kind: str | None = None) -> None:
        """Within the case's tolerance of that kind; with no kind, exactly."""
        size = abs(np.asarray(expected.cpu() if torch.is_tensor(expected) else expected, dtype=float))
        scale = {"stats": np.maximum(1, size), "schedule": size}.get(kind or "", 1)
        compare(what, actual, expected, self.json["tolerances"][kind] * scale if kind else 0)

    def check_stats(self, what: str, actual: dict[str, Any], expected: dict[str, Any]) -> None:
        for name, value in expected.items():
            if name not in actual:
                raise Mismatch(f"{what}: {name} is not logged")
            self.check(f"{what} {name}", actual[name], value, None if name.startswith("elapsed/") else "stats")

    def check_weights(self, actual: dict[str, torch.Tensor], noisy: Collection[str] = ()) -> None:
        expected = self.weights("final")
        if actual.keys() != expected.keys():
            raise Mismatch(f"the final weights differ in their names: {sorted(actual.keys() ^ expected.keys())}")
        for name, tensor in expected.items():
            if name.endswith("attn.c_attn.bias"):
                for part, kind in enumerate(("weights", "noise_weights", "weights")):
                    self.check(f"the final {name}", actual[name].chunk(3)[part], tensor.chunk(3)[part], kind)
            else:
                kind = "stats" if name in HEADS else "noise_weights" if name in noisy else "weights"
                self.check(f"the final {name}", actual[name], tensor, kind)


def whole_batch(ranks: list[dict[str, Any]], name: str) -> list[Any]:
    """Rank r has rows r, r + W, r + 2W, ..."""
    return [row for rows in zip(*(rank[name] for rank in ranks), strict=True) for row in rows]


def char_tokenizer(characters: Iterable[str], eos: str | None = None) -> PreTrainedTokenizerFast:
    """One token for each character."""
    vocabulary = {token: index for index, token in enumerate([*characters, *filter(None, [eos])])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos)


def write_jsonl(path: Path, records: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def prepare(case: Case, folder: Path) -> None:
    """Write the case's weights, queries and labels as the files that a user would give."""
    config = GPT2Config.from_pretrained(case.path)
    tokenizer = char_tokenizer(case.text(range(config.vocab_size)))

    def save(model: Any, weights: dict[str, torch.Tensor], name: str) -> None:
        model.transformer.load_state_dict({key: x for key, x in weights.items() if not key.startswith(HEADS)})
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    save(GPT2LMHeadModel(config), case.weights("initial"), "base")
    if case.json["kind"] == "ppo":
        frozen = case.weights("reward_model")
        offset = frozen["reward_gain"] * frozen["reward_head.bias"] + frozen["reward_bias"]
        config.update({"num_labels": 1, "score_offset": offset.item()})
        classifier = GPT2ForSequenceClassification(config)
        classifier.score.weight.data = frozen["reward_gain"] * frozen["reward_head.weight"]
        save(classifier, frozen, "reward_model")
    else:
        labels = ({k: case.text(v) if isinstance(v, list) else v for k, v in x.items()} for x in case.json["labels"])
        write_jsonl(folder / "labels.jsonl", labels)
    queries = [query for rollout in case.rollouts for query in whole_batch(rollout["ranks"], "queries")]
    write_jsonl(folder / "queries.jsonl", [{"text": case.text(query)} for query in queries])


def task_options(case: Case, folder: Path) -> dict[str, Any]:
    """The fields of a trainer's Task."""
    recorded = dict(case.hparams["task"])
    affixes = {name: case.text(recorded.pop(f"{name}_tokens")) for name in ("query_prefix", "query_suffix")}
    temperature = recorded.pop("policy")["temperature"]
    return {"query_dataset": str(folder / "queries.jsonl"), "temperature": temperature, **affixes, **recorded}
