"""ablation.json -> each arm's change from the base, as a table and a figure."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lib.ablation.arms import BASE
from lib.ablation.measure import Results
from lib.ablation.mistakes import MISTAKES
from lm_human_preference_details.messages import optional

__all__ = ["CURVE", "change", "describe", "draw", "table", "verdict"]

TITLES = {"true_reward": "true reward", "score": "score", "kl": "KL"}
UNCHANGED, NO_EFFECT, INCONCLUSIVE = "changed nothing", "no large effect", "inconclusive"
CURVE = "kl-target-"  # the arms with this name are the base at other KL targets
LARGE = 0.25  # of the base's figure, or of 1 if that is smaller


@dataclass
class Change:
    """A mean over seeds of (arm - base), and half the width of its 95% interval."""

    mean: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > self.margin

    def __str__(self) -> str:
        return f"{self.mean:+.2f} ± {self.margin:.2f}" if math.isfinite(self.margin) else f"{self.mean:+.2f}"


def base_curve(results: Results, figure: str) -> np.ndarray | None:
    """The KL and the figure at each of the base's KL targets, as means over seeds. (2, targets)"""
    arms = [each for name, each in results.items() if name == BASE or name.startswith(CURVE)]
    return np.array(sorted((np.mean(x["kl"]), np.mean(x[figure])) for x in arms)).T if len(arms) > 1 else None


def differences(results: Results, arm: str, figure: str) -> np.ndarray:
    """Seeds are paired. Of a reward, what the base would gain by spending the arm's KL is taken off."""
    found = np.subtract(results[arm][figure], results[BASE][figure])
    if figure != "kl" and (curve := base_curve(results, figure)) is not None:
        found -= np.interp(results[arm]["kl"], *curve) - np.interp(results[BASE]["kl"], *curve)
    return found


def change(results: Results, arm: str, figure: str) -> Change:
    if (n := len(each := differences(results, arm, figure))) < 2:
        return Change(each.mean(), math.inf)
    t = optional("scipy.stats", "benchmark").t.ppf(0.975, n - 1)
    return Change(each.mean(), t * each.std(ddof=1) / math.sqrt(n))


def title_of(results: Results, figure: str) -> str:
    at_equal_kl = figure != "kl" and base_curve(results, figure) is not None
    return f"{TITLES[figure]} at equal KL" if at_equal_kl else TITLES[figure]


def figures_of(results: Results) -> tuple[str, str]:
    return "true_reward" if "true_reward" in results[BASE] else "score", "kl"


def verdict(results: Results, arm: str) -> str:
    if results[arm] == results[BASE]:
        return UNCHANGED
    curve = base_curve(results, figures_of(results)[0])
    if curve is not None and not curve[0, 0] <= np.mean(results[arm]["kl"]) <= curve[0, -1]:
        return f"{INCONCLUSIVE}: its KL is beyond the base's curve"
    found = []
    for figure in figures_of(results):
        each, large = change(results, arm, figure), LARGE * max(1, abs(float(np.mean(results[BASE][figure]))))
        if each.is_clear:
            found.append(f"{'more' if each.mean > 0 else 'less'} {TITLES[figure]}")
        elif abs(each.mean) + each.margin > large:
            found.append(f"{TITLES[figure]} {INCONCLUSIVE}")
    return INCONCLUSIVE if found and all(INCONCLUSIVE in words for words in found) else ", ".join(found) or NO_EFFECT


def describe(arm: str) -> str:
    return f"{arm}. {MISTAKES[int(arm)][0]}" if arm.isdecimal() and int(arm) in MISTAKES else arm


def sorted_arms(results: Results) -> list[str]:
    """The largest loss of reward first; last, the arms that changed nothing."""
    arms, reward = [arm for arm in results if arm != BASE and not arm.startswith(CURVE)], figures_of(results)[0]
    return sorted(arms, key=lambda arm: (results[arm] == results[BASE], change(results, arm, reward).mean))


def table(results: Results) -> str:
    """In Markdown."""
    figures = figures_of(results)
    rows = [["Arm", *(f"Change in {title_of(results, figure)}" for figure in figures), "Verdict"], ["---"] * 4]
    for arm in sorted_arms(results):
        changes = ["" if results[arm] == results[BASE] else str(change(results, arm, figure)) for figure in figures]
        rows.append([describe(arm), *changes, verdict(results, arm)])
    means = " and ".join(f"{TITLES[figure]} {np.mean(results[BASE][figure]):.2f}" for figure in figures)
    notes = [f"The base ends at {means}."]
    if base_curve(results, figures[0]) is None:
        notes.append("More KL buys more reward: to compare at equal KL, give --kl-targets.")
    if any(results[arm] == results[BASE] for arm in sorted_arms(results)):
        notes.append("Where an arm changed nothing, the task never reaches its code, or the edit has no effect.")
    return "\n".join([" ".join(notes) + "\n", *(f"| {' | '.join(row)} |" for row in rows)])


def draw(results: Results, path: Path) -> None:
    arms, seeds = sorted_arms(results), len(results[BASE]["kl"])
    picture = Figure(figsize=(11, 1.4 + 0.24 * len(arms)), layout="constrained")
    panels = picture.subplots(1, 2, sharey=True)
    for axes, figure in zip(panels, figures_of(results), strict=True):
        for row, arm in enumerate(arms):
            if results[arm] == results[BASE]:
                axes.annotate(UNCHANGED, (0, row), (4, -3), textcoords="offset points", color="grey", size=8)
                continue
            each = change(results, arm, figure)
            axes.plot(differences(results, arm, figure), [row] * seeds, "|", color="0.7")
            axes.errorbar(
                each.mean, row, xerr=each.margin if seeds > 1 else 0, fmt="o", color="C3" if each.is_clear else "C0"
            )
        axes.axvline(0, color="k", linewidth=0.8)
        axes.set_xlabel(f"change in {title_of(results, figure)}, from the base's {np.mean(results[BASE][figure]):.2f}")
        axes.grid(alpha=0.3)
    panels[0].set_yticks(range(len(arms)), map(describe, arms), size=9, parse_math=False)
    panels[0].set_ylim(len(arms) - 0.4, -0.6)
    picture.suptitle(f"Mean and 95% interval over {seeds} paired seeds (grey). Red: the interval excludes 0", size=10)
    picture.savefig(path, dpi=100)
