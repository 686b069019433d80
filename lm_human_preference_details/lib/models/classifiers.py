"""A reward model or any other classifier: whether it can serve, and which of its classes is the good one."""

from typing import Any

from transformers import (
    PretrainedConfig,
)

from lm_human_preference_details.lib import architectures
from lm_human_preference_details.lib.data import Tokenizer
from lm_human_preference_details.lib.data.classifiers import reads_chats
from lm_human_preference_details.lib.messages import UserError, say
from lm_human_preference_details.lib.models.loading import load_config, load_tokenizer


def classes_of(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def good_class(config: PretrainedConfig, name: str | None) -> str | None:
    """The class to reward, as the classifier spells it: `name`, or else positive. None for a lone, plain score."""
    classes = classes_of(config)
    if name in (None, classes[0]) and [each.lower() for each in classes] in (["label_0"], ["reward"], ["score"]):
        return None
    matches = [each for each in classes if each.lower() == (name or "positive").lower()]
    if len(matches) != 1:
        raise UserError(
            f"{config.name_or_path} has the classes {classes}, and none is named {name or 'positive'!r}. "
            "Give the one to reward as --rewards.good-class NAME."
        )
    return matches[0]


def good_class_index(config: PretrainedConfig, name: str | None) -> int:
    good = good_class(config, name)
    return classes_of(config).index(good) if good else 0


def load_classifier_config(name: str) -> PretrainedConfig:
    config = load_config(name)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or []):
        raise UserError(f"{name} is no reward model. Give a run's reward/model folder, or a sequence classifier.")
    if (config.num_labels or 1) > 2:
        raise UserError(f"{name} has {config.num_labels} classes; a reward needs one output, or two classes.")
    return config


def load_reward_config(name: str, length: int) -> PretrainedConfig:
    """For texts of `length` tokens. A classifier that is not ours counts in its own, so there that is an estimate."""
    config = load_classifier_config(name)
    if reads_chats(config, load_tokenizer(name)):
        say(f"{name} reads each episode in its own chat template")
    if hasattr(config, "score_offset"):
        architectures.check_context(config, length)
    elif (limit := architectures.context_length(config) or length) < length:
        say(f"{name} reads about {limit} tokens. Longer texts will lose their start, and be counted.")
    return config


def foreign_tokenizer(name: str, tokenizer: Tokenizer) -> "Tokenizer | None":
    """The tokenizer of a reward model that must be given text; None for one of ours that reads `tokenizer`'s ids."""
    own = load_tokenizer(name)
    is_ours = hasattr(load_classifier_config(name), "score_offset")
    return None if is_ours and tokenizer.get_vocab().items() <= own.get_vocab().items() else own
