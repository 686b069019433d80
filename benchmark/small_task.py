"""A task with the shape of the paper's, small enough to run a few hundred times on a laptop.

    python benchmark/small_task.py --books FOLDER_OF_NOVELS

It trains a tokenizer and a small GPT-2 on the books, and lets a planted rule label that model's samples. The flags
that train on the result are written to flags.txt, for ablate.py and compare_methods.py.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import tyro
from first_update import sentences
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lm_human_preference_details import data, models, runs
from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras import sample
from lm_human_preference_details.extras import train_sft_accelerate as sft
from lm_human_preference_details.extras.reading.candidates import Candidates
from lm_human_preference_details.messages import plain_errors, say
from lm_human_preference_details.runs.export import write_model

NUM_LABELS, FULL_STOP = 2304, " ."  # the books are spelled as BookCorpus is
TASK = ppo.Task(query_length=8, response_length=10, truncate_after=4)
FLAGS = """--base-model {folder}/sft/model --task.query-dataset {folder}/queries.jsonl
--task.query-length {task.query_length} --task.response-length {task.response_length}
--task.truncate-token {task.truncate_token} --task.truncate-after {task.truncate_after}
--reward.label-dataset {folder}/labels.jsonl --reward.labels.max-train 2048 --reward.batch-size 16
--reward.lr 2e-3 --reward.normalize-samples 64 --reward.rollout-batch-size 128
--policy.ppo.total-episodes 9600 --policy.ppo.batch-size 64 --policy.ppo.num-shards 4 --policy.ppo.lr 7e-4
--policy.rewards.kl-horizon 1000 --policy.eval-dataset {folder}/held_out.jsonl
"""


@dataclass
class Args:
    """Make the small task."""

    books: str
    """a text file, or a folder of them"""
    output: Path = Path("runs/small_task")


def alliteration(queries: list[str], responses: list[str]) -> list[float]:
    """The true reward: how many different words begin with s. Saying one of them twice earns nothing."""
    return [len(set(re.findall(r"(?<= )s[a-z]+", response))) for response in responses]


def pretrain(texts: list[str], folder: Path) -> Path:
    if not (folder / "untrained").exists():
        backend = ByteLevelBPETokenizer()
        backend.train_from_iterator(texts, 512, show_progress=False, special_tokens=["<|endoftext|>"])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<|endoftext|>")
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=512, n_positions=32, n_embd=48, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        write_model(folder / "untrained", GPT2LMHeadModel(config), tokenizer)
    words = " ".join(texts).split()
    passages = [" ".join(words[start : start + 16]) for start in range(0, len(words), 16)]
    options = sft.Args(base_model=str(folder / "untrained"), run_dir=str(folder), max_length=32, batch_size=32, lr=5e-3)
    return sft.train(replace(options, dataset=passages, special_tokens=False, query_keep="start"))  # type: ignore


def write_queries(texts: list[str], folder: Path) -> None:
    """The first few words of sentences."""
    rng = random.Random(0)
    openings = list(dict.fromkeys(" ".join(text.split()[: rng.randint(2, 4)]) for text in texts))
    rng.shuffle(openings)
    for name, part in (("held_out.jsonl", openings[:1024]), ("queries.jsonl", openings[1024:6024])):
        if not (folder / name).exists():
            runs.write_records(str(folder / name), ({"query": x} for x in part))


def make_labels(options: sample.Args) -> Iterator[dict[str, Any]]:
    """Samples that never end are labelled too, or so small a reward model may rank any full stop below -1."""
    stream = sample.open_queries(options, (accelerator := runs.connect()).device)
    lm, tokenizer = ppo.load_model(AutoModelForCausalLM, options.base_model, accelerator), stream.texts.tokenizer
    queries, contexts = stream.take(NUM_LABELS)
    drawn = sample.continue_queries(lm, contexts, 4, [("label", n) for n in range(NUM_LABELS)], options)
    responses = data.decode(tokenizer, ppo.truncate_responses(drawn, options.task)[0])
    for n, query in enumerate(data.decode(tokenizer, queries)):
        rewards = alliteration([query] * 4, samples := responses[4 * n : 4 * n + 4])
        yield Candidates(query, samples).fields() | {"best": [i for i in range(4) if rewards[i] == max(rewards)]}


def main(args: Args) -> None:
    texts, folder = sentences(args.books, None, 64).rows, args.output
    folder.mkdir(parents=True, exist_ok=True)
    model = str(pretrain(texts, folder))
    write_queries(texts, folder)
    full_stop = data.token_id(models.load_tokenizer(model), FULL_STOP)
    task = replace(TASK, query_dataset=str(folder / "queries.jsonl"), truncate_token=full_stop)
    if not (folder / "labels.jsonl").exists():
        labels = make_labels(sample.Args(base_model=model, task=task, batch_size=768))
        runs.write_records(str(folder / "labels.jsonl"), labels)
    (folder / "flags.txt").write_text(FLAGS.format(folder=folder, task=task))
    say(f"Wrote {folder / 'flags.txt'}")


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
