"""A task's figure: every metric, over its reference."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lib.reporting import start
from lib.reporting.curves import Band, Logged
from lib.reporting.verdict import Verdict

__all__ = ["Comparison", "draw"]

LARGE = (start.METRICS[0], "objective/score", *start.METRICS[1:])
COLOURS = {"match": "darkgreen", "regression": "red", "not judged": "dimgrey"}


@dataclass
class Comparison:
    group: list[Logged]
    bands: dict[str, Band]
    ours: dict[str, np.ndarray]  # smoothed: (seeds, steps of the band)
    verdicts: list[Verdict]
    points: list[start.Point] | None = None  # None where the rule for the start does not apply


def draw_reference(axes: Axes, band: Band, shown: np.ndarray, label: str) -> None:
    axes.plot(band.steps[shown], band.mean[shown], color="C0", linewidth=2, label=label)
    if band.std is not None:
        low, high, known = band.mean - band.std, band.mean + band.std, (shown & band.has_spread).tolist()
        axes.fill_between(band.steps, low, high, where=known, color="C0", alpha=0.15, linewidth=0)


def draw_start(axes: Axes, metric: str, last: int, points: list[start.Point]) -> None:
    for n, bands in enumerate(start.published_means().values()):
        if band := bands.get(metric):
            label, shown = None if n else "published means: 2 tasks x 2 implementations", band.steps <= last
            axes.plot(band.steps[shown], band.mean[shown], color="C0", linewidth=0.8, alpha=0.7, label=label)
    for n, point in enumerate(point for point in points if point.metric == metric):
        axes.plot([point.update] * 2, point.limits, "k_-", linewidth=0.8, label=None if n else "allowed")


def draw_metric(axes: Axes, verdict: Verdict, comparison: Comparison) -> None:
    band, metric = comparison.bands[verdict.metric], verdict.metric
    raw = [run.values[metric] for run in comparison.group if metric in run.values]
    reached = max(map(len, raw), default=0) or band.total_steps
    last = band.steps[min(int(np.searchsorted(band.steps, reached - 1)), len(band.steps) - 1)]
    draw_reference(axes, band, band.steps <= last, "OpenAI's code" if band.published else "the baseline")
    if reached < band.total_steps:
        if comparison.points is not None:
            draw_start(axes, metric, last, comparison.points)
        for n, values in enumerate(raw):
            axes.plot(values, ".-", color="C1", alpha=0.6, linewidth=0.8, label=None if n else "ours, each update")
    if np.isfinite(comparison.ours.get(metric, np.nan)).any():
        seeds = np.ma.masked_invalid(comparison.ours[metric])
        style = "o-" if seeds.mean(0).count() < 10 else "-"
        axes.plot(band.steps, mean := seeds.mean(0), style, color="C1", linewidth=2, label="ours, smoothed alike")
        if len(seeds) > 1:
            spread = seeds.std(0, ddof=1)
            axes.fill_between(band.steps, mean - spread, mean + spread, color="C1", alpha=0.2, linewidth=0)
    end = last if band.steps[0] < reached else reached  # the reference may begin later than the run has got
    axes.set_xlim(-0.02 * end, 1.02 * max(1, end))


def draw(path: Path, title: str, comparison: Comparison) -> None:
    verdicts = {verdict.metric: verdict for verdict in comparison.verdicts}
    large, small = [name for name in LARGE if name in verdicts], [name for name in verdicts if name not in LARGE]
    figure = Figure(figsize=(13, 12), layout="constrained")
    figure.suptitle(f"{title}\nLines are means over seeds; a band is one standard deviation, where it is known.")
    top, bottom = figure.subfigures(2, 1, height_ratios=(1.3, 1), squeeze=False)[:, 0]
    for part, names, columns, size in ((top, large, 3, 12), (bottom, small, 5, 8)):
        for index, name in enumerate(names, 1):
            axes = part.add_subplot(-(-len(names) // columns), columns, index)
            draw_metric(axes, verdicts[name], comparison)
            axes.set_title(f"{name}: {verdicts[name].outcome}", fontsize=size, color=COLOURS[verdicts[name].outcome])
            axes.tick_params(labelsize=size - 2)
    for axes in top.axes:
        axes.set_xlabel("update")
    top.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=80)
