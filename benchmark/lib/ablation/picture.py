"""ablation.png: reward against KL, beside the arms' own scores if they kept snapshots, and else their verdicts."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lib.ablation.arms import BASE
from lib.ablation.effects import BETTER, WORSE, sorted_arms, yardstick_of
from lib.ablation.figures import Results

KL = "KL from the base model, in nats"
MOST_NAMES = 10  # in the legend, as there are no more colours


def draw_points(axes: Axes, points: list[dict[str, Any]], name: str, style: str, **options: Any) -> None:
    """A line through the means, and a faint one for each seed."""
    kl, height = (np.array([point[figure] for point in points]) for figure in ("kl", name))  # (points, seeds)
    axes.plot(kl.clip(0), height, ".-", color=options["color"], alpha=0.2, linewidth=0.7, markersize=4)
    axes.plot(kl.mean(1).clip(0), height.mean(1), style, **options)


def draw_rewards(axes: Axes, results: Results, colours: dict[str, str]) -> None:
    reward, base = yardstick_of(results), results[BASE]
    if base["has_penalty"]:
        curve = sorted([base, *base["curve"].values()], key=lambda point: np.mean(point["kl"]))
        draw_points(axes, curve, reward, "s--", color="grey", label="the base's ends, at several KL targets")
    families = defaultdict(list)
    for name, arm in results.items():
        if "path" in arm:
            points = [base["curve"]["untrained"], *arm["path"], arm]
            draw_points(axes, points, reward, ".-", color=colours[name], label=name)
            axes.plot(arm["peak"]["kl"], arm["peak"][reward], "*", color=colours[name], markersize=12)
        else:
            families[re.sub("^(best-of|dpo)-.*", r"\1", name)].append(name)
    for names in families.values():
        names.sort(key=lambda name: np.mean(results[name]["kl"]))
        arms, label = [results[name] for name in names], ", ".join(names)
        is_crowded = len(families) > MOST_NAMES
        draw_points(axes, arms, reward, "o-", color=colours[names[0]], label=None if is_crowded else label)
        if is_crowded:
            kl, height = np.mean([arms[-1]["kl"], arms[-1][reward]], axis=1)
            axes.text(max(0, kl), height, f"  {label}", size=9)
    if any("path" in arm for arm in results.values()):
        axes.plot([], "k*", markersize=12, label="the best snapshot of each seed")
    words = reward.replace("_", " ")
    axes.set(xlabel=KL, ylabel=words, title=f"The {words}: means, and single seeds (faint)")
    axes.legend(loc="lower right", fontsize=9)
    right = axes.get_xlim()[1]
    axes.set_xscale("function", functions=(lambda x: np.sqrt(x.clip(0)), np.square))  # the curve is straight on it
    axes.set(xlim=(0, right), xticks=[x for x in (0, 1, 2, 5, 10, 20, 50, 100, 200, 500) if x < right])


def draw_own_scores(axes: Axes, results: Results, colours: dict[str, str]) -> None:
    for name, arm in results.items():
        if "own_score" in arm:
            draw_points(axes, [*arm["path"], arm], "own_score", ".-", color=colours[name])
    axes.set(xlabel=KL, ylabel="own score", title="What each arm's own reward model says")


def draw_differences(axes: Axes, results: Results) -> None:
    names = sorted_arms(results)
    for row, name in enumerate(names):
        arm, interval = results[name], results[name]["interval"] or []
        colour = {BETTER: "C2", WORSE: "C3"}.get(arm["verdict"], "C0")
        if arm["difference"] is None:
            axes.text(0, row, f" {arm['verdict']}", size=9, va="center")
        else:
            axes.plot(arm["difference"], row, "o", interval, [row] * len(interval), "-", color=colour)
    axes.axvline(0, color="k", linewidth=0.8)
    axes.set_yticks(range(len(names)), [results[name]["label"] for name in names], size=9)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="change at equal KL", title="Green is better, and red is worse")


@rc_context({"text.parse_math": False})  # an arm's name may hold a $
def draw(results: Results, path: Path) -> None:
    picture = Figure(figsize=(12, max(4.5, 0.27 * len(results))), layout="constrained")
    colours = {name: f"C{index}" for index, name in enumerate(results)}
    draw_rewards(left := picture.add_subplot(1, 2, 1), results, colours)
    if any("own_score" in arm for arm in results.values()):
        draw_own_scores(picture.add_subplot(1, 2, 2, sharex=left), results, colours)
    else:
        draw_differences(picture.add_subplot(1, 2, 2), results)
    picture.savefig(path, dpi=90)
