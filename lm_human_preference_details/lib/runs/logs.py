"""A stage's JSON Lines logs, and what follows them: curves.png and W&B. Only the main process writes them."""

import json
import math
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from lm_human_preference_details.lib.messages import first_line, say
from lm_human_preference_details.lib.runs import display, files
from lm_human_preference_details.lib.runs.tracking import Tracker

NAMES = ("metrics.jsonl", "samples.jsonl", "rollouts.jsonl", "edits.jsonl")
SECONDS_BETWEEN_PLOTS = 60


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The steps that a stage has logged. It may be writing the next one just now."""
    path = folder / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except (OSError, ValueError) as error:
        raise files.damaged(path, first_line(error)) from None


def end_of_steps(path: Path, steps: int) -> tuple[int, int]:
    """The bytes and lines of a log that cover the first `steps` steps. After a kill, half a line may follow."""
    size = lines = 0
    with path.open("rb") as file:
        for line in file:
            step = re.match(rb'{"step": (\d+),', line)
            if int(step[1]) >= steps if step else not line.endswith(b"\n"):
                break
            try:
                json.loads(line)["step"]
            except (ValueError, KeyError, TypeError):
                raise files.damaged(path, f"line {lines + 1} is cut short or is not a record") from None
            size = size + len(line)
            lines = lines + 1
    return size, lines


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.next_plot = time.monotonic() + SECONDS_BETWEEN_PLOTS
        self.tracker: Tracker | None = None

    def paths(self) -> list[Path]:
        return [path for name in NAMES if (path := self.folder / name).exists()]

    def rewind(self, steps: int) -> None:
        """Drop what was logged after the checkpoint: those steps are about to be taken again."""
        ends = {path: end_of_steps(path, steps) for path in self.paths()}
        metrics = self.folder / NAMES[0]
        if (lines := ends.get(metrics, (0, 0))[1]) != steps:
            raise files.damaged(metrics, f"it has {lines} of the checkpoint's {steps} steps")
        for path, (size, _) in ends.items():
            os.truncate(path, size)

    def set_aside(self) -> None:
        """With no checkpoint the stage starts again, and its logs and snapshots are kept apart."""
        if any(path.stat().st_size for path in self.paths()) or (self.folder / "snapshots").exists():
            folder = Path(tempfile.mkdtemp(dir=self.folder, prefix=time.strftime("earlier-logs-%Y%m%d-%H%M%S-")))
            for path in [*self.paths(), *self.folder.glob("curves.png"), *self.folder.glob("snapshots")]:
                path.rename(folder / path.name)
            say(f"{self.folder} has no checkpoint, so it starts again. What it had logged is now in {folder}")

    def append(self, name: str, records: list[dict[str, Any]]) -> None:
        """JSON has no NaN, so a statistic that is undefined is written as null."""
        with (self.folder / name).open("a", encoding="utf-8") as file:
            for record in records:
                defined = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
                file.write(json.dumps(defined) + "\n")

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        self.append("metrics.jsonl", [metrics])
        if self.tracker:
            self.tracker.log(metrics)
        if time.monotonic() > self.next_plot:
            self.draw()

    def draw(self) -> None:
        display.draw_curves(self.folder / "curves.png", read_metrics(self.folder))
        self.next_plot = time.monotonic() + SECONDS_BETWEEN_PLOTS
