"""The rule for the first updates, where few bands were published: our curves against the four published means."""

from dataclasses import dataclass

import numpy as np

from lib import markdown
from lib.reporting.curves import Band, published_bands
from lib.reporting.verdict import Verdict

METRICS = ("objective/kl", "objective/entropy", "ppo/policy/approxkl", "ppo/loss/policy", "ppo/loss/value")
UPDATES = (10, 20, 30)
MARGIN = 0.25  # of the four means' average, on both sides of their range
FILES = {"OpenAI": "openai_124m.csv", "port": "port_2023.csv"}
TASKS = ("sentiment", "descriptiveness")


@dataclass
class Point:
    metric: str
    update: int
    ours: float
    means: dict[str, float]

    @property
    def limits(self) -> tuple[float, float]:
        means = np.array([*self.means.values()])
        return means.min() - MARGIN * abs(means.mean()), means.max() + MARGIN * abs(means.mean())

    @property
    def is_inside(self) -> bool:
        return self.limits[0] <= self.ours <= self.limits[1]


def published_means() -> dict[str, dict[str, Band]]:
    return {f"{who}, {task}": published_bands(task, 0, 0, file) for who, file in FILES.items() for task in TASKS}


def points_of(bands: dict[str, Band], ours: dict[str, np.ndarray]) -> list[Point]:
    """Those that some run has reached, with all the updates that its smoothing needs."""
    points = []
    published = published_means()
    for metric in (metric for metric in METRICS if metric in ours):
        for update in UPDATES:
            seeds = ours[metric][:, bands[metric].steps == update]
            if np.isfinite(seeds).any():
                means = {who: np.interp(update, x[metric].steps, x[metric].mean) for who, x in published.items()}
                points.append(Point(metric, update, float(np.nanmean(seeds)), means))
    return points


def with_start(verdict: Verdict, points: list[Point]) -> Verdict:
    """A regression by either rule stands. Where the other rule cannot judge, this one decides."""
    own = [point for point in points if point.metric == verdict.metric]
    if outside := next((point for point in own if not point.is_inside), None):
        low, high = outside.limits
        words = f"update {outside.update}: {outside.ours:.3g}, expected {low:.3g} to {high:.3g}"
        return Verdict(verdict.metric, "regression", words)
    if own and verdict.outcome == "not judged":
        return Verdict(verdict.metric, "match", f"within the published range up to update {own[-1].update}")
    return verdict


def table(points: list[Point]) -> str:
    rows = []
    for point in points:
        numbers = [f"{x:.3g}" for x in (point.ours, *point.means.values())]
        allowed = " to ".join(f"{x:.3g}" for x in point.limits)
        rows.append([f"`{point.metric}`", str(point.update), *numbers, allowed, "yes" if point.is_inside else "**no**"])
    return markdown(["At the start", "Update", "Ours", *published_means(), "Allowed", "Inside"], rows)
