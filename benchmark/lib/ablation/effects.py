"""Each arm's figures -> its verdict against the base, as entries of ablation.json and as tables."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import t as student

from lib import markdown
from lib.ablation.arms import BASE
from lib.ablation.figures import Results
from lib.ablation.measure import Method

BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear difference"
OUT_OF_RANGE = "out of range"
UNTRAINED = "untrained"  # the name of the curve's first point
MOST_SEEDS = 200


def yardstick_of(results: Results) -> str:
    return "true_reward" if "true_reward" in results[BASE] else "score"


def gains(arm: dict[str, Any], curve: list[dict[str, Any]], reward: str) -> np.ndarray:
    """For each seed, the arm's reward less what the base reaches with as much KL.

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


def judge(arm: dict[str, Any], curve: list[dict[str, Any]], reward: str, seeds: Sequence[int]) -> dict[str, Any]:
    """The first point of the `curve` is the base."""
    reach = np.max([point["kl"] for point in curve], axis=0)
    beyond = [
        f"seed {seed} has {kl:.2f}, and the base at most {most:.2f}"
        for seed, kl, most in zip(seeds, arm["kl"], reach, strict=True)
        if not kl <= most
    ]
    if beyond:
        note = f"its KL is out of range: {'; '.join(beyond)}"
        return {"verdict": OUT_OF_RANGE, "difference": None, "interval": None, "note": note}
    each = gains(arm, curve, reward)
    mean = float(each.mean())
    if len(each) < 2:
        return {"verdict": UNCLEAR, "difference": mean, "interval": None, "note": "one seed gives no interval"}
    deviation = float(each.std(ddof=1))
    half = margin(deviation, len(each))
    verdict = BETTER if mean > half else WORSE if mean < -half else UNCLEAR
    note = seeds_to_settle(mean, deviation) if verdict == UNCLEAR else ""
    if arm["kl"] == curve[0]["kl"] and arm[reward] == curve[0][reward]:
        note = "its figures are the base's own, so the change never acts or has no effect"
    return {"verdict": verdict, "difference": mean, "interval": [mean - half, mean + half], "note": note}


def judged(figures: Results, curve_names: list[str], has_penalty: bool, seeds: Sequence[int]) -> Results:
    """The untrained model and the base's runs at other KLs are no arms. They go into its entry, as its `curve`.

    A base that has no KL penalty to vary has no such runs, and its snapshots take their place.
    """
    base = figures[BASE]
    curve = {name: figures[name] for name in (UNTRAINED, *curve_names) if name in figures}
    arms = {name: arm for name, arm in figures.items() if name not in curve}
    if not has_penalty:
        curve |= {f"update-{point['update']}": point for point in base.get("path", [])}
    points = [base, *curve.values()]
    reward = yardstick_of(figures)
    results = {name: {"label": name} | arm | judge(arm, points, reward, seeds) for name, arm in arms.items()}
    results[BASE] |= {"note": "", "curve": curve, "has_penalty": has_penalty}
    return results


def sorted_arms(results: Results) -> list[str]:
    """Those that are out of range come first, and then the worst."""
    differences = {name: arm["difference"] for name, arm in results.items() if name != BASE}
    return sorted(differences, key=lambda name: -math.inf if differences[name] is None else differences[name])


def tables(results: Results, method: Method) -> str:
    base = results[BASE]
    reward = yardstick_of(results)
    words = reward.replace("_", " ")
    verdicts = []
    for name in sorted_arms(results):
        arm = results[name]
        change = "" if arm["difference"] is None else f"{arm['difference']:+.3f}"
        change += " ({:+.3f} to {:+.3f})".format(*arm["interval"]) if arm["interval"] else ""
        verdicts.append([arm["label"], arm["verdict"], change, f"{np.mean(arm['kl']):.2f}", arm["note"]])
    peaks = []
    for arm in results.values():
        if peak := arm.get("peak"):
            columns = [peak[reward], peak["kl"], peak["update"], arm[reward]]
            peaks.append([arm["label"], *(f"{np.mean(x):.3g} ({min(x):.3g} to {max(x):.3g})" for x in columns)])
    unended = ", ".join(f"{arm['label']} {sum(arm['unended'])}" for arm in results.values())
    paragraphs = [
        *(f"Note that {caveat}." for caveat in base["caveats"]),
        f"The base ends at {words} {np.mean(base[reward]):.3f} and KL {np.mean(base['kl']):.2f}.",
        f"Of {method.count * len(base['kl'])} responses, these did not end: {unended}.",
        markdown(["Arm", "Verdict", f"Change in {words} at equal KL (95% interval)", "KL", "Note"], verdicts),
        markdown(["Arm", f"Highest {words} (range over seeds)", "At KL", "At update", f"Final {words}"], peaks),
    ]
    return "\n\n".join(filter(None, paragraphs))
