"""The run folder, metrics, progress, plots, W&B and atomic saves. docs/running.md describes them for users."""

from lm_human_preference_details.runs.config import version_of
from lm_human_preference_details.runs.display import show_table, show_tokens
from lm_human_preference_details.runs.files import check_new_file, write_records
from lm_human_preference_details.runs.launch import connect, main, new_run_dir, parse_args
from lm_human_preference_details.runs.run import Run, read_metrics

__all__ = [
    "Run",
    "check_new_file",
    "connect",
    "main",
    "new_run_dir",
    "parse_args",
    "read_metrics",
    "show_table",
    "show_tokens",
    "version_of",
    "write_records",
]
