"""A name on the command line -> a model, its tokenizer and text format, or a reward function."""

from lm_human_preference_details.lib.models.classifiers import (
    classes_of,
    foreign_tokenizer,
    good_class,
    good_class_index,
    load_classifier_config,
    load_reward_config,
)
from lm_human_preference_details.lib.models.formats import load_reward_format, load_text_format
from lm_human_preference_details.lib.models.functions import (
    RewardFunction,
    call_reward_function,
    further_parameters,
    load_reward_function,
)
from lm_human_preference_details.lib.models.hashes import fingerprints, model_fingerprint
from lm_human_preference_details.lib.models.loading import (
    add_adapters,
    load_base_model_parts,
    load_config,
    load_pretrained,
    load_tokenizer,
)
from lm_human_preference_details.lib.models.memory import fit_micro_batch, micro_batch_sizes

__all__ = [
    "RewardFunction",
    "add_adapters",
    "call_reward_function",
    "classes_of",
    "fingerprints",
    "fit_micro_batch",
    "foreign_tokenizer",
    "further_parameters",
    "good_class",
    "good_class_index",
    "load_base_model_parts",
    "load_classifier_config",
    "load_config",
    "load_pretrained",
    "load_reward_config",
    "load_reward_format",
    "load_reward_function",
    "load_text_format",
    "load_tokenizer",
    "micro_batch_sizes",
    "model_fingerprint",
]
