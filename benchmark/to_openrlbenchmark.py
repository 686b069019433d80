"""Put run folders into openrlbenchmark's offline cache, as W&B would have them, so that its reports need no account.

    pip install -e '.[openrlbenchmark]'
    python benchmark/to_openrlbenchmark.py runs/benchmark

docs/benchmark.md has the `rlops_multi_metrics` command that then plots them.
"""

import csv
import json
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import tyro
from lib.reporting import curves

from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.messages import UserError, plain_errors, say
from lm_human_preference_details.lib.options import flatten
from lm_human_preference_details.lib.runs.config import read_config
from lm_human_preference_details.lib.runs.tracking import tracked_metrics


@dataclass
class Args:
    """Copy the policy stages of runs into openrlbenchmark's cache."""

    run_dirs: tyro.conf.Positional[list[Path]]
    """run folders, or folders of them"""
    entity: str = "local"
    """the name to use as `we=` in its filters"""
    project: str = "lm-human-preference-details"
    """the name to use as `wpn=`"""


def cache_run(stage: Path, cache: Path, args: Args) -> dict[str, Any]:
    """Write a run's history and description, and return its row of the cache's database."""
    # The small scripts have no id for W&B, and at first they recorded neither their name nor the time.
    unrecorded = {"wandb_id": sha256(bytes(stage.resolve())).hexdigest()[:12], "exp_name": "train_policy"}
    config = unrecorded | read_config(stage / "config.json")
    history = [
        tracked_metrics(x) | {"_step": x["step"], "_runtime": x.get("elapsed/time", 0)}
        for x in runs.read_metrics(stage)
    ]
    if not history:
        raise UserError(f"{stage} has not logged a step yet.")
    row = {"id": config["wandb_id"], "name": stage.parent.name, "state": "finished", "url": stage.resolve().as_uri()}
    row |= {"entity": args.entity, "project": args.project, "path": [args.entity, args.project, row["id"]]}
    # Its filters spell rewards.label_dataset as W&B stores it: rewards.value.label_dataset.
    row["config"] = flatten({name: {"value": value} for name, value in config.items()})
    (cache / row["id"]).mkdir(exist_ok=True)
    with (cache / row["id"] / "run_df.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, {name: None for line in history for name in line})
        table.writeheader()
        table.writerows(history)
    (cache / row["id"] / "run.json").write_text(json.dumps(row | {"tags": [], "user": {"username": args.entity}}))
    return row | {"username": args.entity}


def main(args: Args) -> None:
    try:
        import openrlbenchmark
        import peewee
        from openrlbenchmark.offline_db import OfflineRun, OfflineRunTag, Tag
    except ImportError:
        raise UserError("openrlbenchmark is not installed: pip install -e '.[openrlbenchmark]'") from None
    found = curves.find_runs(args.run_dirs)
    cache = Path(openrlbenchmark.__path__[0], "dataset", args.entity, args.project)
    cache.mkdir(parents=True, exist_ok=True)
    database = peewee.SqliteDatabase(str(cache / "offline.sqlite"))
    tables = [OfflineRun, OfflineRunTag, Tag]
    with database, database.bind_ctx(tables):
        database.create_tables(tables)
        for run in found:
            row = cache_run(run.path / "policy", cache, args)
            OfflineRun.delete().where(OfflineRun.id == row["id"]).execute()
            OfflineRun.create(**row)
    say(f"{len(found)} runs are in {cache}")


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
