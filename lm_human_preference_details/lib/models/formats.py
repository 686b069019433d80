"""A model's name and a task -> the format in which that model reads text."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import (
    GenerationConfig,
)

from lm_human_preference_details.lib import earlier
from lm_human_preference_details.lib.data import TextFormat, Tokenizer, hub
from lm_human_preference_details.lib.data.formats import KEPT
from lm_human_preference_details.lib.data.sources import bundled
from lm_human_preference_details.lib.data.tokens import marks_the_start
from lm_human_preference_details.lib.messages import UserError
from lm_human_preference_details.lib.models.classifiers import foreign_tokenizer
from lm_human_preference_details.lib.models.loading import load_config, load_tokenizer
from lm_human_preference_details.lib.protocols import TaskOptions


def load_text_format(
    name: str, tokenizer: Tokenizer, task: TaskOptions, stored: dict[str, Any] | None = None
) -> TextFormat:
    """How the model `name` is to read, under the options of a trainer's Task, in a run with this `stored` format."""
    stored = stored or {}
    form = TextFormat(tokenizer, task.query_length, task.response_length, query_keep=task.query_keep)
    form = replace(form, **{name: stored[name] for name in KEPT if name in stored})
    template = task.chat_template
    affixes = task.query_prefix + task.query_suffix
    if template == "on" and not tokenizer.chat_template:
        raise UserError(f"the chat template is on, and the tokenizer of {name} has none. Give an instruct model.")
    by_hand = template == "auto" and any(mark in affixes for mark in form.marks)
    chat = template != "off" and bool(tokenizer.chat_template) and not by_hand
    needs_whole_texts = marks_the_start(tokenizer) and stored.get("special_tokens", True)
    form = replace(form, chat=chat, special_tokens=chat or task.special_tokens or needs_whole_texts)
    is_whole_by_need = form.special_tokens and not task.special_tokens
    form = replace(form, has_start_text=bool(task.start_text) and (form.trims_first or is_whole_by_need))
    if not task.stop_at_eos:
        return form
    ends: list[Any] = [tokenizer.eos_token_id, getattr(load_config(name), "eos_token_id", None)]
    with suppress(OSError):  # not every model has generation settings
        ends.append(GenerationConfig.from_pretrained(bundled(name), revision=hub.revision(bundled(name))).eos_token_id)
    ends += form.end_of_turn
    ids = {id for end in ends for id in (end if isinstance(end, list) else [end]) if id is not None}
    return replace(form, end_tokens=tuple(sorted(id for id in ids if 0 <= id < len(tokenizer))))


def load_reward_format(name: str, tokenizer: Tokenizer) -> TextFormat | None:
    """How one of our reward models read its labels; None for a classifier that must be given plain text."""
    own = foreign_tokenizer(name, tokenizer)
    form = TextFormat(own or tokenizer, **getattr(load_config(name), "text_format", {}))
    if own and earlier.reads_texts_apart(load_config(name), own):
        form = replace(form, query_keep="end")  # in the original's format it would get the policy's ids
    if form.is_original:
        return None if own else form
    return replace(form, tokenizer=load_tokenizer(name))
