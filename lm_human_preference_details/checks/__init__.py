"""Settings, models and numbers that cannot work -> one plain message, before training wherever possible."""

from lm_human_preference_details.checks.functions import call_reward_function
from lm_human_preference_details.checks.inputs import (
    Inputs,
    check_before_reward_stage,
    check_queries,
    prepare_policy,
    prepare_reward,
)
from lm_human_preference_details.checks.models import (
    foreign_tokenizer,
    load_base_model_parts,
    load_classifier_config,
    load_pretrained,
    load_tokenizer,
)
from lm_human_preference_details.checks.numbers import check_finite, check_spread
from lm_human_preference_details.checks.settings import check_policy_settings, check_ranges, check_task, flags_of
from lm_human_preference_details.messages import UserError

__all__ = [
    "Inputs",
    "UserError",
    "call_reward_function",
    "check_before_reward_stage",
    "check_finite",
    "check_policy_settings",
    "check_queries",
    "check_ranges",
    "check_spread",
    "check_task",
    "flags_of",
    "foreign_tokenizer",
    "load_base_model_parts",
    "load_classifier_config",
    "load_pretrained",
    "load_tokenizer",
    "prepare_policy",
    "prepare_reward",
]
