"""Weights & Biases: one run for each stage, continued when the stage is."""

import os
from pathlib import Path
from typing import Any

from lm_human_preference_details.lib.messages import UserError, first_line
from lm_human_preference_details.lib.runs.launch import on_main

PROJECT = "lm-human-preference-details"
# The 2023 port's names for the same numbers, which openrlbenchmark's reports ask for.
PORT_NAMES = {
    "objective/score": "objective/scores",
    "ppo/loss/policy": "ppo/loss/policy_avg",
    "ppo/loss/value": "ppo/loss/value_avg",
    "ppo/policy/approxkl": "ppo/policy/approxkl_avg",
    "ppo/policy/clipfrac": "ppo/policy/clipfrac_avg",
    "ppo/policy/entropy": "ppo/policy/entropy_avg",
    "ppo/val/clipfrac": "ppo/val/clipfrac_avg",
}


def tracked_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """A line of metrics.jsonl as W&B gets it."""
    aliases = {alias: metrics[name] for name, alias in PORT_NAMES.items() if name in metrics}
    return {"global_step": metrics["step"], **{k: v for k, v in metrics.items() if k != "step"}, **aliases}


def check_login(track: bool) -> None:
    def log_in() -> None:
        import wandb  # slow to import, and most runs do without it

        try:
            offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
            problem = None if offline or wandb.login(prompt=False, verify=True) else "there is none"
        except Exception as error:  # a key that is malformed or rejected
            problem = first_line(error)
        if problem:
            raise UserError(f"--track needs a W&B login ({problem}). Run `wandb login`, or set WANDB_MODE=offline.")

    if track:
        on_main(log_in)


class Tracker:
    def __init__(self, folder: Path, config: dict[str, Any], history: list[dict[str, Any]]) -> None:
        import wandb

        try:
            self.run = wandb.init(
                id=config["wandb_id"],
                resume="allow",
                reinit="create_new",  # A run that the caller has open stays the caller's.
                project=config["wandb_project_name"] or os.getenv("WANDB_PROJECT") or PROJECT,
                entity=config["wandb_entity"],
                name=f"{config['exp_name']}__{config['seed']}__{folder.resolve().parent.name}",
                job_type=folder.name,
                dir=folder,
                # The command line and the printed lines name the data, perhaps by a signed URL.
                settings=wandb.Settings(x_disable_meta=True, console="off"),
            )
        except wandb.Error as error:
            raise UserError(f"W&B did not start ({first_line(error)}). WANDB_MODE=offline needs no server.") from None
        self.run.config.update(config, allow_val_change=True)
        self.next_step = self.run.summary.get("global_step", -1) + 1  # `run.step` is 0 after a resume
        if not self.run.offline:  # send what a kill kept from the server
            for metrics in history:
                self.log(metrics)

    def log(self, metrics: dict[str, Any]) -> None:
        """Steps repeated after a kill have been sent already, with the same numbers."""
        if metrics["step"] >= self.next_step:
            self.run.log(tracked_metrics(metrics), step=metrics["step"])

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        import wandb

        if step >= self.next_step:
            rows = [[str(x) if isinstance(x, str) else x for x in sample.values()] for sample in samples]  # no subclass
            table = wandb.Table(columns=list(samples[0]), data=rows)
            self.run.log({"samples": table}, step=step)
