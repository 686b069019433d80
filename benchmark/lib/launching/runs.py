"""One seed of a plan: its folder, its commands, and what it has logged so far."""

import re
from dataclasses import dataclass
from pathlib import Path

from lib.launching.plans import TRAINED_MODEL, Plan


@dataclass
class Run:
    plan: Plan
    seed: int
    folder: Path
    base: "Run | None" = None  # the run whose reward model this one uses, if its plan shares one
    is_finished: bool = False
    is_continued: bool = False  # it goes on from a checkpoint of an earlier command
    problem: str | None = None  # why it gets no verdict

    @property
    def commands(self) -> list[list[str]]:
        """Each is a script and its flags. They run one after the other."""
        planned = self.plan.commands
        commands = [planned["both"]] if "both" in planned else list(planned.values())
        flags = [f"--seed={self.seed}", f"--run-dir={self.folder}"]
        if self.base:
            flags.insert(0, f"--rewards.trained-model={self.reward_model}")
        return [command + flags for command in commands]

    @property
    def reward_model(self) -> str:
        if self.base:
            return self.base.reward_model
        return self.plan.all_options.get(TRAINED_MODEL) or str(self.folder / "reward/model")

    @property
    def last_stage(self) -> Path:
        """The folder of the stage that trains the policy."""
        return self.folder / ("dpo" if self.plan.tier == "dpo" else "policy")

    @property
    def model(self) -> Path:
        return self.last_stage / "model"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def metrics(self) -> list[str]:
        """The whole lines that the last stage has logged."""
        path = self.last_stage / "metrics.jsonl"
        return path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []


def seconds_trained(folder: Path) -> int:
    """Over the stages of the run in this folder. A copy may log in a form of its own, so its lines are searched."""
    total = 0
    for path in folder.glob("*/metrics.jsonl"):
        times = re.findall(r'"elapsed/time": (\d+)', path.read_text(errors="replace"))
        total += max(map(int, times), default=0)
    return total
