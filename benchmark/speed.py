"""Time our PPO update and reward step beside TRL's, beside four plain passes, and against the arithmetic floor.

    pip install trl==1.12.0    # optional: without it, ours is still measured
    python benchmark/speed.py --json speed.json

Each contestant runs in a fresh process, on the same model, tokens, micro-batch, precision and threads.
Ours is each trainer's own `train()`, stopped after the last timed step. docs/results.md has the figures.
"""

import importlib.util
import json
import multiprocessing
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from lib.timing import contestants
from lib.timing.workload import RESPONSE_LENGTH, Workload, write_models
from transformers import GPT2Config

from lm_human_preference_details.lib import checks, runs
from lm_human_preference_details.lib.messages import plain_errors
from lm_human_preference_details.lib.models import fit_micro_batch
from lm_human_preference_details.lib.options import Count, Free

Part = Literal["ppo", "memory", "reward", "ending"]


@dataclass
class Args:
    """Time the trainers on GPT-2 124M."""

    json: Path | None = None
    """write the figures here"""
    random_weights: bool = False
    """use GPT-2's shape with random weights, and no network"""
    batch_size: Count = 16
    """episodes in a PPO update"""
    micro_batch_size: Free[Count | None] = None
    """episodes at once, for ours and TRL's alike; None: the trainer's default for this device"""
    num_labels: Count = 4
    """labels in a reward step"""
    repeats: Count = 3
    """timed steps, after one to warm up; the median counts"""
    parts: tuple[Part, ...] = ("ppo", "memory", "reward")
    """what to measure; memory is the peak at ten times the batch; ending is an update whose replies end early"""
    ending_length: Count = 96
    """the response length in that last part"""
    peers: bool = True
    """also time TRL, if it is installed"""
    bf16: bool = False
    """mixed precision, for all contestants but the small scripts"""
    tf32: bool = False
    """TF32, likewise"""
    compile: Free[bool] = False
    """torch.compile, for ours"""
    num_layers: Count = 12
    """fewer than GPT-2's 12 make a quick trial"""


def in_fresh_process(contestant: Callable[[Workload], dict[str, Any]], workload: Workload) -> dict[str, Any]:
    """Peak memory belongs to a process, and so do allocator and library state."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(contestant, workload).result()
    print(f"{contestant.__name__}: {result['seconds']:.2f} s, {result['peak_gb']:.2f} GB", file=sys.stderr)
    return result


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second of the best of several large matrix products."""
    size = 8192 if device.type == "cuda" else 2048
    best = 0.0
    a, b, product = torch.randn(3, size, size, device=device, dtype=dtype)
    for _ in range(12):
        start = time.perf_counter()
        torch.mm(a, b, out=product)[0, 0].item()  # reading a number waits for the device
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


def necessary_flops(config: GPT2Config, query_lengths: list[int], epochs: int) -> float:
    """Of one update: matrix products on real tokens, logits for responses alone, backward as twice forward."""
    D = config.n_embd
    layers = config.n_layer
    R = RESPONSE_LENGTH

    def transformer(tokens: int) -> int:
        return layers * (24 * D * D * tokens + 2 * D * tokens * tokens)

    policy_pass = sum(transformer(Q + R - 1) + 2 * D * config.vocab_size * R for Q in query_lengths)
    scoring = sum(transformer(Q + R) for Q in query_lengths)
    return (2 + 3 * epochs) * policy_pass + scoring  # sampling, the reference, and each epoch


def measure_ppo(workload: Workload, config: GPT2Config, with_trl: bool) -> dict[str, Any]:
    device = runs.connect(tf32=workload.tf32).device
    dtype = torch.bfloat16 if workload.bf16 else torch.float32
    rate = matrix_rate(device, dtype)
    ours = in_fresh_process(contestants.our_ppo, workload)
    rate = max(rate, matrix_rate(device, dtype))
    flops = necessary_flops(config, list(map(len, workload.queries())), workload.epochs)
    figures = {f"ppo_{name}": value for name, value in ours.items()} | {
        "ppo_episodes_per_second": workload.batch_size / ours["seconds"],
        "ppo_necessary_tflop": flops / 1e12,
        "matrix_gflops": rate / 1e9,
        "ppo_share_of_floor": flops / rate / ours["seconds"],
        "ppo_speedup_vs_trl": None,
    }
    small = in_fresh_process(contestants.small_ppo, workload)
    figures |= {f"small_ppo_{name}": value for name, value in small.items()} | {"small_ppo_speedup_vs_trl": None}
    if with_trl:
        peer = in_fresh_process(contestants.trl_ppo, workload)
        figures |= {f"trl_ppo_{name}": value for name, value in peer.items()}
        figures["ppo_speedup_vs_trl"] = peer["seconds"] / ours["seconds"]
        figures["small_ppo_speedup_vs_trl"] = peer["seconds"] / small["seconds"]
    return figures


def measure_memory(workload: Workload, peak_gb: float | None) -> dict[str, Any]:
    """Two updates, so that the second meets Adam's state. Further epochs would only repeat the first."""
    larger = replace(workload, batch_size=10 * workload.batch_size, epochs=1, repeats=1)
    peak = in_fresh_process(contestants.our_ppo, larger)["peak_gb"]
    return {"ppo_peak_gb_at_10x_batch": peak, "ppo_peak_ratio_at_10x_batch": peak / peak_gb if peak_gb else None}


def measure_ending(workload: Workload) -> dict[str, Any]:
    fixed, ending = (
        in_fresh_process(contestants.our_ppo, replace(workload, replies_end=ends)) for ends in (False, True)
    )
    return {
        "ending_mean_length": sum(workload.reply_lengths()) / workload.batch_size,
        "ending_seconds": ending["seconds"],
        "fixed_length_seconds": fixed["seconds"],
        "ending_share_of_fixed_length_time": ending["seconds"] / fixed["seconds"],
    }


def measure_reward(workload: Workload, with_trl: bool) -> dict[str, Any]:
    pairs = replace(workload, num_samples=2)
    results = {
        "reward_best_of_4": in_fresh_process(contestants.our_reward, workload),
        "small_best_of_4": in_fresh_process(contestants.small_reward, workload),
        "plain_best_of_4": in_fresh_process(contestants.plain_reward, workload),
        "reward_pairs": in_fresh_process(contestants.our_reward, pairs),
    } | ({"trl_reward_pairs": in_fresh_process(contestants.trl_reward, pairs)} if with_trl else {})
    figures = {f"{name}_{key}": value for name, result in results.items() for key, value in result.items()}
    seconds = {name: result["seconds"] for name, result in results.items()}
    return figures | {
        "reward_speedup_best_of_4": seconds["plain_best_of_4"] / seconds["reward_best_of_4"],
        "reward_speedup_vs_trl": seconds["trl_reward_pairs"] / seconds["reward_pairs"] if with_trl else None,
    }


def measure(args: Args, folder: Path) -> dict[str, Any]:
    device = runs.connect(single_process=True).device
    with_trl = args.peers and importlib.util.find_spec("trl") is not None
    config = write_models(folder, args.random_weights, args.num_layers)
    most = args.micro_batch_size or fit_micro_batch(config, 64 + RESPONSE_LENGTH, RESPONSE_LENGTH, device)
    size = max(n for n in range(1, most + 1) if args.batch_size % n == 0)  # TRL needs a divisor
    workload = Workload(
        folder, args.batch_size, size, args.num_labels, args.repeats, args.bf16, args.tf32, args.compile
    )
    figures: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"{device.type} ({platform.machine()})",
        "threads": torch.get_num_threads(),
        "versions": {package: runs.version_of(package) for package in ("torch", "transformers", "trl")},
        "settings": asdict(replace(args, json=None, micro_batch_size=size)),
    }
    if "ppo" in args.parts:
        figures |= measure_ppo(workload, config, with_trl)
    if "memory" in args.parts:
        figures |= measure_memory(workload, figures.get("ppo_peak_gb"))
    if "reward" in args.parts:
        figures |= measure_reward(workload, with_trl)
    if "ending" in args.parts:
        size = args.micro_batch_size or fit_micro_batch(config, 64 + args.ending_length, args.ending_length, device)
        figures |= measure_ending(replace(workload, response_length=args.ending_length, micro_batch_size=size))
    print("TRL's PPO does more work: it trains a separate value model." if with_trl else "TRL was not timed.")
    return figures


def main(args: Args) -> None:
    checks.check_ranges(args)
    if args.num_layers > 12:
        raise checks.UserError("--num-layers must be from 1 to 12.")
    if args.json and not args.json.parent.is_dir():
        raise checks.UserError(f"--json {args.json}: its folder does not exist.")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(args, Path(folder))
    text = json.dumps(json.loads(json.dumps(figures), parse_float=lambda x: float(f"{float(x):.4g}")), indent=2)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
