"""Compare runs with OpenAI's learning curves, or with your own earlier runs.

    python benchmark/report.py runs/benchmark --output report
    python benchmark/report.py runs/after --baseline runs/before --output report

Writes report.md and a figure for each task. Exits 0 for a match, 1 for a regression, and 2 if the runs cannot be
compared. docs/benchmark.md has the rules.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tyro
from lib import markdown
from lib.reporting import curves, mini, settings, start
from lib.reporting.curves import Band, Logged
from lib.reporting.figure import PANELS, Comparison, draw
from lib.reporting.pairs import Pair, pair_up, with_pairs
from lib.reporting.verdict import MAIN, NOT_LOGGED, TOO_WIDE, Verdict, judge

from lm_human_preference_details.lib.messages import UserError
from lm_human_preference_details.lib.runs.discovery import PRESET_LABELS

MATCH = 0
REGRESSION = 1
INCOMPARABLE = 2
OPENAI = "OpenAI's code"
# The last three are the score again, summed or predicted.
DEPEND_ON_LABELS: tuple[str, ...] = (curves.REWARD_LOSS, "objective/score", "objective/score_total")
DEPEND_ON_LABELS += ("ppo/returns/mean", "ppo/val/mean", "ppo/val/vpred")
DEPENDS = "it depends on the labels"
STAND_IN = "Stand-in data: the labels or queries are not OpenAI's, so scores and the reward loss are not judged."
IS_IT_BETTER = (
    "A difference is not always for the worse. To learn whether a copy of a small script is better, run "
    "`python benchmark/ablate.py --scripts FILE -- --preset mini`."
)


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
    edited: tyro.conf.Suppress[bool] = False
    """set by launch.py for a user's script: a default that it has changed is an edit, and is judged like any other"""
    caveats: list[str] = field(default_factory=list)
    """set by launch.py: what the verdict must say of the code that was run"""


def other_settings(task: str, group: list[Logged], baseline: list[Logged], args: Args) -> list[str]:
    """Refuse runs whose settings are not the reference's. Those of an edited script are only listed."""
    if not baseline and task not in (*PRESET_LABELS, "mini"):
        raise UserError(
            f"{group[0].path} has other data: its labels are {group[0].labels!r}, not OpenAI's. To compare with "
            "runs of your own, give --baseline; with OpenAI's all the same, --stand-in-data."
        )
    listed: list[str] = []
    for run in group + baseline:
        if baseline:
            found = settings.differences(run, baseline[0].config, baseline[0].reward_config)
        else:
            found = settings.differences_from_preset(run, task, args.stand_in_data)
        if found and not (args.edited and all(text.startswith("other hyperparameters") for text in found)):
            raise UserError(f"{run.path} has {'; '.join(found)}.")
        listed += found
    return [f"the script has {text}" for text in dict.fromkeys(listed)]


def limits_of(task: str, found: Comparison) -> list[str]:
    """What else keeps a verdict from being a plain one."""
    limits = []
    if missing := [verdict.metric for verdict in found.verdicts if verdict.outcome == NOT_LOGGED]:
        limits.append(f"not logged: {', '.join(missing)}")
    contents = [[run.config.get(f"{kind}.base_model") for kind in settings.KINDS] for run in found.group]
    if task == "mini" and not all(map(any, contents)):
        limits.append("a run knows its model and data only by their names")
    if len({(run.tier, run.config.get("code.script")) for run in found.group}) > len({run.tier for run in found.group}):
        limits.append("the runs are of different scripts")
    return limits


def smoothed(group: list[Logged], bands: dict[str, Band]) -> dict[str, np.ndarray]:
    """By metric, (runs, steps of its band)."""
    return {
        metric: np.array([curves.smooth(run.values.get(metric, np.array([])), band) for run in group])
        for metric, band in bands.items()
        if any(metric in run.values for run in group)
    }


def against_mini(group: list[Logged]) -> Comparison:
    verdicts = mini.judge(mini.openai_curves(), [run.values for run in group])
    is_finished = all(len(run.values.get("step", ())) == mini.openai_curves()[MAIN[0]].shape[1] for run in group)
    for verdict in verdicts:
        if verdict.outcome == "match" and not is_finished:
            verdict.outcome = "not judged"
            verdict.reason = "a run has not finished"
    return Comparison(group, OPENAI, mini.bands(PANELS), verdicts)


def against_published(task: str, group: list[Logged], stand_in: bool) -> Comparison:
    reward_steps = 156  # only the two style tasks have a published curve of that stage
    bands = curves.published_bands(task, group[0].total_steps(MAIN[0]), reward_steps)
    if not bands:
        raise UserError(f"no curves have been published for {task}. To compare with your own runs, give --baseline.")
    ours = smoothed(group, bands)
    points = start.points_of(bands, ours) if task in start.TASKS else None
    verdicts = [start.with_start(verdict, points or []) for verdict in judge(bands, ours)]
    for verdict in verdicts:
        if stand_in and verdict.metric in DEPEND_ON_LABELS:
            verdict.outcome = "not judged"
            verdict.reason = DEPENDS
    return Comparison(group, OPENAI, bands, verdicts, points)


def against_baseline(group: list[Logged], baseline: list[Logged], pairs: list[Pair]) -> Comparison:
    if not (bands := curves.baseline_bands(baseline)):
        raise UserError("a run of the baseline has not logged a step yet.")
    ours = smoothed(group, bands)
    if len(pairs) < len(group):
        return Comparison(group, "the baseline", bands, judge(bands, ours))
    verdicts = judge(bands, ours, smoothed([pair.partner for pair in pairs], bands))
    return Comparison(group, "the baseline", bands, [with_pairs(verdict, pairs) for verdict in verdicts])


def conclusion(found: Comparison, pairs: list[Pair]) -> tuple[int, str]:
    """The exit status, and the verdict as one sentence."""
    runs = "this run" if len(found.group) == 1 else f"these {len(found.group)} runs"
    if pairs and all(pair.computes_otherwise for pair in pairs):
        return REGRESSION, "regression, as on every seed the two sides learn different things from the same episodes."
    outcomes = [verdict.outcome for verdict in found.verdicts]
    judged = f"{outcomes.count('match') + outcomes.count('regression')} metrics that were judged"
    if count := outcomes.count("regression"):
        return REGRESSION, f"regression, as {found.reference} differs from {runs} in {count} of the {judged}."
    unjudged = [verdict for verdict in found.verdicts if verdict.metric in MAIN and verdict.outcome != "match"]
    if len(unjudged) < len(MAIN):  # then one that is merely beyond this comparison's power does not hold up the rest
        unjudged = [verdict for verdict in unjudged if not verdict.reason.startswith((TOO_WIDE, DEPENDS))]
    if unjudged:
        return INCOMPARABLE, f"cannot be compared, for {unjudged[0].metric}: {unjudged[0].reason or NOT_LOGGED}."
    return MATCH, f"match, as {found.reference} agrees with {runs} in all {judged}."


def describe(run: Logged) -> str:
    done = len(run.values.get("step", ()))
    code = str(run.config.get("code.script") or "unknown")[:12]
    return f"`{run.path}`: seed {run.seed}, {done} of {run.total_steps(MAIN[0])} updates, code {code}"


def table(verdicts: list[Verdict]) -> str:
    rows = [[f"`{verdict.metric}`", verdict.outcome, verdict.reason] for verdict in verdicts]
    return markdown(["Metric", "Verdict", "Where it is furthest off"], rows)


def report_task(task: str, group: list[Logged], baseline: list[Logged], args: Args) -> tuple[int, str]:
    baseline = [run for run in baseline if settings.task_of(run) == task] or baseline
    limits = other_settings(task, group, baseline, args)
    pairs = pair_up(group, baseline)
    if baseline:
        found = against_baseline(group, baseline, pairs)
    else:
        found = against_mini(group) if task == "mini" else against_published(task, group, args.stand_in_data)
    code, sentence = conclusion(found, pairs)
    if limits := args.caveats + limits + limits_of(task, found):
        sentence = sentence.replace(",", f" ({'; '.join(limits)}),", 1)
    title = f"{task}: our runs against {found.reference}"
    picture = f"{task.replace(' ', '_')}.png"
    draw(args.output / picture, f"{title}\n{STAND_IN}" if args.stand_in_data else title, found)

    notes = [STAND_IN] if args.stand_in_data else []
    if code == REGRESSION and (baseline or args.edited):
        notes.append(IS_IT_BETTER)
    if len({(run.tier, run.seed) for run in group}) < len(group):
        notes.append("Some of these runs share a seed. The rule takes them for independent, and is too strict.")
    if 0 < len(pairs) < len(group):
        notes.append("The baseline lacks some of these seeds, so the table takes the sides for independent.")
    listed = [f"- {describe(run)}" for run in group] + [f"- Baseline {describe(run)}" for run in baseline]
    paragraphs = [[f"## {task}: {sentence}"], [f"![{title}]({picture})"], notes, [f"- {pair}" for pair in pairs]]
    paragraphs += [[start.table(found.points)] if found.points else [], [table(found.verdicts)], listed]
    return code, "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def main(args: Args) -> int:
    groups = defaultdict(list)
    codes = []
    sections = []
    try:
        (args.output / "report.md").unlink(missing_ok=True)  # an earlier verdict must not outlast a failure
        if args.baseline and args.stand_in_data:
            raise UserError("--stand-in-data is for OpenAI's curves. Leave it out with --baseline.")
        baseline = curves.find_runs(args.baseline)
        for run in curves.find_runs(args.run_dirs):
            if any(run.path.samefile(other.path) for other in baseline):
                raise UserError(f"{run.path} is in the baseline too, and would be compared with itself.")
            groups[settings.task_of(run, args.stand_in_data)].append(run)
        args.output.mkdir(parents=True, exist_ok=True)
        for task, group in groups.items():
            try:
                code, section = report_task(task, group, baseline, args)
            except UserError as error:
                code = INCOMPARABLE
                section = f"## {task}: cannot be compared.\n\n{error}"
            codes.append(code)
            sections.append(section)
        (args.output / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return INCOMPARABLE
    headlines = [section.partition("\n")[0].removeprefix("## ") for section in sections]
    print(*sections, *headlines, f"The report is {args.output / 'report.md'}", sep="\n\n")
    return REGRESSION if REGRESSION in codes else max(codes)


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args)))
