"""Settings, models and numbers that cannot work -> one plain message, before training wherever possible."""

from lm_human_preference_details.architectures import (
    check_attention,
    check_base_model,
    check_context,
    check_reward_head,
    check_same_tokens,
    context_length,
)
from lm_human_preference_details.checks.settings import (
    check_policy_settings,
    check_preset,
    check_ranges,
    check_reward_settings,
    check_stage,
    check_task,
    flags_of,
)
from lm_human_preference_details.checks.values import (
    check_fields,
    check_finite,
    check_labels,
    check_pretraining_texts,
    check_queries,
    check_split,
    check_spread,
    warn_if_idle,
)
from lm_human_preference_details.messages import UserError

__all__ = ["UserError", "check_attention", "check_base_model", "check_context", "check_finite", "check_labels"]
__all__ += ["check_policy_settings", "check_pretraining_texts", "check_queries", "check_ranges", "check_split"]
__all__ += ["check_reward_settings", "check_spread", "check_stage", "check_task", "context_length", "flags_of"]
__all__ += ["check_fields", "check_preset", "check_reward_head", "check_same_tokens", "warn_if_idle"]
