"""A task's figure: six metrics, each over its reference."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lib.reporting import start
from lib.reporting.curves import Band, Logged, smooth
from lib.reporting.verdict import NOT_LOGGED, Verdict

PANELS = {
    "objective/score": "score",
    "objective/kl": "KL",
    "objective/kl_coef": "KL coefficient",
    "objective/entropy": "entropy",
    "ppo/policy/clipfrac": "clip fraction",
    "ppo/loss/value": "value loss",
}
OUTCOME_COLOURS = {"match": "darkgreen", "regression": "red"}
TIER_COLOURS = {"full": "C1", "small": "C2"}


@dataclass
class Comparison:
    group: list[Logged]
    reference: str  # its name
    bands: dict[str, Band]
    verdicts: list[Verdict]
    points: list[start.Point] | None = None  # None where the rule for the start does not apply


def draw_reference(axes: Axes, band: Band, last: int, label: str) -> None:
    shown = band.steps <= last
    axes.plot(band.steps[shown], band.mean[shown], color="C0", linewidth=2, label=label)
    if band.std is not None:
        known = (shown & band.has_spread).tolist()
        low = band.mean - band.std
        high = band.mean + band.std
        axes.fill_between(band.steps, low, high, where=known, color="C0", alpha=0.2, linewidth=0)


def draw_runs(axes: Axes, band: Band, curves: list[np.ndarray], tier: str) -> None:
    if max(map(len, curves)) < band.total_steps:
        for curve in curves:
            axes.plot(curve, ".-", color=TIER_COLOURS[tier], alpha=0.5, linewidth=0.8)
    mean = np.ma.masked_invalid([smooth(curve, band) for curve in curves]).mean(0)
    style = "o-" if mean.count() < 10 else "-"
    label = f"the {tier} scripts, {len(curves)} {'seeds' if len(curves) > 1 else 'seed'}"
    axes.plot(band.steps, mean, style, color=TIER_COLOURS[tier], linewidth=1.6, label=label)


def draw_metric(axes: Axes, metric: str, comparison: Comparison) -> None:
    band = comparison.bands[metric]
    runs = [run for run in comparison.group if metric in run.values]
    reached = max((len(run.values[metric]) for run in runs), default=band.total_steps)
    last = band.steps[min(int(np.searchsorted(band.steps, reached - 1)), len(band.steps) - 1)]
    draw_reference(axes, band, last, comparison.reference)
    for tier in TIER_COLOURS:
        if curves := [run.values[metric] for run in runs if run.tier == tier]:
            draw_runs(axes, band, curves, tier)
    for point in comparison.points or ():
        if point.metric == metric and reached < band.total_steps:
            axes.plot([point.update] * 2, point.limits, "k_-", linewidth=0.8)
    end = last if band.steps[0] < reached else reached  # the reference may begin later than the run has got
    axes.set_xlim(-0.02 * end, 1.02 * max(1, end))


def draw(path: Path, title: str, comparison: Comparison) -> None:
    outcomes = {verdict.metric: verdict.outcome for verdict in comparison.verdicts}
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(title)
    for index, (metric, name) in enumerate(PANELS.items(), 1):
        axes = figure.add_subplot(2, 3, index, xlabel="update" if index > 3 else "")
        outcome = outcomes.get(metric, NOT_LOGGED)
        axes.set_title(f"{name}: {outcome}", color=OUTCOME_COLOURS.get(outcome, "dimgrey"))
        if metric in comparison.bands:
            draw_metric(axes, metric, comparison)
    note = "Lines are smoothed means over seeds. The band is one standard deviation."
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, title=note)
    figure.savefig(path, dpi=90)
