"""Runs beside the baseline's runs of the same seed. Unchanged code gives the same numbers, up to rounding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lib.reporting.curves import REWARD_LOSS, Logged
from lib.reporting.verdict import Verdict

ROUNDING = 1e-4  # of a number, or of 1 if it is smaller: what OpenAI's recordings allow a statistic
JUMPY = ("elapsed/", "eval/", "clipfrac", "var_explained", REWARD_LOSS)  # rounding can move these further
FINGERPRINT = ("objective/entropy", "objective/score")  # if these agree, so do the episodes and their scores
EARLY = 5  # updates, before which rounding has had no time to grow
PRECISION = {"mixed_precision": "no", "tf32": False, "frozen_dtype": "float32"}  # with their defaults


@dataclass
class Parting:
    update: int
    metric: str
    ours: float
    theirs: float
    on_the_same_episodes: bool

    def __str__(self) -> str:
        return f"at update {self.update}, `{self.metric}` is {self.ours:.6g} against {self.theirs:.6g}"


@dataclass
class Pair:
    run: Logged
    partner: Logged

    def gaps(self, metric: str) -> np.ndarray:
        ours = self.run.values[metric]
        theirs = self.partner.values[metric]
        ours = ours[: len(theirs)]
        theirs = theirs[: len(ours)]
        gaps = abs(ours - theirs) / np.maximum(1, abs(theirs))
        return np.where(np.isnan(ours) & np.isnan(theirs), 0, np.nan_to_num(gaps, nan=np.inf))

    @property
    def parting(self) -> Parting | None:
        """The first update at which they differ by more than rounding, and the metric that differs most there."""
        shared = [name for name in self.run.values if name in self.partner.values]
        gaps = {name: self.gaps(name) for name in shared if not any(part in name for part in JUMPY)}
        beyond: Any = np.flatnonzero(np.max([*gaps.values()], axis=0) > ROUNDING) if gaps else []
        if not len(beyond):
            return None
        update = int(beyond[0])
        metric = max(gaps, key=lambda name: gaps[name][update])
        same = all(gaps[name][update] < ROUNDING / 10 for name in FINGERPRINT)
        return Parting(update, metric, self.run.values[metric][update], self.partner.values[metric][update], same)

    @property
    def computes_otherwise(self) -> bool:
        """Early, at one precision, and from the same episodes: neither chance nor rounding can explain that."""
        alike = all(self.run.config.get(name, x) == self.partner.config.get(name, x) for name, x in PRECISION.items())
        return bool(alike and (parting := self.parting) and parting.on_the_same_episodes and parting.update < EARLY)

    def __str__(self) -> str:
        return f"Seed {self.run.seed}: {f'they part {self.parting}' if self.parting else 'the same, up to rounding'}."


def pair_up(group: list[Logged], baseline: list[Logged]) -> list[Pair]:
    partners = {run.seed: run for run in baseline}
    return [Pair(run, partners[run.seed]) for run in group if run.seed in partners]


def with_pairs(verdict: Verdict, pairs: list[Pair]) -> Verdict:
    """What needs no statistics, when every run has a partner."""
    partings = [pair.parting for pair in pairs]
    if not any(partings) and verdict.outcome == "not judged" and all(verdict.metric in x.run.values for x in pairs):
        return Verdict(verdict.metric, "match", "no pair parts by more than rounding")
    return verdict
