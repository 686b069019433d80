"""One stage of a run: take its folder, continue from its checkpoint, count its steps, and save when a save is due."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from filelock import FileLock, Timeout
from rich.progress import Progress
from safetensors import SafetensorError
from torch import Tensor, nn

from lm_human_preference_details.lib.messages import UserError, first_line, flag, say
from lm_human_preference_details.lib.options import T, as_dict, changed, flatten
from lm_human_preference_details.lib.protocols import RunOptions
from lm_human_preference_details.lib.runs import checkpoints, config, display, edits, files, launch, logs
from lm_human_preference_details.lib.runs.tracking import Tracker


class Run:
    """Use as `with Run(...) as run`. Every process makes the same calls, and an error reaches them all."""

    def __init__(
        self, stage: str, args: RunOptions, accelerator: Accelerator, inputs: config.Provenance | None = None
    ) -> None:
        exp_name = args.exp_name or f"train_{stage}_accelerate"
        self.stage = stage
        self.accelerator = accelerator
        run_dir = launch.new_run_dir(args, stage)
        # What saves a model or serves a page reads further options, which only some scripts have.
        self.args: Any = changed(args, {"run_dir": run_dir, "exp_name": exp_name})
        self.dir = Path(run_dir) / stage
        self.model_dir = self.dir / "model"  # the stage is finished once this exists
        self.config = config.make_config(self.args, inputs, accelerator)
        self.first_code: dict[str, Any] = {}  # as config.json has it
        self.reward_function: edits.RecordedFunction | None = getattr(inputs, "reward_function", None)
        self.sizes = {name: x for name, x in flatten(as_dict(args)).items() if name.endswith("batch_size")}
        self.lock = FileLock(self.dir / ".lock", blocking=False)  # Most systems free it when its process dies.
        self.logs = logs.Logs(self.dir)
        self.signal = launch.StopSignal(accelerator)
        self.stepping = ExitStack()
        self.step = self.first_step = self.total_steps = 0
        self.clock_zero = self.step_started = self.next_line = time.monotonic()
        self.bar = Progress(transient=True, speed_estimate_period=math.inf)

    def __enter__(self) -> "Run":
        with ExitStack() as on_failure:
            on_failure.callback(self.lock.release)
            self.finished = self.on_main(self.take_folder)
            on_failure.pop_all()
        if self.finished:
            say(f"The {self.stage} stage in {self.args.run_dir} is already finished. Its model is in {self.model_dir}")
        else:
            batch = [f"; global batch {x}" for name, x in self.sizes.items() if name.split(".")[-1] == "batch_size"]
            batch += [f"; shards {self.args.ppo.num_shards}"] if self.stage == "policy" else []
            say(f"Training the {self.stage} stage on {launch.describe(self.accelerator)}{''.join(batch)}")
            say(f"To continue it after a stop, repeat the command with --run-dir {self.args.run_dir}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stepping.close()
        if self.logs.tracker:
            self.logs.tracker.run.finish(exit_code=int(error is not None))
        self.lock.release()
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            names = [name for name in self.sizes if "micro" in name] or list(self.sizes)
            sizes = " or ".join(f"{flag(name)} (now {self.sizes[name]})" for name in names)
            raise UserError(f"out of memory in this stage. Lower {sizes}. At 1, the model is too large.") from None

    def on_main(self, work: Callable[[], T]) -> T:
        """Only the main process writes."""

        def write() -> T:
            try:
                return work()
            except Exception as error:  # safetensors and tokenizers report a full disk in classes of their own
                if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
                    raise
                raise UserError(
                    f"could not write to {self.dir} ({first_line(error)}). The last checkpoint is untouched: "
                    f"make room or fix the path, then continue with --run-dir {self.args.run_dir}"
                ) from None

        return launch.on_main(write)

    def take_folder(self) -> bool:
        self.dir.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(
                f"another run is using {self.dir}. Wait for it to end, or use another --run-dir. "
                f"If no run is, because it was killed on another machine, delete {self.lock.lock_file}"
            ) from None
        if (self.dir / "config.json").exists():
            stored = config.read_config(self.dir / "config.json")
            config.check_same_run(self.dir, stored, self.config, self.args)
            self.config["wandb_id"] = stored.get("wandb_id", self.config["wandb_id"])
            project = self.config["wandb_project_name"] or stored.get("wandb_project_name")
            self.config["wandb_project_name"] = project
            self.first_code = stored.get("code", {})
        elif found := [name for name in (*logs.NAMES, "checkpoint", "model") if (self.dir / name).exists()]:
            raise UserError(f"{self.dir} has {found[0]} but no config.json, so it is no run. Use another --run-dir.")
        if self.model_dir.is_dir() and not any(self.model_dir.glob("*.safetensors")):
            raise files.damaged(self.model_dir, "it has no weights; without the folder, checkpoint/ would remake it")
        return self.model_dir.is_dir()

    def start(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        """Load the checkpoint, if there is one, and return the state that was saved with it."""
        self.model = model
        self.optimizer = optimizer
        state = self.on_main(lambda: checkpoints.read_state(self.dir / "checkpoint"))
        edited = self.check_edits(state or {})
        self.first_step = state["steps_done"] if state else 0
        self.on_main(lambda: self.open_logs(edited))
        if state is None:
            return None
        checkpoints.restore(self.dir / "checkpoint", state, model, optimizer)
        self.clock_zero = time.monotonic() - state["seconds"]
        say(f"Continuing after step {self.first_step}")
        return state["trainer"]

    def check_edits(self, state: dict[str, Any]) -> list[str]:
        """What has been edited since the checkpoint. A stage that has none starts again, so it mixes nothing."""
        then = self.on_main(lambda: state.get("code", self.first_code))
        edited = edits.find_edits(then, self.config["code"], self.reward_function, state.get("reward_call"))
        if edited and state and not getattr(self.args, "accept_edits", False):
            raise UserError(
                f"the {' and the '.join(edited)} changed after step {state['steps_done']} of {self.dir}, and one run "
                "would mix the two versions. Undo the edit, or use another --run-dir. "
                "To continue all the same, add --accept-edits."
            )
        return edited

    def open_logs(self, edited: list[str]) -> None:
        self.logs.rewind(self.first_step) if self.first_step else self.logs.set_aside()
        if not (self.dir / "config.json").exists():
            files.write_json(self.dir / "config.json", self.config)
        if edited:
            self.logs.append("edits.jsonl", [{"step": self.first_step, "edited": edited, "code": self.config["code"]}])
            say(f"The edit to the {' and the '.join(edited)} is recorded in {self.dir / 'edits.jsonl'}")
        if self.args.track:
            self.logs.tracker = Tracker(self.dir, self.config, logs.read_metrics(self.dir))

    def steps(self, total: int) -> Iterator[int]:
        """The steps still to take."""
        self.total_steps = total
        self.bar.add_task(self.stage, total=total, completed=self.first_step)
        if sys.stdout.isatty() and self.accelerator.is_main_process:
            self.stepping.enter_context(self.bar)
        self.signal.watch(until=self.stepping)
        for step in range(self.first_step, total):
            self.step = step
            self.step_started = time.monotonic()
            yield step
        self.stepping.close()
        self.stop_if_asked(self.signal.agreed(), total)
        self.on_main(self.logs.draw)

    def log(self, step: int, stats: dict[str, Any]) -> None:
        metrics = {"step": step, **{name: x.item() if isinstance(x, Tensor) else x for name, x in stats.items()}}
        metrics["elapsed/time"] = time.monotonic() - self.clock_zero
        if tokens := metrics.get("elapsed/steps/total"):  # response tokens a second
            metrics["elapsed/fps"] = int(tokens / (step + 1) / (time.monotonic() - self.step_started))
        self.on_main(lambda: self.logs.add_metrics(metrics))
        if self.total_steps:
            self.show_progress(step + 1, display.headline(metrics))

    def show_progress(self, done: int, figures: str) -> None:
        """In the bar on a terminal; elsewhere in a plain line, at most every few seconds."""
        (task,) = self.bar.tasks
        line = f"{self.stage} step {done}/{self.total_steps}: {figures}"
        self.bar.update(task.id, completed=done, description=line)
        if done == self.total_steps or (not sys.stdout.isatty() and time.monotonic() >= self.next_line):
            left = timedelta(seconds=task.time_remaining) if task.time_remaining is not None else "unknown"
            say(f"{line} (time left: {left})")
            self.next_line = time.monotonic() + 5

    def end_step(self, step: int, trainer_state: dict[str, Any]) -> None:
        """Write a checkpoint if one is due or a signal has come. `start` will give `trainer_state` back."""
        done = step + 1
        interval = self.args.save_interval
        number = self.signal.agreed()
        if number or done == self.total_steps or (interval and done % interval == 0):
            state = {"steps_done": done, "seconds": time.monotonic() - self.clock_zero, "trainer": trainer_state}
            self.on_main(lambda: self.write_checkpoint(state))
        self.stop_if_asked(number, done)

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        for path in self.logs.paths():  # a checkpoint must never be ahead of the logs
            files.flush_to_disk(path)
        state["code"] = self.config["code"]
        if self.reward_function:
            state["reward_call"] = self.reward_function.last_call()
        checkpoints.save(self.dir / "checkpoint", self.model, self.optimizer, state)

    def stop_if_asked(self, number: int, steps_done: int) -> None:
        if number:
            say(f"Stopped and saved after step {steps_done}. To continue: the same, with --run-dir {self.args.run_dir}")
            raise SystemExit(128 + number)
