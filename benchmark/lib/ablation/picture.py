"""ablation.png: reward against KL. Beside it stand the verdicts or, for runs with snapshots, own score and entropy."""

import re
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lib.ablation.arms import BASE
from lib.ablation.effects import BETTER, UNTRAINED, WORSE, sorted_arms, yardstick_of
from lib.ablation.figures import Results

PALETTE = [f"C{index}" for index in (0, 1, 4, 5, 6, 9, 8, 7)]  # Green and red are kept for the verdicts.
Colours = dict[str, str]


def draw_points(axes: Axes, points: list[dict[str, Any]], x: str, y: str, style: str, **options: Any) -> None:
    """A line through the means, and a faint one for each seed."""
    across = np.array([point[x] for point in points]).clip(0)  # (points, seeds)
    up = np.array([point[y] for point in points])
    axes.plot(across, up, ".-", color=options["color"], alpha=0.2, linewidth=0.7, markersize=4)
    axes.plot(across.mean(1), up.mean(1), style, **options)


def set_kl_axis(axes: Axes) -> None:
    right = axes.get_xlim()[1]
    ticks = [x for x in (0, 1, 2, 5, 10, 20, 50, 100, 200, 500) if x < right]
    axes.set_xscale("function", functions=(lambda x: np.sqrt(x.clip(0)), np.square))
    axes.set(xlim=(0, right), xticks=ticks, xlabel="KL from the untrained model, in nats (square-root scale)")


def draw_rewards(axes: Axes, results: Results, colours: Colours) -> None:
    reward = yardstick_of(results)
    base = results[BASE]
    if base["has_penalty"]:
        curve = sorted([base, *base["curve"].values()], key=lambda point: np.mean(point["kl"]))
        label = f"{base['label']}, with stronger and weaker KL penalties"
        draw_points(axes, curve, "kl", reward, "s--", color=colours[BASE], label=label)
    families = defaultdict(list)  # Best-of-N is one line, and so is DPO.
    for name, arm in results.items():
        if "path" in arm:
            points = [base["curve"][UNTRAINED], *arm["path"], arm]
            draw_points(axes, points, "kl", reward, ".-", color=colours[name], label=arm["label"])
            axes.plot(arm["peak"]["kl"], arm["peak"][reward], "*", color=colours[name], markersize=9)
        elif name != BASE or not base["has_penalty"]:  # Otherwise it is a point of the curve.
            families[re.sub(r"^(best-of|dpo)-[\d.e-]+$", r"\1", name)].append(name)
    for names in families.values():
        names.sort(key=lambda name: np.mean(results[name]["kl"]))
        arms = [results[name] for name in names]
        label = "; ".join(arm["label"] for arm in arms)
        is_crowded = len(families) >= len(PALETTE)  # The legend could no longer tell them apart.
        draw_points(axes, arms, "kl", reward, "o-", color=colours[names[0]], label=None if is_crowded else label)
        if is_crowded:
            kl, height = np.mean([arms[-1]["kl"], arms[-1][reward]], axis=1)
            axes.text(max(0, kl), height, f"  {names[-1]}", size=9)
    if any("path" in arm for arm in results.values()):
        axes.plot([], "k*", markersize=9, label="the best snapshot of each seed")
    axes.plot([], ".-", color="k", alpha=0.2, linewidth=0.7, label="single seeds")
    title = "How good the policy really is" if reward == "true_reward" else "What the control's reward model says"
    axes.set(ylabel=reward.replace("_", " "), title=title)
    set_kl_axis(axes)


def draw_own_scores(axes: Axes, results: Results, colours: Colours) -> None:
    for name, arm in results.items():
        if "own_score" in arm:
            draw_points(axes, [*arm["path"], arm], "kl", "own_score", ".-", color=colours[name])
    axes.set(ylabel="own score", title="How good its own reward model thinks it is")
    set_kl_axis(axes)


def draw_entropies(axes: Axes, results: Results, colours: Colours) -> None:
    start = results[BASE]["curve"][UNTRAINED] | {"update": 0}
    for name, arm in results.items():
        if "path" in arm:
            points = [point | {"update": [point["update"]] * len(arm["kl"])} for point in [start, *arm["path"]]]
            draw_points(axes, points, "update", "entropy", ".-", color=colours[name])
    axes.set(xlabel="update", ylabel="entropy of a response, in nats", title="How varied its responses are")
    axes.set_ylim(bottom=0)


def draw_differences(axes: Axes, results: Results) -> None:
    names = sorted_arms(results)
    for row, name in enumerate(names):
        arm = results[name]
        interval = arm["interval"] or []
        colour = {BETTER: "C2", WORSE: "C3"}.get(arm["verdict"], "grey")
        if arm["difference"] is None:
            axes.text(0, row, f" {arm['verdict']}", size=9, va="center")
        else:
            axes.plot(arm["difference"], row, "o", interval, [row] * len(interval), "-", color=colour)
    axes.axvline(0, color="k", linewidth=0.8)
    axes.set_yticks(range(len(names)), [results[name]["label"] for name in names], size=9)
    axes.set_ylim(max(1, len(names)) - 0.4, -0.6)
    axes.set_xlabel(f"change at equal KL, against {results[BASE]['label']} (95% interval)")
    axes.set_title("Green is better, red is worse, and grey is unclear")


@rc_context({"text.parse_math": False})  # An arm's name may hold a $.
def draw(results: Results, path: Path) -> None:
    picture = Figure(figsize=(13, max(4.8, 0.27 * len(results))), layout="constrained")
    colours = dict(zip(results, cycle(PALETTE), strict=False))
    if any("path" in arm for arm in results.values()):
        rewards, own_scores, entropies = picture.subplots(1, 3)
        draw_own_scores(own_scores, results, colours)
        draw_entropies(entropies, results, colours)
    else:
        rewards, differences = picture.subplots(1, 2)
        draw_differences(differences, results)
    draw_rewards(rewards, results, colours)
    picture.legend(loc="outside lower center", ncols=4, fontsize=10)
    picture.savefig(path, dpi=90)
