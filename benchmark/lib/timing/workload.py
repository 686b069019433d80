"""The models and tokens that every contestant of speed.py gets, and the stopwatch that times them."""

import math
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lm_human_preference_details.lib import models
from lm_human_preference_details.lib.runs.export import write_model, write_reward_model

RESPONSE_LENGTH = 24
END_OF_TEXT = 50256


@dataclass
class Workload:
    folder: Path
    batch_size: int
    micro_batch_size: int
    num_labels: int
    repeats: int
    bf16: bool
    tf32: bool
    compile: bool
    epochs: int = 4
    num_samples: int = 4
    response_length: int = RESPONSE_LENGTH  # of our PPO alone
    replies_end: bool = False

    def reply_lengths(self) -> list[int]:
        """As if each token had the same chance to be the last: a quarter of the limit on average, and a few long."""
        B = self.batch_size
        R = self.response_length
        return [min(R, math.ceil(-R / 4 * math.log((n + 0.5) / B))) for n in range(B)]

    def queries(self, count: int | None = None) -> list[list[int]]:
        """One batch, with lengths spread evenly from 36 to 64 tokens. Every step takes the same one."""
        count = count or self.batch_size
        rng = random.Random(0)
        queries = [rng.choices(range(END_OF_TEXT), k=36 + round(28 * i / max(1, count - 1))) for i in range(count)]
        return rng.sample(queries, count)

    def labels(self) -> list[tuple[list[int], list[list[int]]]]:
        """(query, samples), of which the first is the best."""
        rng = random.Random(1)
        return [
            (query, [rng.choices(range(END_OF_TEXT), k=RESPONSE_LENGTH) for _ in range(self.num_samples)])
            for query in self.queries(self.num_labels)
        ]


def as_text(tokens: Any) -> str:
    return "".join(chr(0x10000 + token) for token in tokens)


def write_models(folder: Path, random_weights: bool, num_layers: int) -> GPT2Config:
    """GPT-2 and a reward model, with one character for each token: lengths are exact, and no download is needed."""
    torch.manual_seed(0)
    lm: Any = (
        GPT2LMHeadModel(GPT2Config())
        if random_weights
        else models.load_pretrained(AutoModelForCausalLM, "openai-community/gpt2")
    )
    lm.transformer.h = lm.transformer.h[:num_layers]
    lm.config.n_layer = num_layers
    backend = Tokenizer(BPE({as_text([token]): token for token in range(lm.config.vocab_size)}, merges=[]))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=as_text([END_OF_TEXT]))
    write_model(folder / "base", lm, tokenizer)
    head = torch.randn(1, lm.config.n_embd) / lm.config.n_embd
    write_reward_model(folder / "reward", lm.transformer, head, tokenizer, {"score_offset": 0.0})
    return lm.config


class Finished(Exception):
    """The last timed step is over. What a trainer would do next, such as saving, is not part of a step."""


class Stopwatch:
    def __init__(self, workload: Workload) -> None:
        os.environ.update(ACCELERATE_MIXED_PRECISION="bf16" if workload.bf16 else "no", HF_HUB_DISABLE_TELEMETRY="1")
        torch.backends.cuda.matmul.allow_tf32 = workload.tf32
        self.repeats = workload.repeats
        self.laps: list[float] = []
        self.phases: Counter[str] = Counter()

    @staticmethod
    def now() -> float:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()

    def lap(self, *_: object, **__: object) -> None:
        """Call at the end of each step. The first, the warm-up, starts the clock."""
        self.laps.append(self.now())
        if len(self.laps) > self.repeats:
            raise Finished

    def time_phase(self, name: str, owner: Any, attribute: str) -> None:
        function = getattr(owner, attribute)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self.now()
            result = function(*args, **kwargs)
            self.phases[name] += self.now() - start if self.laps else 0  # type: ignore[assignment]
            return result

        setattr(owner, attribute, timed)

    def run(self, train: Callable[[], object]) -> dict[str, Any]:
        try:
            train()
        except Finished:
            steps = [end - start for start, end in zip(self.laps, self.laps[1:], strict=False)]
            phases = (
                {"phase_seconds": {name: total / len(steps) for name, total in self.phases.items()}}
                if self.phases
                else {}
            )
            return {"seconds": statistics.median(steps), "each_seconds": steps, "peak_gb": peak_bytes() / 1e9, **phases}
        raise RuntimeError("training ended before the last timed step")


def peak_bytes() -> int:
    """On a GPU, of its tensors; otherwise of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
