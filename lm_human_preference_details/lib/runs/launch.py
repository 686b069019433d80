"""From a command line to running processes, and the signals that stop them."""

import argparse
import ctypes
import os
import platform
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import tyro
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import InitProcessGroupKwargs, broadcast_object_list, parse_flag_from_env

from lm_human_preference_details.lib.messages import UserError, first_line, is_main_process, plain_errors, say_once
from lm_human_preference_details.lib.options import T
from lm_human_preference_details.lib.protocols import FolderOptions
from lm_human_preference_details.lib.runs import port

PRESETS = ("sentiment", "descriptiveness", "tldr", "cnndm", "custom", "demo", "mini")


def parse_args(preset_args: Callable[[Any], Any], argv: Sequence[str] | None = None) -> Any:
    """Read --preset first, since it gives the defaults of all other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", default=PRESETS[0], choices=PRESETS)
    defaults = preset_args(parser.parse_known_args(argv)[0].preset)
    flags, accumulation = port.translate(sys.argv[1:] if argv is None else argv)
    args = tyro.cli(type(defaults), default=defaults, args=flags)
    if hasattr(args, "further_defaults") and (further := args.further_defaults()) != args:  # they depend on flags
        args = tyro.cli(type(defaults), default=further, args=flags)
    return port.with_micro_batches(args, accumulation)


def main(train: Callable[[Any], object], options: Any, defaults: Callable[[Any], Any] | None = None) -> None:
    """Run a script. `options` is its dataclass, or the function that gives one for each preset.

    Where some flags decide the defaults of others, `defaults` makes those from the flags as first read.
    """
    with plain_errors():
        args = tyro.cli(options) if isinstance(options, type) else parse_args(options)
        train(tyro.cli(options, default=defaults(args)) if defaults else args)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        PartialState().wait_for_everyone()  # or torch 2.6 can hang below, on a thread that still frees a tensor
        torch.distributed.destroy_process_group()  # only now: a second stage needs it too


def connect(*, tf32: bool = False, single_process: bool = False) -> Accelerator:
    """Join the processes that the launcher started."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if single_process and launched > 1:
        raise UserError("this script runs as one process. Start it with plain python.")
    check_gpus()
    # Without cpu=True, processes would run as unconnected copies on a Mac, or where there is no GPU.
    cpu = not torch.accelerator.is_available() or (launched > 1 and torch.backends.mps.is_available())
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if is_initialized() and AcceleratorState().mixed_precision != precision:
        raise UserError(
            f"this process has set accelerate's mixed precision to {AcceleratorState().mixed_precision}, as a Trainer "
            "does, and that cannot be undone. Restart the notebook's kernel, or run the script from a shell."
        )
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # machines download at their own pace
    accelerator = Accelerator(cpu=cpu, kwargs_handlers=[patience])
    if launched != accelerator.num_processes:
        raise UserError(
            f"{launched} processes were started, but they are not connected. Set ACCELERATE_USE_CPU=true, or run one."
        )
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise UserError(
            f"accelerate is configured for {kind}; these scripts use plain data parallelism. Launch with --multi_gpu."
        )
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise UserError(f"--mixed_precision {accelerator.mixed_precision} is not supported. Launch with bf16, or no.")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it has open faults with masks, and plans anew for each shape
    if accelerator.device.type == "cpu":
        keep_freed_memory()
    return accelerator


def count_gpus() -> int:
    """The NVIDIA GPUs that the user leaves to this run. The driver is asked too, as a CPU build of torch sees none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    if torch.cuda.device_count() or not shutil.which("nvidia-smi"):
        return torch.cuda.device_count()
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("GPU ")


def check_gpus() -> None:
    gpus = count_gpus()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if gpus and parse_flag_from_env("ACCELERATE_USE_CPU"):
        say_once(f"Warning: {gpus} GPUs stay idle, as ACCELERATE_USE_CPU, or use_cpu in `accelerate config`, is on.")
        return
    if 0 < gpus < processes:
        raise UserError(f"{processes} processes would share {gpus} GPUs. Launch with --num_processes {gpus}.")
    try:
        if gpus:  # an old driver, or a card too old for this build, fails only when it is used
            torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', '0')}").sum().item()
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"this machine has {gpus} GPUs, and torch {torch.__version__} cannot use them ({first_line(error)}). "
            "Install the torch build for your driver and card (pytorch.org/get-started), or update the driver. "
            "To train on the CPU all the same, set CUDA_VISIBLE_DEVICES=-1."
        ) from None


def describe(accelerator: Accelerator) -> str:
    count = accelerator.num_processes
    device = accelerator.device.type
    here = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    precision = accelerator.mixed_precision.replace("no", "float32")
    text = f"{count} {'processes' if count > 1 else 'process'}, on {device}, in {precision}"
    if device == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        text += " with TF32"
    if device == "cuda" and here < count_gpus():
        text += f", on only {here} of this machine's {count_gpus()} GPUs (see accelerate launch --multi_gpu)"
    return text


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, as PyTorch does on a GPU. By default it hands each back to the kernel,
    and every gradient then starts with a fault on each of its pages."""
    if platform.libc_ver()[0] == "glibc":
        M_TRIM_THRESHOLD = -1
        M_MMAP_MAX = -4
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on the main process; give all processes its result, or its error."""
    result = problem = None
    try:
        result = work() if is_main_process() else None
    except UserError as error:
        problem = str(error)
    shared, problem = broadcast_object_list([result, problem])
    if problem:
        raise UserError(problem)
    return shared


def new_run_dir(args: FolderOptions, kind: str = "run") -> str:
    """--run-dir, or a new name under runs/ on which all processes agree."""
    if args.run_dir:
        folder = Path(args.run_dir).expanduser()
        if (folder / "config.json").exists() and (folder / "metrics.jsonl").exists():
            raise UserError(f"{folder} is one stage of a run. To continue it, give --run-dir {folder.resolve().parent}")
        return str(folder)
    name = f"{getattr(args, 'preset', kind)}-seed{args.seed}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return on_main(lambda: os.path.join("runs", name))


class StopSignal:
    """SIGTERM, Ctrl-C and a dropped connection ask a run to save at the end of its step."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.number = 0

    def watch(self, until: ExitStack) -> None:
        if threading.current_thread() is threading.main_thread():
            hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as by nohup
            for number in (signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if hangs_up else [])):
                until.callback(signal.signal, number, signal.signal(number, self.receive))

    def receive(self, number: int, frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        again = "" if "RANK" in os.environ else " Ctrl-C again stops at once."
        if self.accelerator.is_main_process:
            with suppress(OSError):  # the same Ctrl-C may have ended the reader of a pipe
                os.write(2, f"\nSaving at the end of this step.{again}\n".encode())  # print is not re-entrant

    def agreed(self) -> int:
        """A signal may reach only one process, or reach them in different steps."""
        return int(self.accelerator.gather(torch.tensor([self.number], device=self.accelerator.device)).max())


def is_bf16() -> bool:
    return is_initialized() and AcceleratorState().mixed_precision == "bf16"
