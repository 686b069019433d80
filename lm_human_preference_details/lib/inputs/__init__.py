"""A stage's options -> one object with all that it trains on, and with those options that were left open filled in."""

from lm_human_preference_details.lib.inputs.policy import PolicyInputs, load_policy_inputs, load_policy_texts
from lm_human_preference_details.lib.inputs.reward import RewardInputs, load_reward_inputs
from lm_human_preference_details.lib.inputs.start import checked_start, resolved_penalty

__all__ = [
    "PolicyInputs",
    "RewardInputs",
    "checked_start",
    "load_policy_inputs",
    "load_policy_texts",
    "load_reward_inputs",
    "resolved_penalty",
]
