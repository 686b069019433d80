"""Where theory says that three mistakes lead. Each function gives the distance, in nats, of a policy from there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lib.optimum.task import TEMPERATURE, R, Task, V, kl

TOP_K = 4


def tables_of(logprobs: Tensor) -> list[Tensor]:
    """A distribution over responses (X, Y), token by token."""
    return [logprobs.view(len(logprobs), V**t, V, -1).logsumexp(3).log_softmax(2) for t in range(R)]


def temperature_left_out(task: Task, lm: Any, beta: float) -> float:
    """The penalty knows no temperature, so the logits go to the optimum of temperature 1. Sampling then sharpens it."""
    optimum = task.optimum(beta, rho=task.whole(task.tables(task.base, temperature=1)))
    return kl(task.logprobs(lm), task.whole([(x / TEMPERATURE).log_softmax(2) for x in tables_of(optimum)]))


def top_k(task: Task, lm: Any, beta: float) -> float:
    """Only what is sampled is learned from: among the responses that top-k can reach, the policy is the optimum."""
    reached = task.whole([x.where(x >= x.topk(TOP_K).values[..., -1:], -torch.inf) for x in task.tables(lm)])
    return kl(reached.log_softmax(1), task.optimum(beta).where(reached.isfinite(), -torch.inf).log_softmax(1))


def forward_kl_policy(task: Task, strength: float) -> Tensor:
    """At every opening, the most expected reward - strength * KL(rho, pi): pi = strength * rho / (level - Q)."""
    values = task.rewards
    tables = list[Tensor]()
    for rho in reversed(task.tables(task.base)):
        q = values.view(rho.shape)
        low = q.amax(2, keepdim=True)
        high = low + strength
        for _ in range(50):  # bisect for the level at which the probabilities add up to 1
            pi = strength * rho.exp() / ((level := (low + high) / 2) - q)
            is_low = pi.sum(2, keepdim=True) > 1
            low = level.where(is_low, low)
            high = high.where(is_low, level)
        tables.insert(0, pi.log().log_softmax(2))
        values = (tables[0].exp() * q).sum(2)
    return task.whole(tables)


def kl_in_the_loss(task: Task, lm: Any, beta: float) -> float:
    """The gradient of GRPO's penalty is that of KL(rho, pi), the other way round, at each token.

    Its strength is beta times a group's deviation, which moves with the policy. So that one number is fitted.
    """
    ours = task.logprobs(lm)
    return min(kl(ours, forward_kl_policy(task, beta * factor)) for factor in torch.logspace(-1, 1, 41).tolist())


PREDICTIONS: dict[str, Callable[[Task, Any, float], float]] = {
    "6": temperature_left_out,
    "7": top_k,
    "grpo": kl_in_the_loss,
}
