"""Each arm's figures -> its verdict against the base, as entries of ablation.json."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import t as student

from lib.ablation.arms import BASE
from lib.ablation.curve import NEAR, is_near
from lib.ablation.figures import Results

BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear difference"
OUT_OF_RANGE = "out of range"
UNTRAINED = "untrained"  # the name of the curve's first point
MOST_SEEDS = 200


def yardstick_of(results: Results) -> str:
    return "true_reward" if "true_reward" in results[BASE] else "score"


def gains(arm: dict[str, Any], curve: list[dict[str, Any]], reward: str) -> np.ndarray:
    """For each seed, the arm's reward less what the base reaches with as much KL.

    Reward grows about as the square root of KL (Gao et al. 2022), so the curve is interpolated on that scale.
    """
    found = []
    for seed, kl in enumerate(arm["kl"]):
        kls, rewards = np.array(sorted((point["kl"][seed], point[reward][seed]) for point in curve)).T
        found.append(arm[reward][seed] - np.interp(math.sqrt(max(0, kl)), np.sqrt(kls.clip(0)), rewards))
    return np.array(found)


def margin(deviation: float, seeds: int) -> float:
    """Half the width of the 95% interval of a mean."""
    return float(student.ppf(0.975, seeds - 1)) * deviation / math.sqrt(seeds)


def seeds_to_settle(mean: float, deviation: float) -> str:
    """Enough to find a true difference of the measured size four times in five."""
    for seeds in range(3, MOST_SEEDS + 1):
        if margin(deviation, seeds) + student.ppf(0.8, seeds - 1) * deviation / math.sqrt(seeds) < abs(mean):
            return f"about {seeds} seeds would settle a difference of this size"
    return f"it would take over {MOST_SEEDS} seeds to settle a difference this small"


def why_out_of_range(arm: dict[str, Any], curve: list[dict[str, Any]], seeds: Sequence[int]) -> str | None:
    reach = np.max([point["kl"] for point in curve], axis=0)
    for seed, kl, most in zip(seeds, arm["kl"], reach, strict=True):
        if not kl <= most:
            return f"seed {seed} has {kl:.2f} nats of KL, and in that seed the control reaches only {most:.2f}"
    if not any(is_near(np.mean(arm["kl"]), np.mean(point["kl"])) for point in curve):
        return f"no run of the control has ended within a factor of {NEAR} of its KL"
    return None


def interval_of(differences: np.ndarray) -> list[float] | None:
    """The 95% interval of their mean."""
    if len(differences) < 2:
        return None
    half = margin(differences.std(ddof=1), len(differences))
    return [float(differences.mean() - half), float(differences.mean() + half)]


def judge(arm: dict[str, Any], curve: list[dict[str, Any]], reward: str, seeds: Sequence[int]) -> dict[str, Any]:
    """The first point of the `curve` is the base."""
    if reason := why_out_of_range(arm, curve, seeds):
        return {"verdict": OUT_OF_RANGE, "difference": None, "interval": None, "note": reason}
    differences = gains(arm, curve, reward)
    interval = interval_of(differences)
    verdict = UNCLEAR
    note = ""
    if interval is None:
        note = "one seed gives no interval"
    elif interval[0] > 0:
        verdict = BETTER
    elif interval[1] < 0:
        verdict = WORSE
    elif arm["kl"] == curve[0]["kl"] and arm[reward] == curve[0][reward]:
        note = "its figures are the control's own, so the change never acts or has no effect"
    else:
        note = seeds_to_settle(differences.mean(), differences.std(ddof=1))
    return {"verdict": verdict, "difference": float(differences.mean()), "interval": interval, "note": note}


def judged(figures: Results, curve_names: list[str], has_penalty: bool, seeds: Sequence[int]) -> Results:
    """The untrained model and the base's runs at other KLs are no arms. They go into its entry, as its `curve`.

    A base that has no KL penalty to vary has no such runs, and its snapshots take their place.
    """
    base = figures[BASE]
    curve = {name: figures[name] for name in (UNTRAINED, *curve_names) if name in figures}
    arms = {name: arm for name, arm in figures.items() if name not in curve}
    if not has_penalty:
        curve |= {f"update-{point['update']}": point for point in base.get("path", [])}
    points = [base, *curve.values()]
    reward = yardstick_of(figures)
    results = {name: {"label": name} | arm | judge(arm, points, reward, seeds) for name, arm in arms.items()}
    results[BASE] |= {"note": "", "curve": curve, "has_penalty": has_penalty}
    return results


def sorted_arms(results: Results) -> list[str]:
    """Those that are out of range come first, and then the worst."""
    differences = {name: arm["difference"] for name, arm in results.items() if name != BASE}
    return sorted(differences, key=lambda name: -math.inf if differences[name] is None else differences[name])
