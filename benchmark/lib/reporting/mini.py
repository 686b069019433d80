"""The rule for the mini task, where we have every seed of OpenAI's code. docs/benchmark.md gives it in words."""

import csv
import gzip
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

import numpy as np

from lib.reporting.curves import REFERENCE, Band, smooth
from lib.reporting.verdict import NOT_LOGGED, Phase, Verdict, t_limit

PHASES = (0, 0.1, 0.4, 1)  # their edges, as shares of a stage
FALSE_ALARMS = 0.04  # of a whole report, at most, if seeds vary normally
FLOOR = 0.01  # of a curve's range: smaller differences never count
UNFINISHED = "no run has finished its first phase"


@cache
def openai_curves() -> dict[str, np.ndarray]:
    """By metric, (seeds, steps)."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with gzip.open(REFERENCE / "openai_mini.csv.gz", "rt") as table:
        for row in sorted(csv.DictReader(table), key=lambda row: int(row["update"])):
            values[row["metric"]][row["seed"]].append(float(row["value"]))
    del values["train_reward/minibatch/error"]  # it is the loss again
    return {metric: np.array(list(seeds.values())) for metric, seeds in values.items()}


def bands(metrics: Iterable[str]) -> dict[str, Band]:
    """These are only drawn. The rule reads the curves as they were logged."""
    found = {}
    for metric in metrics:
        seeds = openai_curves()[metric]
        steps = np.arange(seeds.shape[1])
        band = Band(steps, steps, None, len(seeds), len(steps), published=False, window=0.06)
        smoothed = np.array([smooth(curve, band) for curve in seeds])
        band.mean = smoothed.mean(0)
        band.std = smoothed.std(0, ddof=1)
        found[metric] = band
    return found


def judge(reference: dict[str, np.ndarray], runs: list[dict[str, np.ndarray]]) -> list[Verdict]:
    """Each run is its curves, by metric. Every comparison gets an equal share of the false alarms."""
    alpha = FALSE_ALARMS / (len(reference) * (len(PHASES) - 1))
    return [
        judge_metric(metric, theirs, [run[metric] for run in runs if metric in run], alpha)
        for metric, theirs in reference.items()
    ]


def judge_metric(metric: str, theirs: np.ndarray, ours: list[np.ndarray], alpha: float) -> Verdict:
    """Student's test of each phase's mean, by how much that mean varies over the reference's seeds."""
    if not ours:
        return Verdict(metric, NOT_LOGGED, "")
    floor = FLOOR * np.ptp(theirs.mean(0)) or 1e-4  # the value's clip fraction is always 0
    t = t_limit(alpha, len(theirs) - 1)
    phases = []
    for start, end in pairwise(round(edge * theirs.shape[1]) for edge in PHASES):
        their_means = theirs[:, start:end].mean(1)
        our_means = [curve[start:end].mean() for curve in ours if len(curve) >= end]
        if our_means:
            allowed = t * their_means.std(ddof=1) * math.sqrt(1 / len(our_means) + 1 / len(their_means))
            phases.append(Phase(np.arange(start, end), np.mean(our_means), their_means.mean(), max(allowed, floor)))
    if not phases:
        return Verdict(metric, "not judged", UNFINISHED)
    worst = max(phases, key=lambda phase: np.nan_to_num(phase.share, nan=np.inf))
    return Verdict(metric, "match" if worst.share <= 1 else "regression", str(worst))
