"""How the readers' time and memory grow with the input, on generated files.

python benchmark/data_scale.py
"""

import json
import multiprocessing
import os
import random
import tempfile
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from lib.timing.workload import peak_bytes

from lm_human_preference_details import data, models
from lm_human_preference_details.data import labels_fingerprint as fingerprint


def write_labels(path: Path, count: int) -> None:
    """OpenAI's layout and sizes, as one JSON array."""
    rng = random.Random(0)
    lengths = {"query": 64, **{f"sample{n}": 24 for n in range(4)}}
    some = [{name: rng.choices(range(50257), k=k) for name, k in lengths.items()} | {"best": 0} for _ in range(1000)]
    path.write_text("[" + ", ".join([json.dumps(some)[1:-1]] * (count // 1000)) + "]")


def write_prose(path: Path, size: int) -> None:
    sentence = "The ferry that should have left at dawn was still tied to the pier when the café opened. "
    block = (textwrap.fill(sentence * 4, 72) + "\n\n").encode() * 1000
    with path.open("wb") as file:
        file.writelines([block] * (size // len(block) + 1))


def read(path: Path) -> tuple[float, float]:
    """CPU seconds and added peak memory in GB, for all that a trainer does with a file before its first step."""
    tokenizer = models.load_tokenizer("openai-community/gpt2")
    start, before = time.process_time(), peak_bytes()
    if path.suffix == ".json":
        fingerprint(data.tokenize_labels(data.read_labels(str(path)), tokenizer, 64, 24))
    else:
        data.load_texts(str(path), tokenizer, 64).fingerprint()
    return time.process_time() - start, (peak_bytes() - before) / 1e9


def main() -> None:
    for write, name, sizes in (
        (write_labels, "labels.json", (60_000, 600_000)),
        (write_prose, "book.txt", (10**8, 10**9)),
    ):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, name)
                write(path, size)
                os.environ["XDG_CACHE_HOME"] = folder  # a large text is copied there
                with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                    seconds, memory = pool.submit(read, path).result()
                print(f"{name} of {size:,}: {path.stat().st_size / 1e9:.2f} GB, {seconds:.0f} s, +{memory:.2f} GB")


if __name__ == "__main__":
    main()
