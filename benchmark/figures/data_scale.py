"""How the readers' time and memory grow with the input, on generated files.

python benchmark/figures/data_scale.py --labels 60000
python benchmark/figures/data_scale.py --megabytes 100
"""

import json
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for benchmark/lib
from lib.timing.workload import peak_bytes

from lm_human_preference_details.lib import data, models

SENTENCE = "The ferry that should have left at dawn was still tied to the pier when the café opened. "
PARAGRAPH = textwrap.fill(SENTENCE * 4, 72) + "\n\n"
SAMPLES = {f"sample{n}": [*range(1000, 1024)] for n in range(4)}
LABEL = json.dumps({"query": [*range(1000, 1064)], **SAMPLES, "best": 0}) + "\n"


def main(labels: int = 0, megabytes: int = 100) -> None:
    """Time all that a trainer does before its first step with so many of OpenAI's labels, or else with prose."""
    tokenizer = models.load_tokenizer("openai-community/gpt2")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # a large text is copied there
        path = Path(folder, "data")
        with path.open("w", encoding="utf-8") as file:
            file.writelines([LABEL] * labels or [PARAGRAPH] * (megabytes * 10**6 // len(PARAGRAPH)))
        start = time.process_time()
        before = peak_bytes()
        if labels:
            data.labels_fingerprint(data.tokenize_labels(data.read_labels(path), tokenizer, 64, 24))
        else:
            data.load_texts(path, tokenizer, 64).fingerprint()
        print(f"{time.process_time() - start:.0f} s of CPU, and {(peak_bytes() - before) / 1e9:.2f} GB more memory")


if __name__ == "__main__":
    tyro.cli(main)
