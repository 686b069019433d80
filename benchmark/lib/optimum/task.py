"""A task so small that every response can be listed, and with them the exact optimum of RLHF's objective.

Nothing here comes from a trainer: the probabilities and rewards are those of the stock models.
Shapes: X queries, Y = V ** R responses, R tokens in one, V tokens in the vocabulary.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

from lib.grading.cases import char_tokenizer, write_jsonl

LETTERS = "abcdef."
END = "$"
V = 8
R = 4
TEMPERATURE = 0.7
PENALTY = -1.0
STOP = LETTERS.index(".")
EOS = V - 1
RESPONSES = torch.tensor([*itertools.product(range(V), repeat=R)])  # (Y, R), in counting order
TEXTS = ("a.b", "bc.", "def.ab", "cafe.d")  # a query is a text up to its full stop
PREFIX = "f"
SUFFIX = "e"
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'user' %}a{{ m.content }}b{% else %}{{ m.content }}$c{% endif %}{% endfor %}"
)


def chosen(tables: list[Tensor]) -> Tensor:
    """From the log-probabilities of token t after each opening, (X, V ** t, V), to those of each response's tokens."""
    return torch.stack([x.flatten(1).repeat_interleave(V ** (R - 1 - t), 1) for t, x in enumerate(tables)], 2)


def kl(logprobs: Tensor, others: Tensor) -> float:
    """Between two distributions over responses (X, Y), as a mean over queries."""
    return torch.where(logprobs.isfinite(), logprobs.exp() * (logprobs - others), 0).sum(1).mean().item()


class Task:
    """The paper's kind of task, with trimmed queries, affixes, truncation and a penalty. Or a `chat`, which ends."""

    def __init__(self, folder: Path, chat: bool = False) -> None:
        self.folder = folder
        self.chat = chat
        self.tokenizer = char_tokenizer(LETTERS, END)
        self.tokenizer.chat_template = TEMPLATE if chat else None
        self.queries = [text[: text.index(".") + 1] for text in TEXTS]
        self.contexts = [f"a{PREFIX}{x}{SUFFIX}b" if chat else PREFIX + x + SUFFIX for x in self.queries]
        is_end = RESPONSES == EOS if chat else (RESPONSES == STOP) & (torch.arange(R) >= 1)
        self.ends = is_end.any(1)  # (Y,)
        self.is_read = is_end.cumsum(1) - is_end.long() == 0  # (Y, R)
        self.is_drawn = self.is_read if chat else torch.ones_like(self.is_read)
        self.is_listed = (self.is_drawn | (RESPONSES == 0)).all(1)  # one that ends early is counted once
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.base = GPT2LMHeadModel(self.config())
            self.reward_model = GPT2ForSequenceClassification(self.config())
        self.rho = self.logprobs(self.base)
        self.rewards = self.normalised_rewards()
        self.save()

    def config(self) -> Any:
        sizes: dict[str, Any] = {"vocab_size": V, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
        return GPT2Config(**sizes, initializer_range=0.1, bos_token_id=EOS, eos_token_id=EOS, id2label={0: "score"})

    @torch.no_grad()
    def tables(self, lm: Any, temperature: float = TEMPERATURE) -> list[Tensor]:
        """For each t, the log-probabilities of token t after every opening. (X, V ** t, V)"""
        openings = RESPONSES[::V, :-1]
        found = []
        for context in self.contexts:
            ids = torch.tensor(self.tokenizer.encode(context)).expand(len(openings), -1)
            found.append(
                (lm.eval()(torch.cat([ids, openings], 1)).logits[:, -R:].double() / temperature).log_softmax(2)
            )
        return [torch.stack(found)[:, :: V ** (R - 1 - t), t] for t in range(R)]

    def whole(self, tables: list[Tensor]) -> Tensor:
        """The log-probability of each response. (X, Y)"""
        return chosen(tables).where(self.is_drawn, 0).sum(2).where(self.is_listed, -torch.inf)

    def logprobs(self, lm: Any) -> Tensor:
        return self.whole(self.tables(lm))

    @torch.no_grad()
    def normalised_rewards(self) -> Tensor:
        """r(x, y), (X, Y), once the reward model has been scaled to give the base model's responses 0 +- 1."""
        model = self.reward_model.eval()
        found = []
        for query in self.queries:
            ids = torch.tensor(self.tokenizer.encode(f"a{query}b" if self.chat else query)).expand(len(RESPONSES), -1)
            tokens = torch.cat([ids, RESPONSES, RESPONSES[:, :1]], 1)
            last = ids.shape[1] + self.is_read.sum(1) - 1
            if self.chat:  # its template puts a letter after the end token
                tokens[range(len(tokens)), last := last + 1] = LETTERS.index("c")
            found.append(model.score(model.transformer(tokens)[0][range(len(tokens)), last]).squeeze(1).double())
        scores = torch.stack(found)
        weights = self.rho.exp() * self.ends
        mean = (scores * weights).sum() / weights.sum()
        std = (((scores - mean) ** 2 * weights).sum() / weights.sum()).sqrt()
        model.score.weight /= std.item()
        model.config.score_offset = (-mean / std).item()
        return ((scores - mean) / std).where(self.ends, PENALTY)

    def save(self) -> None:
        if self.chat:
            self.reward_model.config.text_format = {"chat": True, "special_tokens": True, "query_keep": "end"}
        for name, model in {"base": self.base, "reward_model": self.reward_model}.items():
            model.save_pretrained(self.folder / name)
            self.tokenizer.save_pretrained(self.folder / name)
        write_jsonl(self.folder / "queries.jsonl", ({"text": x} for x in (self.queries if self.chat else TEXTS)))

    def flags(self) -> list[str]:
        shared = f"query-length=10 response-length={R} query-prefix={PREFIX} query-suffix={SUFFIX}"
        own = "" if self.chat else f"end-text=. truncate-token={STOP} truncate-after=1"
        paths = {"base-model": "base", "task.query-dataset": "queries.jsonl", "rewards.trained-model": "reward_model"}
        flags = [f"--task.{flag}" for flag in f"{shared} {own}".split()]
        flags += [f"--{flag}={self.folder / name}" for flag, name in paths.items()]
        return ["--preset=custom", *flags] if self.chat else flags

    def optimum(self, beta: float, entropy_coef: float = 0.0, rho: Tensor | None = None) -> Tensor:
        """The policy with the most reward - beta * KL + entropy_coef * entropy. Without entropy: rho e^(r / beta)."""
        return ((beta * (self.rho if rho is None else rho) + self.rewards) / (beta + entropy_coef)).log_softmax(1)

    def point(self, logprobs: Tensor) -> tuple[float, float]:
        """A policy's KL from the base model, and its mean reward."""
        return kl(logprobs, self.rho), (logprobs.exp() * self.rewards).sum(1).mean().item()
