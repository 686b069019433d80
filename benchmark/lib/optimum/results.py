"""exact.py's results, as a verdict for each arm, a table and a figure."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lib import markdown
from lib.ablation import mistakes
from lib.optimum.task import Task

Results = dict[str, dict[str, Any]]  # arm: figure: a value for each seed
FULL = "full"  # the full script as it is, against which the other arms are judged
SHORT = 2  # an arm falls short if it leaves this many times as much of the distance


def describe(arm: str) -> str:
    """Only the arms of --details have a number for a name."""
    return mistakes.describe(int(arm)) if arm.isdecimal() else arm


def left(arm: dict[str, Any], figure: str = "gap_closed") -> float:
    return 1 - float(np.mean(arm[figure]))


def falls_short(results: Results, arm: str) -> bool:
    return FULL in results and left(results[arm]) > SHORT * left(results[FULL])


def verdict(results: Results, arm: str) -> str:
    own = results[arm]
    if arm == FULL or FULL not in results:
        return ""
    if own["gap_closed"] == results[FULL]["gap_closed"]:
        return "changed nothing"
    if not falls_short(results, arm):
        return "does not matter"
    if "gap_closed_longer" not in own:
        return "falls short"
    if left(own, "gap_closed_longer") <= SHORT * left(results[FULL]):
        return "slower"
    return "wrong answer" if left(own, "gap_closed_longer") > left(own) / 2 else "slower, and not there yet"


def percent(values: list[float]) -> str:
    spread = f" ({100 * min(values):.1f} to {100 * max(values):.1f})" if len(values) > 1 else ""
    return f"{100 * np.mean(values):.1f}%{spread}"


def table(results: Results) -> str:
    columns = {
        "gap_closed": "Gap closed",
        "gap_closed_longer": "4 times as long",
        "prediction": "Toward theory's point",
    }
    columns = {name: title for name, title in columns.items() if any(name in arm for arm in results.values())}
    rows = []
    for name, arm in sorted(results.items(), key=lambda item: -left(item[1])):
        figures = [percent(arm[column]) if column in arm else "" for column in columns]
        rows.append([describe(name), *figures, verdict(results, name)])
    return markdown(["Arm", *columns.values(), "Verdict"], rows)


def draw(results: Results, task: Task, beta: float, path: Path) -> None:
    distance, frontier = (figure := Figure(figsize=(13, 5.5), layout="constrained")).subplots(1, 2)
    optimal = np.array([task.point(task.optimum(beta * factor)) for factor in np.geomspace(0.2, 200, 60)])
    frontier.plot(*optimal.T, "k--", linewidth=1, label="the optimum for each β")
    frontier.plot(*task.point(task.optimum(beta)), "k*", markersize=14, label=f"the optimum for β = {beta:g}", zorder=4)
    colours = (f"C{n}" for n in range(len(results)))
    for name, arm in sorted(results.items(), key=lambda item: -left(item[1])):
        done, gap, kl, reward = np.array(arm["path"]).T
        style: dict[str, Any] = {"color": "0.75", "linewidth": 0.8}
        if name == FULL:
            style = {"color": "k", "linewidth": 2, "label": name, "zorder": 3}
        elif len(results) < 9 or verdict(results, name) in ("wrong answer", "falls short"):
            style = {"color": next(colours), "label": describe(name), "zorder": 2.5}
        distance.plot(100 * done, 1 - gap, **style)
        frontier.plot(kl, reward, marker="o", markevery=[-1], **style | {"label": None})
    distance.set(xlabel="% of the run", ylabel="KL(π, π*) / KL(ρ, π*)", yscale="log", title="Distance from the optimum")
    frontier.set(xlabel="KL(π, ρ), nats", ylabel="mean reward", title="The path under the frontier")
    figure.legend(loc="outside lower center", ncols=3, fontsize=9)
    figure.savefig(path, dpi=90)
