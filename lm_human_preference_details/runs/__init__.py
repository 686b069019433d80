"""Launching, the run folder, logs, checkpoints and export. docs/running.md describes them for users."""

from lm_human_preference_details.runs.agreement import report_agreement
from lm_human_preference_details.runs.config import as_started, code_hash, stored_format, stored_options, version_of
from lm_human_preference_details.runs.discovery import labels_of, newest_reward_model, own_reward_model, reward_model_in
from lm_human_preference_details.runs.display import show_responses, show_row, show_table
from lm_human_preference_details.runs.episodes import log_episodes
from lm_human_preference_details.runs.export import save_language_model, save_reward_model, save_snapshot
from lm_human_preference_details.runs.files import check_new_file, write_records
from lm_human_preference_details.runs.launch import connect, is_bf16, main, new_run_dir, on_main, parse_args
from lm_human_preference_details.runs.logs import read_metrics
from lm_human_preference_details.runs.run import Run
from lm_human_preference_details.runs.start import (
    checked_start,
    good_class_of,
    reward_provenance,
    with_policy_provenance,
)
from lm_human_preference_details.runs.tracking import check_login

__all__ = ["Run", "check_login", "check_new_file", "connect", "labels_of", "log_episodes", "main", "new_run_dir"]
__all__ += ["newest_reward_model", "on_main", "own_reward_model", "parse_args", "read_metrics", "reward_model_in"]
__all__ += ["save_language_model", "save_reward_model", "show_table", "version_of", "write_records"]
__all__ += ["as_started", "code_hash", "report_agreement", "save_snapshot", "show_responses", "show_row"]
__all__ += ["good_class_of", "stored_options"]
__all__ += ["checked_start", "is_bf16", "reward_provenance", "stored_format", "with_policy_provenance"]
