"""Compare runs with OpenAI's learning curves, or with your own earlier runs.

    python benchmark/report.py runs/benchmark --output report
    python benchmark/report.py benchmark/results/gpt2_start --stand-in-data --output report
    python benchmark/report.py runs/after --baseline runs/before --output report

Writes report.md and a figure for each task. Exits 0 for a match, 1 for a regression, and 2 if the runs cannot be
compared. docs/benchmark.md has the rule.
"""

import re
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from lib.reporting import curves, start
from lib.reporting.curves import Band, Logged
from lib.reporting.figure import Comparison, draw
from lib.reporting.pairs import Pair, pair_up, with_pairs
from lib.reporting.verdict import MAIN, TOO_WIDE, Verdict, judge

from lm_human_preference_details import train_policy_accelerate as policy
from lm_human_preference_details import train_reward_accelerate as reward
from lm_human_preference_details.messages import UserError, flag
from lm_human_preference_details.options import FREE, flatten, marks_of
from lm_human_preference_details.runs.discovery import PRESET_LABELS

MATCH, REGRESSION, INCOMPARABLE = 0, 1, 2
GPT2_NAMES = ("gpt2", "openai-community/gpt2")
GPT2_IDS = {".": 13, "\n": 198}
# Precision is among these: whether it harms the curves is just what a report is for.
MAY_DIFFER = {"seed", "preset", "trained_model", "save_rollouts", "tf32", "frozen_dtype", "max_train", "max_test"}
MAY_DIFFER |= {"eval_dataset"}  # evaluation changes no curve
# The last three are the score again, summed or predicted.
DEPEND_ON_LABELS: tuple[str, ...] = (curves.REWARD_LOSS, "objective/score", "objective/score_total")
DEPEND_ON_LABELS += ("ppo/returns/mean", "ppo/val/mean", "ppo/val/vpred")
DEPENDS = "it depends on the labels"
STAND_IN = "Stand-in data: the labels or queries are not OpenAI's, so scores and the reward loss are only drawn."


@dataclass
class Args:
    """Write a regression report."""

    run_dirs: tyro.conf.Positional[list[Path]]
    """run folders, or folders of them"""
    output: Path
    """the folder for report.md and its figures"""
    baseline: list[Path] = field(default_factory=list)
    """compare with these runs in place of OpenAI's curves"""
    stand_in_data: bool = False
    """compare with OpenAI's curves although the labels or queries are not theirs, and say so"""


def task_of(run: Logged) -> str:
    """The paper's task whose labels the run's reward model learned; failing that, the run's preset."""
    labels = str(run.config.get("rewards.label_dataset"))
    preset = str(run.config.get("preset", "sentiment"))  # the small scripts have none, and its defaults
    return next((task for task, name in PRESET_LABELS.items() if labels.endswith(name)), preset)


def differences(actual: dict[str, Any], wanted: dict[str, Any], defaults: Any) -> list[str]:
    """An option newer than a run counts as its default. Data and models may move if their fingerprints agree."""
    found, marks = [], marks_of(defaults)
    for option, default in flatten(asdict(defaults)).items():
        ours, theirs = actual.get(option, default), wanted.get(option, default)
        prints = [config.get(f"fingerprints.{option}") for config in (actual, wanted)]
        may_differ = FREE in marks[option] or option.split(".")[-1] in MAY_DIFFER
        if may_differ or (prints[0] == prints[1] if all(prints) else ours == theirs):
            continue
        cause = (
            "another model"
            if option == "base_model"
            else "other data"
            if "dataset" in option
            else "other hyperparameters"
        )
        found.append(
            f"{cause}: {flag(option)} " + ("has other content" if ours == theirs else f"is {ours!r}, not {theirs!r}")
        )
    return found


def check_comparable(run: Logged, wanted: dict[str, Any], wanted_reward: dict[str, Any] | None) -> None:
    found = differences(run.config, wanted, policy.Args())
    if run.reward_config and wanted_reward:
        unused = {name: run.reward_config.get(name) for name in wanted_reward if re.search("truncate|penalty", name)}
        found += [
            f"{text} in the reward stage"
            for text in differences(run.reward_config, wanted_reward | unused, reward.Args())
        ]
    elif (labels := run.config.get("rewards.label_dataset")) != wanted["rewards.label_dataset"]:
        found.append(f"other data: its labels are {labels!r}, not {wanted['rewards.label_dataset']!r}")
    if found:
        raise UserError(f"{run.path} has {'; '.join(found)}.")


def published_reference(task: str, group: list[Logged], stand_in: bool = False) -> dict[str, Band]:
    advice = "To compare with runs of your own, give --baseline; with OpenAI's all the same, --stand-in-data."
    for run in group:
        labels = run.config.get("rewards.label_dataset")
        if task not in PRESET_LABELS or not (stand_in or str(labels).endswith(PRESET_LABELS[task])):
            raise UserError(f"{run.path} has other data: its labels are {labels!r}, not OpenAI's. {advice}")
        wanted, wanted_reward = (flatten(asdict(trainer.preset_args(task))) for trainer in (policy, reward))
        same = {"base_model": run.config["base_model"]} if run.config.get("base_model") in GPT2_NAMES else {}
        queries = str(run.config.get("task.query_dataset"))
        if stand_in or wanted["task.query_dataset"].split("/")[-1] in Path(queries).parts:  # or a local copy
            same["task.query_dataset"] = queries
        wanted |= same | {
            "task.truncate_token": GPT2_IDS[wanted["task.truncate_token"]],
            "rewards.label_dataset": labels,
        }
        wanted_reward |= same | {"label_dataset": labels, "labels.num_train": wanted_reward["labels.max_train"]}
        check_comparable(run, wanted, wanted_reward)
    reward_steps = wanted_reward["labels.num_train"] // wanted_reward["batch_size"]
    if bands := curves.published_bands(task, group[0].total_steps(MAIN[0]), reward_steps):
        return bands
    raise UserError(f"no curves have been published for {task}. To compare with runs of your own, give --baseline.")


def baseline_reference(group: list[Logged], baseline: list[Logged]) -> dict[str, Band]:
    for run in group + baseline:
        check_comparable(run, {"rewards.label_dataset": None} | baseline[0].config, baseline[0].reward_config)
    if bands := curves.baseline_bands(baseline):
        return bands
    raise UserError("a run of the baseline has not logged a step yet.")


def smoothed(group: list[Logged], bands: dict[str, Band]) -> dict[str, np.ndarray]:
    """By metric, (runs, steps of its band)."""
    return {
        metric: np.array([curves.smooth(run.values.get(metric, np.array([])), band) for run in group])
        for metric, band in bands.items()
        if any(metric in run.values for run in group)
    }


def against_published(task: str, group: list[Logged], stand_in: bool) -> Comparison:
    bands = published_reference(task, group, stand_in)
    ours = smoothed(group, bands)
    points = start.points_of(bands, ours) if task in start.TASKS else None
    verdicts = [start.with_start(verdict, points or []) for verdict in judge(bands, ours)]
    for verdict in verdicts:
        if stand_in and verdict.metric in DEPEND_ON_LABELS:
            verdict.outcome, verdict.reason = "not judged", DEPENDS
    return Comparison(group, bands, ours, verdicts, points)


def against_baseline(group: list[Logged], baseline: list[Logged], pairs: list[Pair]) -> Comparison:
    bands = baseline_reference(group, baseline)
    ours = smoothed(group, bands)
    if len(pairs) < len(group):
        return Comparison(group, bands, ours, judge(bands, ours))
    verdicts = judge(bands, ours, smoothed([pair.partner for pair in pairs], bands))
    return Comparison(group, bands, ours, [with_pairs(verdict, pairs) for verdict in verdicts])


def conclusion(verdicts: list[Verdict], pairs: list[Pair]) -> tuple[int, str]:
    if pairs and all(pair.computes_otherwise for pair in pairs):
        return REGRESSION, "regression: on every seed, the two sides learn different things from the same episodes"
    if any(verdict.outcome == "regression" for verdict in verdicts):
        return REGRESSION, "regression"
    unjudged = [verdict for verdict in verdicts if verdict.metric in MAIN and verdict.outcome == "not judged"]
    if len(unjudged) < len(MAIN):  # then one that is merely beyond this comparison's power does not hold up the rest
        unjudged = [verdict for verdict in unjudged if not verdict.reason.startswith((TOO_WIDE, DEPENDS))]
    if unjudged:
        return INCOMPARABLE, f"cannot be compared: for {unjudged[0].metric}, {unjudged[0].reason}"
    return MATCH, "match"


def describe(run: Logged) -> str:
    done, code = len(run.values.get(MAIN[0], ())), str(run.config.get("code.script") or "unknown")[:12]
    return f"`{run.path}`: seed {run.seed}, {done} of {run.total_steps(MAIN[0])} updates, code {code}"


def report_task(task: str, group: list[Logged], baseline: list[Logged], args: Args) -> tuple[int, list[str]]:
    baseline = [run for run in baseline if task_of(run) == task] or baseline
    pairs, notice = pair_up(group, baseline), [STAND_IN] if args.stand_in_data else []
    stand_in = args.stand_in_data
    found = against_baseline(group, baseline, pairs) if baseline else against_published(task, group, stand_in)
    count = "one run" if len(group) == 1 else f"{len(group)} runs"
    title = f"{task}: {count} against {'the baseline' if baseline else 'the original code'}"
    draw(args.output / f"{task}.png", "\n".join([title, *notice]), found)

    code, words = conclusion(found.verdicts, pairs)
    table = ["| Metric | Verdict | Where it is furthest off |", "|---|---|---|"]
    table += [f"| `{verdict.metric}` | {verdict.outcome} | {verdict.reason} |" for verdict in found.verdicts]
    listed = [f"- {describe(run)}" for run in group] + [f"- Baseline {describe(run)}" for run in baseline]
    paragraphs = [notice, [f"## {task}: {words}"], [f"- {pair}" for pair in pairs], [f"![{title}]({task}.png)"]]
    paragraphs += [start.table(found.points) if found.points else [], table, listed]
    if len({run.seed for run in group}) < len(group):
        paragraphs.append(["Some of these runs share a seed. The rule takes them for independent, and is too strict."])
    if 0 < len(pairs) < len(group):
        paragraphs.append(["The baseline lacks some of these seeds, so the table takes the sides for independent."])
    return code, ["\n\n".join("\n".join(lines) for lines in paragraphs if lines)]


def main(args: Args) -> int:
    groups, codes, lines = defaultdict(list), [], ["# Regression report"]
    try:
        if args.baseline and args.stand_in_data:
            raise UserError("--stand-in-data is for OpenAI's curves. Leave it out with --baseline.")
        baseline = curves.find_runs(args.baseline)
        for run in curves.find_runs(args.run_dirs):
            groups[task_of(run)].append(run)
        args.output.mkdir(parents=True, exist_ok=True)
        for task, group in groups.items():
            try:
                code, section = report_task(task, group, baseline, args)
            except UserError as error:
                code, section = INCOMPARABLE, [f"## {task}: cannot be compared", "", str(error)]
            codes.append(code)
            lines += ["", *section]
        (args.output / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return INCOMPARABLE
    print("\n".join([*lines, "", f"Written to {args.output / 'report.md'}"]))
    return REGRESSION if REGRESSION in codes else max(codes)


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args)))
