"""Each arm's figures -> its verdict against the base, as entries of ablation.json, a table and a picture."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import t as student

from lib.ablation.arms import BASE
from lib.ablation.measure import Results
from lib.ablation.mistakes import MISTAKES

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
COLOURS = {BETTER: "C2", WORSE: "C3", UNCLEAR: "C0"}
MOST_SEEDS = 200


def yardstick_of(results: Results) -> str:
    return "true_reward" if "true_reward" in results[BASE] else "score"


def gains(arm: dict[str, Any], curve: list[dict[str, Any]], reward: str) -> np.ndarray:
    """For each seed, the arm's reward less what the base reaches with as much KL, or else at the curve's nearer end.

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


def judge(arm: dict[str, Any], curve: list[dict[str, Any]], reward: str) -> dict[str, Any]:
    """The first point of the `curve` is the base."""
    each = gains(arm, curve, reward)
    mean = float(each.mean())
    if len(each) < 2:
        return {"verdict": UNCLEAR, "difference": mean, "interval": None, "note": "one seed gives no interval"}
    deviation = float(each.std(ddof=1))
    half = margin(deviation, len(each))
    verdict = BETTER if mean > half else WORSE if mean < -half else UNCLEAR
    note = seeds_to_settle(mean, deviation) if verdict == UNCLEAR else ""
    kl, covered = np.mean(arm["kl"]), [np.mean(point["kl"]) for point in curve]
    if arm == curve[0]:
        note = "its figures are the base's own, so the change never acts or has no effect"
    elif kl < min(covered):
        note = "it has less KL than any run of the base, and is compared with the nearest"
    elif kl > max(covered) and verdict == BETTER:
        verdict, note = UNCLEAR, "it has more KL than any run of the base, which may explain its gain: see --kl-targets"
    return {"verdict": verdict, "difference": mean, "interval": [mean - half, mean + half], "note": note}


def judged(figures: Results, curve_names: list[str]) -> Results:
    """The base's runs at other KLs are no arms. They go into its entry, as its `curve`."""
    others = {name: figures[name] for name in curve_names if name in figures}
    curve, reward = [figures[BASE], *others.values()], yardstick_of(figures)
    results = {name: arm | judge(arm, curve, reward) for name, arm in figures.items() if name not in others}
    results[BASE] |= {"note": "", "curve": others}
    return results


def describe(arm: str) -> str:
    return f"{arm}. {MISTAKES[int(arm)][0]}" if arm.isdecimal() and int(arm) in MISTAKES else arm


def sorted_arms(results: Results) -> list[str]:
    return sorted((name for name in results if name != BASE), key=lambda name: results[name]["difference"])


def table(results: Results) -> str:
    """In Markdown."""
    reward, base = yardstick_of(results), results[BASE]
    words = reward.replace("_", " ")
    rows = [["Arm", "Verdict", f"Change in {words} at equal KL (95% interval)", "KL", "Note"], ["---"] * 5]
    for name in sorted_arms(results):
        arm = results[name]
        interval = " ({:+.3f} to {:+.3f})".format(*arm["interval"]) if arm["interval"] else ""
        change = f"{arm['difference']:+.3f}{interval}"
        rows.append([describe(name), arm["verdict"], change, f"{np.mean(arm['kl']):.2f}", arm["note"]])
    opening = f"The base ends at {words} {np.mean(base[reward]):.3f} and KL {np.mean(base['kl']):.2f}."
    return "\n".join([opening, "", *(f"| {' | '.join(row)} |" for row in rows)])


def draw_rewards(axes: Axes, results: Results) -> None:
    reward, base = yardstick_of(results), results[BASE]
    curve = sorted((np.mean(point["kl"]), np.mean(point[reward])) for point in [base, *base["curve"].values()])
    axes.plot(*zip(*curve, strict=True), "ks-", label="the base, at several KL targets")
    for name in sorted_arms(results):
        arm, colour = results[name], COLOURS[results[name]["verdict"]]
        centre = float(np.mean(arm["kl"])), float(np.mean(arm[reward]))
        axes.plot(arm["kl"], arm[reward], ".", color=colour, alpha=0.25)
        axes.plot(*centre, "o", color=colour)
        axes.annotate(name, centre, (4, 4), textcoords="offset points", size=9, parse_math=False)
    axes.set(xlabel="KL from the base model", ylabel=reward.replace("_", " "), title="Means, and single seeds (faint)")
    axes.legend()


def draw_differences(axes: Axes, results: Results) -> None:
    names = sorted_arms(results)
    for row, name in enumerate(names):
        arm, colour = results[name], COLOURS[results[name]["verdict"]]
        axes.plot(arm["difference"], row, "o", color=colour)
        axes.plot(arm["interval"] or [], [row] * len(arm["interval"] or []), color=colour)
    axes.axvline(0, color="k", linewidth=0.8)
    axes.set_yticks(range(len(names)), map(describe, names), size=9, parse_math=False)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="change at equal KL", title="Green is better, and red is worse")


def draw(results: Results, path: Path) -> None:
    picture = Figure(figsize=(13, max(4.5, 0.27 * len(results))), layout="constrained")
    draw_rewards(picture.add_subplot(1, 2, 1), results)
    draw_differences(picture.add_subplot(1, 2, 2), results)
    picture.savefig(path, dpi=90)
