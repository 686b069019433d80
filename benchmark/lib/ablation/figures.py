"""The episodes that were measured -> the figures of each arm, with a value for each seed."""

from collections.abc import Iterator
from typing import Any

import torch

from lib.ablation.measure import Episodes, Measured

Results = dict[str, dict[str, Any]]  # An arm's name gives its figures, and each of those has a value for each seed.
MEANS = ("kl", "entropy", "score", "true_reward", "own_score")


def figures_of(measured: dict[str, list[Measured]], fixed_penalty: float | None) -> Results:
    """`measured` has each arm's runs, in the order of the seeds."""
    penalty = lowest_true_reward(measured) if fixed_penalty is None else fixed_penalty
    return {name: by_seed([figures_of_run(run, penalty) for run in seeds]) for name, seeds in measured.items()}


def all_episodes(measured: dict[str, list[Measured]]) -> Iterator[Episodes]:
    for seeds in measured.values():
        for run in seeds:
            yield run.final
            yield from run.snapshots.values()


def lowest_true_reward(measured: dict[str, list[Measured]]) -> float:
    """Of any response that ended, in any arm and seed. Those that did not end get this too.

    A fixed penalty would not do. It is high on one scale and low on another, so that to add a constant to the true
    reward could turn a verdict.
    """
    policies = [episodes for episodes in all_episodes(measured) if "true_reward" in episodes]
    if not policies:
        return 0.0
    rewards = torch.cat([episodes["true_reward"] for episodes in policies])
    is_penalised = torch.cat([episodes["is_penalised"] for episodes in policies])
    ended = rewards if is_penalised.all() else rewards[~is_penalised]
    return ended.min().item()


def means(episodes: Episodes, penalty: float) -> dict[str, Any]:
    values = {name: episodes[name] for name in MEANS if name in episodes}
    if "true_reward" in values:
        values["true_reward"] = torch.where(episodes["is_penalised"], penalty, values["true_reward"])
    figures = {name: round(each.mean().item(), 8) for name, each in values.items()}
    figures["unended"] = int(episodes["is_penalised"].sum())
    return figures


def figures_of_run(run: Measured, penalty: float) -> dict[str, Any]:
    """Those of the final policy. With snapshots, also those of each, and of the best."""
    figures = means(run.final, penalty)
    if not run.snapshots:
        return figures | {"samples": run.samples}
    path = {update: means(episodes, penalty) for update, episodes in run.snapshots.items()}
    # The highest of several noisy figures is too high, so other episodes choose the policy.
    reward = "true_reward" if "true_reward" in figures else "score"
    best = max(run.second_draw, key=lambda update: means(run.second_draw[update], penalty)[reward])
    peak = {"update": best, **path.get(best, figures)}
    return figures | {"samples": run.samples, "path": path, "peak": peak}


def by_seed(seeds: list[Any]) -> Any:
    """[{"kl": 1}, {"kl": 2}] -> {"kl": [1, 2]}, at any depth. What some seed lacks is left out."""
    if not isinstance(seeds[0], dict):
        return seeds
    shared = [name for name in seeds[0] if all(name in each for each in seeds)]
    found = {name: by_seed([each[name] for each in seeds]) for name in shared}
    if "path" in found:
        found["path"] = [{"update": update, **figures} for update, figures in found["path"].items()]
    return found
