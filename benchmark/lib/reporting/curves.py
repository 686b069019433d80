"""Learning curves from run folders and from the published reference, smoothed alike."""

import csv
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.messages import UserError
from lm_human_preference_details.lib.options import flatten
from lm_human_preference_details.lib.runs.config import read_config

REFERENCE = Path(__file__).parents[2] / "reference"
REFERENCE_SEEDS = 10
REWARD_LOSS = "train_reward/minibatch/loss"  # the reference's name for the reward stage's `loss`


@dataclass
class Logged:
    """One run folder. Its configs are flat: "ppo.lr"."""

    path: Path
    config: dict[str, Any]
    reward_config: dict[str, Any] | None
    values: dict[str, np.ndarray]  # by metric, one number a step so far

    @property
    def seed(self) -> Any:
        return self.config.get("seed")

    @property
    def tier(self) -> str:
        return "full" if "preset" in self.config else "small"

    @property
    def labels(self) -> str:
        return str((self.reward_config or {}).get("label_dataset") or self.config.get("rewards.label_dataset"))

    def total_steps(self, metric: str) -> int:
        if metric == REWARD_LOSS and self.reward_config:
            return self.reward_config["labels.num_train"] // self.reward_config["batch_size"]
        return math.ceil(self.config["ppo.total_episodes"] / self.config["ppo.batch_size"])


@dataclass
class Band:
    """What runs are compared with: one metric's mean and standard deviation over seeds."""

    steps: np.ndarray
    mean: np.ndarray
    std: np.ndarray | None  # None: unknown
    seeds: int
    total_steps: int
    published: bool  # read from a figure, and so smoothed more and known less exactly
    has_spread: np.ndarray | bool = True  # at each step: was `std` published there, and not interpolated?
    window: float = 0.01  # the share of a run over which a curve is smoothed


def is_set_aside(path: Path, top: Path) -> bool:
    """When a script has been edited, its earlier runs move into a hidden folder."""
    return any(part.startswith(".") for part in path.relative_to(top).parts)


def find_runs(paths: list[Path]) -> list[Logged]:
    folders: list[Path] = []
    for path in paths:
        configs = [config for config in sorted(path.rglob("policy/config.json")) if not is_set_aside(config, path)]
        found = [config.parents[1] for config in configs]
        found += [path.resolve().parent] if path.resolve().name == "policy" and (path / "config.json").exists() else []
        if not found:
            raise UserError(f"{path} is not a run whose policy stage has started, nor a folder of such runs.")
        folders += found
    return [read_run(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]


def read_run(folder: Path) -> Logged:
    config = flatten(read_config(folder / "policy/config.json"))
    reward_config = None
    if not all(
        isinstance(config.get(name), int) and config[name] > 0 for name in ("ppo.total_episodes", "ppo.batch_size")
    ):
        raise UserError(f"{folder / 'policy/config.json'} is damaged: it lacks the sizes of the run.")
    values = columns(folder / "policy")
    for stage in (folder / "reward", Path(str(config.get("rewards.trained_model"))).parent):
        if reward_config is None and stage.name == "reward" and (stage / "config.json").exists():
            reward_config = flatten(read_config(stage / "config.json"))
            if "loss" in (logged := columns(stage)):
                values[REWARD_LOSS] = logged["loss"]
    return Logged(folder, config, reward_config, values)


def columns(stage: Path) -> dict[str, np.ndarray]:
    lines = runs.read_metrics(stage)
    try:
        if [line["step"] for line in lines] != list(range(len(lines))):
            raise ValueError("its steps do not count up from 0")
        return {name: np.array([line.get(name) for line in lines], dtype=float) for name in (lines[0] if lines else ())}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{stage / 'metrics.jsonl'} is damaged ({error}).") from None


def centred_mean(values: np.ndarray, half: int) -> np.ndarray:
    window = np.ones(2 * half + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")


def smooth(values: np.ndarray, band: Band) -> np.ndarray:
    """`values` at the band's steps, smoothed as in reference/README.md. NaN where the run has not got far enough."""
    grid = np.linspace(0, band.total_steps - 1, 10_000)
    if not len(values):
        return np.full(len(band.steps), np.nan)
    dense = np.interp(grid, np.arange(len(values)), values, right=np.nan)
    dense = centred_mean(dense, round(band.window * len(grid) / 2))
    if band.published and band.total_steps > 300:
        half = (25 if band.total_steps < 10_000 else 100) * len(grid) // band.total_steps
        dense = np.where(grid > 301, centred_mean(dense, half), dense)
    nearest = np.interp(band.steps, grid, np.arange(len(grid))).round()
    return dense[nearest.astype(int)]


@cache
def published_rows(file: str) -> list[dict[str, str]]:
    return list(csv.DictReader((REFERENCE / file).read_text().splitlines()))


def published_bands(task: str, policy_steps: int, reward_steps: int, file: str = "openai_124m.csv") -> dict[str, Band]:
    rows = [row for row in published_rows(file) if row["task"] == task]
    bands = {}
    for metric in dict.fromkeys(row["metric"] for row in rows):
        own = [
            [float(row[name] or "nan") for name in ("update", "mean", "low", "high")]
            for row in rows
            if row["metric"] == metric
        ]
        steps, mean, low, high = np.array(own).T
        known = np.isfinite(low)
        std = np.interp(steps, steps[known], (high - low)[known] / 2) if known.any() else None
        total = reward_steps if metric == REWARD_LOSS else policy_steps
        bands[metric] = Band(steps, mean, std, REFERENCE_SEEDS, total, published=True, has_spread=known)
    return bands


def baseline_bands(baseline: list[Logged]) -> dict[str, Band]:
    """The metrics that the published reference has, as far as all the baseline's runs have got."""
    bands: dict[str, Band] = {}
    for metric in published_bands("sentiment", 0, 0):
        if all(metric in run.values for run in baseline):
            total = baseline[0].total_steps(metric)
            steps = np.unique(np.linspace(0, total - 1, 100).round())
            band = Band(steps, steps, None, len(baseline), total, published=False)
            seeds = np.array([smooth(run.values[metric], band) for run in baseline])
            reached = np.isfinite(seeds).all(0)
            band.steps = steps[reached]
            band.mean = seeds[:, reached].mean(0)
            band.std = seeds[:, reached].std(0, ddof=1) if len(baseline) > 1 else None
            bands |= {metric: band} if reached.any() else {}
    return bands
