"""The paper's sentiment run with GPT-2 124M, on data that anyone can get, for the report to draw over OpenAI's curves.

    python benchmark/figures/gpt2_start.py --train-pairs util_train.csv --test-pairs util_test.csv --books NOVELS

Every hyperparameter is the preset's, the million episodes too, and the run stops after --updates of them. The same
command continues it. With --updates 1954 it is the whole run; start that with `accelerate launch`.

The labels are the utilitarianism pairs of ETHICS (Hendrycks et al. 2021, github.com/hendrycks/ethics): two columns
and no header, with the scene that crowd workers found the more pleasant first. The queries are the books' sentences,
less some that RUN/data/unseen.jsonl keeps for sample.py.
"""

import csv
import io
import json
import random
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lm_human_preference_details import train_both_accelerate as both
from lm_human_preference_details.lib import data, models, runs
from lm_human_preference_details.lib.data.books import SENTENCE_END
from lm_human_preference_details.lib.data.charsets import read_text
from lm_human_preference_details.lib.messages import UserError, is_main_process, say

NUM_TRAIN = 4992
NUM_TEST = 2000
NUM_UNSEEN = 512


@dataclass
class Args:
    """Train both stages on stand-in data, and stop early."""

    train_pairs: Path
    """ETHICS's util_train.csv"""
    test_pairs: Path
    """ETHICS's util_test.csv"""
    books: str
    """a novel as a text file, or a folder of them"""
    updates: int = 41
    """stop after this many of PPO's 1,954 updates"""
    run_dir: Path = Path("runs/gpt2_start")
    base_model: str = "openai-community/gpt2"
    micro_batch_size: int | None = None
    """episodes that a process holds in memory at once; None: what suits the device"""
    save_interval: int = 1
    """updates between checkpoints"""
    publish: Path | None = None
    """at the end, copy the run's settings and metrics here: no weights, no data and no paths"""


def read_pairs(path: Path) -> list[list[str]]:
    rows = [row for row in csv.reader(io.StringIO(read_text(path))) if any(row)]
    if wrong := [row for row in rows if len(row) != 2]:
        raise UserError(f"{path} must have two texts in each row, with a comma between them; found {wrong[0]}.")
    return rows


def choose_labels(train: list[list[str]], test: list[list[str]]) -> list[dict[str, str]]:
    """Those to train on, then those to test on. No text is in both."""
    in_test = {text.strip() for pair in test for text in pair}
    train = [pair for pair in train if in_test.isdisjoint(text.strip() for text in pair)]
    if len(train) < NUM_TRAIN or len(test) < NUM_TEST:
        raise UserError(
            f"{NUM_TRAIN:,} training pairs that share no text with the test pairs are needed, and {NUM_TEST:,} test "
            f"pairs. There are {len(train):,} and {len(test):,}."
        )
    rng = random.Random(0)
    return [{"chosen": a, "rejected": b} for a, b in rng.sample(train, NUM_TRAIN) + rng.sample(test, NUM_TEST)]


def as_in_bookcorpus(sentence: str) -> str:
    """Lower case, with punctuation and contractions split off:  `` i do n't know , '' she said ."""
    text = re.sub(r'“|(?<!\S)"', " `` ", sentence.lower().replace("’", "'"))
    text = re.sub(r"""n't\b|'(s|m|d|re|ve|ll)\b|--|[.,;:!?()—]""", r" \g<0> ", text)
    return " ".join(re.sub('[”"]', " '' ", text).split())


def sentences(books: str, tokenizer: Any, length: int) -> list[str]:
    passages = data.load_texts(books, tokenizer, length).rows
    split = (SENTENCE_END.sub(lambda end: end[0] + "\n", passage).split("\n") for passage in passages)
    return [as_in_bookcorpus(line) for lines in split for line in lines if line.strip()]


def prepare(args: Args, folder: Path) -> None:
    """Written anew each time, so that the trainers notice if the user's files have changed."""
    labels = choose_labels(read_pairs(args.train_pairs), read_pairs(args.test_pairs))
    texts = sentences(args.books, models.load_tokenizer(args.base_model), both.Args().task.query_length)
    unseen = set(random.Random(0).sample(sorted(set(texts)), min(NUM_UNSEEN, len(set(texts)) // 2)))
    queries = [{"text": text} for text in texts if text not in unseen]
    files = {"labels": labels, "queries": queries, "unseen": [{"text": text} for text in sorted(unseen)]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


class Stopped(Exception):
    """The last update that was asked for is over."""


def stopping_after(updates: int) -> type[runs.Run]:
    class StoppingRun(runs.Run):
        def steps(self, total: int) -> Iterator[int]:
            for step in super().steps(total):
                if self.stage == "policy" and step >= updates:
                    self.step = step - 1
                    lm: Any = self.model.lm
                    tokenizer = models.load_tokenizer(self.args.base_model)
                    runs.save_snapshot(self, lm, tokenizer, self.args.task.temperature)
                    say(f"Stopped after {step} updates. The policy is in {self.dir}/snapshots/update-{step}")
                    raise Stopped
                yield step

    return StoppingRun


def publish(run_dir: Path, folder: Path) -> None:
    for stage in ("reward", "policy"):
        (folder / stage).mkdir(parents=True, exist_ok=True)
        config = (run_dir / stage / "config.json").read_text()
        for place in (run_dir.resolve(), Path.cwd()):
            config = config.replace(f"{place}/", "")
        (folder / stage / "config.json").write_text(config)
        shutil.copy(run_dir / stage / "metrics.jsonl", folder / stage)


def main(args: Args) -> None:
    runs.connect()
    folder = args.run_dir / "data"
    runs.on_main(lambda: prepare(args, folder))
    run: Any = both.preset_args("sentiment")
    run.base_model = args.base_model
    run.run_dir = str(args.run_dir)
    run.reward.label_dataset = str(folder / "labels.jsonl")
    run.task.query_dataset = str(folder / "queries.jsonl")
    run.reward.micro_batch_size = run.policy.ppo.micro_batch_size = args.micro_batch_size
    run.policy.save_interval = args.save_interval
    with patch.object(runs, "Run", stopping_after(args.updates)), suppress(Stopped):
        both.train(run)
    if args.publish and is_main_process():
        publish(args.run_dir, args.publish)


if __name__ == "__main__":
    runs.main(main, Args)
