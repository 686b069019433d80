"""Trainers that take the mini task's flags, start in no time, and only write down what they have seen."""

import json
import os
import py_compile
from pathlib import Path

TRAINER = """
import json, os, pathlib, sys, time
from dataclasses import asdict, dataclass, field
import tyro

@dataclass
class Task:
    query_dataset: str = "bookcorpus/bookcorpus"
    shuffle: bool = True
    query_length: int = 64
    response_length: int = 24
    start_text: str | None = None
    end_text: str | None = None
    truncate_after: int = 16

@dataclass
class Labels:
    num_train: int = 4992

@dataclass
class Rewards:
    trained_model: str | None = None
    kl_target: float = 6.0
    kl_horizon: int = 10000

@dataclass
class PPO:
    total_episodes: int = 1_000_000
    batch_size: int = 512
    lr: float = 1e-5

@dataclass
class Args:
    base_model: str = "openai-community/gpt2"
    run_dir: str = ""
    seed: int = 1
    task: Task = field(default_factory=Task)
    {options}

def train(args):
    stage = pathlib.Path(args.run_dir, "{stage}")
    stage.mkdir(parents=True)
    seen = {expression}
    (stage / "config.json").write_text(json.dumps(asdict(args) | dict(format_version=1, code=dict())))
    (stage / "metrics.jsonl").write_text(json.dumps(dict(step=0, seen=seen) | {{"elapsed/time": {seconds}}}) + "\\n")
    (stage / "model").mkdir()
    (stage / "model/model.safetensors").touch()

if __name__ == "__main__":
    train(tyro.cli(Args))
"""
OPTIONS = {
    "reward": [
        "label_dataset: str = 'sentiment/offline_5k.json'",
        "labels: Labels = field(default_factory=Labels)",
        "micro_batch_size: int = 8",
        "lr: float = 5e-5",
    ],
    "policy": [
        "rewards: Rewards = field(default_factory=Rewards)",
        "ppo: PPO = field(default_factory=PPO)",
        "exp_name: str = ''",
        "no_baseline: bool = False",
    ],
}
SIGN = "__import__('helpers.shaping').shaping.SIGN"


def write_trainers(policy="0", reward="0", seconds=1):
    """Into mine/. Each trainer evaluates its expression, and logs the value."""
    Path("mine/helpers").mkdir(parents=True, exist_ok=True)
    Path("mine/helpers/shaping.py").write_text("SIGN = +1")
    for stage, expression in {"reward": reward, "policy": policy}.items():
        options = "\n    ".join(OPTIONS[stage])
        text = TRAINER.format(stage=stage, options=options, expression=expression, seconds=seconds)
        Path(f"mine/train_{stage}.py").write_text(text)


def flip_the_sign():
    """The file keeps its size and its time, so Python would run its .pyc."""
    py_compile.compile(file := "mine/helpers/shaping.py")
    before = os.stat(file)
    Path(file).write_text("SIGN = -1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def seen_by(folders, stage="policy"):
    return [json.loads(Path(folder, stage, "metrics.jsonl").read_text())["seen"] for folder in folders]
