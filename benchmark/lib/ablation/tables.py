"""What ablate.py prints at its end: samples of each arm, the verdicts, and where each policy has got to."""

from typing import Any

import numpy as np

from lib import markdown
from lib.ablation.arms import BASE
from lib.ablation.effects import UNTRAINED, interval_of, sorted_arms, yardstick_of
from lib.ablation.figures import Results


def summary(results: Results, episodes: int) -> str:
    """`episodes` were sampled from each policy."""
    caveats = [f"Note that {caveat}." for caveat in results[BASE]["caveats"]]
    paragraphs = [samples(results), *caveats, verdicts(results), ends(results, episodes), peaks(results)]
    return "\n\n".join(filter(None, paragraphs))


def samples(results: Results) -> str:
    first_seed = 0
    lines = ["What each arm writes in the end, in the first seed and from the same random numbers:", "  The queries"]
    for query, _ in results[BASE]["samples"][first_seed]:
        lines.append(f"    {query!r}")
    for arm in results.values():
        lines.append(f"  The responses of {arm['label']}")
        lines += [f"    {response!r}" for _, response in arm["samples"][first_seed]]
    return "\n".join(lines)


def with_interval(difference: float | None, interval: list[float] | None) -> str:
    if difference is None:
        return ""
    if interval is None:
        return f"{difference:+.3f}"
    return f"{difference:+.3f} ({interval[0]:+.3f} to {interval[1]:+.3f})"


def with_range(values: list[float]) -> str:
    return f"{np.mean(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def verdicts(results: Results) -> str:
    rows = []
    for name in sorted_arms(results):
        arm = results[name]
        change = with_interval(arm["difference"], arm["interval"])
        rows.append([arm["label"], arm["verdict"], change, f"{np.mean(arm['kl']):.2f}", arm["note"]])
    reward = yardstick_of(results).replace("_", " ")
    table = markdown(["Arm", "Verdict", f"Change in {reward} at equal KL (95% interval)", "KL", "Note"], rows)
    return table and f"Each arm against the control ({results[BASE]['label']}), at the arm's own KL:\n{table}"


def ends(results: Results, episodes: int) -> str:
    """The control's other runs are among them, so that one which has missed its target shows."""
    base = results[BASE]
    policies = {"untrained model": base["curve"][UNTRAINED]}
    for name, point in base["curve"].items():
        if name != UNTRAINED and "update" not in point:
            policies[f"{base['label']}, {point['label']}"] = point
    rows = [*policies.items(), *((arm["label"], arm) for arm in results.values())]
    rows.sort(key=lambda row: np.mean(row[1]["kl"]))
    reward = yardstick_of(results)
    header = ["Policy", "KL", reward.replace("_", " ").capitalize(), "Entropy of a response"]
    table = [[label, *(f"{np.mean(each[name]):.2f}" for name in ("kl", reward, "entropy"))] for label, each in rows]
    if any(sum(each["unended"]) for _, each in rows):
        header.append(f"Did not end, of {episodes * len(base['kl'])}")
        for cells, (_, each) in zip(table, rows, strict=True):
            cells.append(str(sum(each["unended"])))
    return f"Where each policy ends, as means over the seeds:\n{markdown(header, table)}"


def peaks(results: Results) -> str:
    reward = yardstick_of(results)
    words = reward.replace("_", " ")
    header = ["Arm", f"Highest {words} (range)", "At KL", "Above the control's (95% interval)"]
    header += [f"Final {words} (range)", "Own score at the peak", "Final own score"]
    rows = [peak_row(arm, results[BASE], reward) for arm in results.values() if "peak" in arm]
    table = markdown(header, rows)
    return table and f"Each arm's best snapshot, and what further training made of it:\n{table}"


def peak_row(arm: dict[str, Any], base: dict[str, Any], reward: str) -> list[str]:
    peak = arm["peak"]
    lead = ""
    if arm is not base and "peak" in base:
        differences = np.subtract(peak[reward], base["peak"][reward])
        lead = with_interval(differences.mean(), interval_of(differences))
    own_scores = [f"{np.mean(each['own_score']):.2f}" if "own_score" in each else "" for each in (peak, arm)]
    kl = f"{np.mean(peak['kl']):.1f}"
    return [arm["label"], with_range(peak[reward]), kl, lead, with_range(arm[reward]), *own_scores]
