"""Launching, the run folder, logs, checkpoints and export. docs/running.md describes them for users."""

from lm_human_preference_details.lib.runs.agreement import report_agreement
from lm_human_preference_details.lib.runs.config import (
    as_started,
    keep_commits,
    stored_format,
    stored_options,
    version_of,
)
from lm_human_preference_details.lib.runs.discovery import (
    labels_of,
    newest_reward_model,
    own_reward_model,
    reward_model_in,
)
from lm_human_preference_details.lib.runs.display import show_responses, show_row, show_table
from lm_human_preference_details.lib.runs.episodes import log_episodes
from lm_human_preference_details.lib.runs.export import save_language_model, save_reward_model, save_snapshot
from lm_human_preference_details.lib.runs.files import check_new_file, write_records
from lm_human_preference_details.lib.runs.launch import connect, is_bf16, main, new_run_dir, on_main, parse_args
from lm_human_preference_details.lib.runs.logs import read_metrics
from lm_human_preference_details.lib.runs.run import Run
from lm_human_preference_details.lib.runs.tracking import check_login

__all__ = [
    "Run",
    "as_started",
    "check_login",
    "check_new_file",
    "connect",
    "is_bf16",
    "keep_commits",
    "labels_of",
    "log_episodes",
    "main",
    "new_run_dir",
    "newest_reward_model",
    "on_main",
    "own_reward_model",
    "parse_args",
    "read_metrics",
    "report_agreement",
    "reward_model_in",
    "save_language_model",
    "save_reward_model",
    "save_snapshot",
    "show_responses",
    "show_row",
    "show_table",
    "stored_format",
    "stored_options",
    "version_of",
    "write_records",
]
