"""The rule that calls a difference between curves a regression. docs/benchmark.md gives it in words."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.stats import t as student

from lib.reporting.curves import Band

PHASES = (0, 0.025, 0.1, 0.4, 1)  # their edges, as shares of a whole run
MAIN = ("objective/score", "objective/kl", "objective/kl_coef")
TOO_SPIKY = ("ppo/val/clipfrac", "ppo/val/var_explained")  # single seeds are far from normal: shown, not judged
FALSE_ALARMS_MAIN = 0.025
FALSE_ALARMS_OTHER = 0.015  # with `plainly_broken`, under 5% in all
FLOOR = 0.01  # of a curve's range: smaller differences never count
SETTLED_POINTS = 7  # of the published curves: 350 updates
TIMING_ERROR = 3  # updates, in curves read from a figure
ZERO_WHEN_IDLE = ("objective/kl", "ppo/loss/policy", "ppo/policy/approxkl", "ppo/policy/clipfrac")
TOO_WIDE = "the allowance admits a run that does nothing"
NOT_LOGGED = "not logged"


@dataclass
class Verdict:
    metric: str
    outcome: str  # "match", "regression", "not judged" or "not logged"
    reason: str


@dataclass
class Phase:
    """Our mean over a stretch of the run, the reference's, and how far apart they may be."""

    steps: np.ndarray
    actual: float
    expected: float
    allowed: float

    @property
    def share(self) -> float:
        return abs(self.actual - self.expected) / self.allowed

    def __str__(self) -> str:
        span = f"steps {self.steps[0]:.0f}-{self.steps[-1]:.0f}"
        return f"{span}: {self.actual:.3g}, expected {self.expected:.3g} +- {self.allowed:.2g}"


@cache
def t_limit(alpha: float, freedom: int) -> float:
    """Student's t lies beyond this, on one side or the other, with probability `alpha`."""
    return float(student.isf(alpha / 2, freedom))


def judge(
    bands: dict[str, Band], ours: dict[str, np.ndarray], partners: dict[str, np.ndarray] | None = None
) -> list[Verdict]:
    """`ours`: by metric, (seeds, steps of its band), NaN where a run has not arrived.

    `partners`: the same of the baseline's runs with those seeds, if the two sides are paired.
    """
    others = sum(metric not in MAIN + TOO_SPIKY and band.std is not None for metric, band in bands.items())
    verdicts = []
    for metric, band in bands.items():
        budget = FALSE_ALARMS_MAIN / len(MAIN) if metric in MAIN else FALSE_ALARMS_OTHER / max(1, others)
        alpha = budget / (len(PHASES) - 1)
        theirs = (partners or {}).get(metric)
        verdicts.append(judge_metric(metric, band, ours.get(metric), alpha, theirs))
    return verdicts


def judge_metric(
    metric: str, band: Band, ours: np.ndarray | None, alpha: float, theirs: np.ndarray | None = None
) -> Verdict:
    if ours is None:
        return Verdict(metric, NOT_LOGGED, "")
    if not np.isfinite(ours).any():
        return Verdict(metric, "not judged", "no run has got this far")
    if metric in TOO_SPIKY:
        return Verdict(metric, "not judged", "too spiky from seed to seed")
    if problem := plainly_broken(metric, band, ours):
        return Verdict(metric, "regression", problem)
    edges = np.array(PHASES) * band.total_steps
    found = [compare_phase(band, ours, theirs, (band.steps >= a) & (band.steps < b), alpha) for a, b in pairwise(edges)]
    worst = max(phases := [phase for phase in found if phase], key=lambda phase: phase.share)
    if band.std is None and (worst.share > 1 or band.published):
        return Verdict(metric, "not judged", "the reference's spread over seeds is unknown")
    if worst.share <= 1 and admits_an_idle_run(metric, band, ours, phases):
        return Verdict(metric, "not judged", f"{TOO_WIDE} ({worst})")
    return Verdict(metric, "match" if worst.share <= 1 else "regression", str(worst))


def admits_an_idle_run(metric: str, band: Band, ours: np.ndarray, phases: list[Phase]) -> bool:
    """Would a curve that stays where it began have passed too?"""
    idle = 0 if metric in ZERO_WHEN_IDLE else band.mean[0]
    is_allowed = all(abs(idle - phase.expected) <= phase.allowed for phase in phases)
    return is_allowed and np.ptp(band.mean) > 0 and not plainly_broken(metric, band, 0 * ours + idle)


def compare_phase(
    band: Band, ours: np.ndarray, theirs: np.ndarray | None, points: np.ndarray, alpha: float
) -> Phase | None:
    """Student's test of the phase's mean: of the differences within pairs, if there are two or more."""
    entered = np.isfinite(ours[:, points]).any(1)
    ours = ours[entered]
    points = points & np.isfinite(ours).all(0)
    if not len(ours) or not points.any():
        return None
    actual = ours[:, points].mean()
    expected = band.mean[points].mean()
    seeds = len(ours)
    allowed = FLOOR * np.ptp(band.mean) + 1e-4 * abs(expected) + 1e-9
    if band.published:
        allowed += TIMING_ERROR * abs(np.gradient(band.mean, band.steps)[points]).mean()
    if theirs is not None and seeds > 1:
        expected = theirs[entered][:, points].mean()
        differences = (ours - theirs[entered])[:, points].mean(1)
        allowed += t_limit(alpha, seeds - 1) * differences.std(ddof=1) / math.sqrt(seeds)
    elif band.std is not None:
        # The spread at single steps: that of a mean over steps can only be smaller, however they are correlated.
        variance = (band.std[points] ** 2).mean()
        freedom = band.seeds - 1
        if band.seeds < 5:  # too few to know the spread by themselves
            variance = (freedom * variance + seeds * ours[:, points].var(0).mean()) / (freedom + seeds - 1)
            freedom += seeds - 1
        allowed += t_limit(alpha, freedom) * math.sqrt(variance * (1 / seeds + 1 / band.seeds))
    return Phase(band.steps[points], actual, expected, allowed)


def plainly_broken(metric: str, band: Band, ours: np.ndarray) -> str | None:
    """With one seed the band is wide enough to hide a run that learns nothing, or a controller that is stuck."""
    lengths = np.isfinite(ours).sum(1)
    ours = ours[lengths == lengths.max(), : lengths.max()]  # the runs that have got furthest
    expected = band.mean[: ours.shape[1]]
    if (
        metric == "objective/kl_coef"
        and np.ptp(expected) > 1e-3 * expected[0]
        and np.ptp(ours, axis=1).max() < 0.05 * np.ptp(expected)
    ):
        return "it does not move, and the reference's does"
    settled = band.steps[: len(expected)] >= PHASES[-2] * band.total_steps
    if metric == "objective/kl" and band.published and settled.sum() >= SETTLED_POINTS:
        # Some seeds oscillate about the target, which widens the band but leaves their mean where it was.
        actual = ours[:, settled].mean()
        target = expected[settled].mean()
        if band.std is not None and abs(actual / target - 1) > 0.25:
            return f"it settles at {actual:.1f}, and the reference's at {target:.1f}"
    if metric == "objective/score" and band.std is not None:
        late = slice(len(expected) * 3 // 4, len(expected))
        rise = ours[:, late].mean() - ours[:, 0].mean()
        expected_rise = expected[late].mean() - expected[0]
        noise = math.hypot(band.std[late].mean(), 0 if band.published else band.std[0]) / math.sqrt(len(ours))
        if expected_rise > 3 * noise * math.sqrt(max(1, 5 / band.seeds)) and rise < 0.1 * expected_rise:
            return f"it rises by {rise:.2f}, and the reference's by {expected_rise:.2f}"
    return None
