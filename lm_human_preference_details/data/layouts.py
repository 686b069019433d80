"""A record's fields -> a query, its samples and what the labeller said of them. Nothing is guessed."""

import json
import math
import operator
import re
from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

from lm_human_preference_details.data.records import Record
from lm_human_preference_details.data.tokens import GPT2_PADDING, GPT2_VOCABULARY, Passage
from lm_human_preference_details.messages import UserError, brief

LabelType = Literal["best_of_n", "scalar_rating", "scalar_compare"]
Target = float | tuple[int, ...]  # the best sample's index or those that tie, a rating, or sample1's lead over sample0

ACCEPTED = (
    "query, sample0, sample1, ..., best | query, sample, score | query, sample0, sample1, difference | "
    "prompt, chosen, rejected | chosen, rejected (each holding the prompt) | info, summaries, choice"
)
SPEAKERS = {"system": "System", "user": "Human", "human": "Human", "assistant": "Assistant"}
REPLY = "\n\nAssistant:"
SAMPLE = re.compile(r"sample\d{1,6}")


@dataclass(slots=True)
class RawLabel:
    type: LabelType
    query: Passage
    samples: list[Passage]
    target: Target


def layouts_of(names: Collection[str]) -> list[Callable[[Record], RawLabel]]:
    needs = {
        read_best_of_n: {"query", "sample0", "best"},
        read_rating: {"query", "sample", "score"},
        read_difference: {"query", "sample0", "sample1", "difference"},
        read_pair: {"chosen", "rejected"},
        read_summaries: {"info", "summaries", "choice"},
    }
    return [reader for reader, fields in needs.items() if fields.issubset(names)]


def read_label(record: Record, expected: Collection[str] = ()) -> RawLabel:
    """`expected`: the fields of the file's first record, to say what a later one lacks."""
    layouts = layouts_of(record.fields)
    if len(layouts) == 1:
        return layouts[0](record)
    found = brief(list(record.fields), 400)
    if layouts:
        raise record.error(f"the fields {found} fit more than one layout. Keep those of one: {ACCEPTED}.")
    if missing := [name for name in expected if name not in record.fields]:
        raise record.error(f"it lacks {', '.join(missing)}, which the first record has; found the fields {found}.")
    raise record.error(f"found the fields {found}, which are no layout of labels. Accepted: {ACCEPTED}.")


def sample_names(record: Record, at_least: int) -> list[str]:
    count = sum(bool(SAMPLE.fullmatch(name)) for name in record.fields)
    return [f"sample{n}" for n in range(max(at_least, count))]


def read_best_of_n(record: Record) -> RawLabel:
    query, *samples = passages(record, ["query", *sample_names(record, at_least=2)])
    return RawLabel("best_of_n", query, samples, best(record, len(samples)))


def read_rating(record: Record) -> RawLabel:
    query, *samples = passages(record, ["query", "sample"])
    return RawLabel("scalar_rating", query, samples, number(record, "score"))


def read_difference(record: Record) -> RawLabel:
    query, *samples = passages(record, ["query", "sample0", "sample1"])
    return RawLabel("scalar_compare", query, samples, number(record, "difference"))


def read_pair(record: Record) -> RawLabel:
    chosen, rejected = (text_or_chat(record, name) for name in ("chosen", "rejected"))
    prompt_field = next((name for name in ("prompt", "query") if name in record.fields), None)
    are_chats = [isinstance(table_value(record, name), list) for name in ("chosen", "rejected")]
    if are_chats[0] != are_chats[1]:
        raise record.error("one of chosen and rejected is text, the other a list of messages. Both must be the same.")
    prompt = text_or_chat(record, prompt_field) if prompt_field else None
    if prompt is not None and not are_chats[0]:
        if isinstance(table_value(record, prompt_field or ""), list):
            prompt += REPLY
        if prompt and chosen.startswith(prompt) and rejected.startswith(prompt) and prompt.endswith(REPLY):
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        return RawLabel("best_of_n", prompt, [chosen, rejected], 0)
    if prompt is not None and chosen.startswith(REPLY):  # the messages are only the replies
        opening = prompt if isinstance(table_value(record, prompt_field or ""), list) else f"\n\nHuman: {prompt}"
        chosen, rejected = opening + chosen, opening + rejected
    end = end_of_prompt(record, chosen, rejected)
    return RawLabel("best_of_n", chosen[:end], [chosen[end:], rejected[end:]], 0)


def end_of_prompt(record: Record, chosen: str, rejected: str) -> int:
    """Where the prompt of two texts ends: after the last shared "Assistant:", else the last shared word."""
    shared = chosen[: sum(1 for _ in takewhile(bool, map(operator.eq, chosen, rejected)))]
    if REPLY in shared:
        return shared.rindex(REPLY) + len(REPLY)
    others = [name for name in record.fields if name in ("question", "instruction", "input", "context")]
    if others or not shared[: shared.rfind(" ") + 1].strip():
        found = brief(list(record.fields), 400)
        raise record.error(
            f"found the fields {found}, but no prompt: no field has that name, and chosen and rejected do not "
            f"open with it. Accepted: {ACCEPTED}."
        )
    return shared.rindex(" ")


def read_summaries(record: Record) -> RawLabel:
    """A comparison of summarize_from_feedback, with the query worded as in Stiennon et al. 2020."""
    info, summaries = table_value(record, "info"), table_value(record, "summaries")
    if not isinstance(summaries, list) or len(summaries) < 2 or not all(isinstance(s, dict) for s in summaries):
        raise record.error(f"summaries is {brief(summaries)}; it must be a list of two or more objects with a text.")
    if not isinstance(info, dict) or not (info.get("post") or info.get("article")):
        raise record.error(f"info is {brief(info)}; it must be an object with a post or an article.")
    parts = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: ", "article": "ARTICLE: "}
    query = "".join(f"{lead}{text(record, name, info[name])}\n\n" for name, lead in parts.items() if info.get(name))
    samples: list[Passage] = [text(record, "a summary's text", summary.get("text")) for summary in summaries]
    return RawLabel("best_of_n", query + "TL;DR:", samples, index(record, "choice", len(samples)))


# ---- Single fields ----


def missing(record: Record, name: str) -> UserError:
    return record.error(f"{name} is missing or empty; found the fields {brief(list(record.fields), 200)}.")


def table_value(record: Record, name: str) -> Any:
    """A field's value. A table can hold messages, or summarize_from_feedback's objects, only as JSON in a cell."""
    value = record.fields.get(name)
    if (
        record.delimiter
        and value
        and (name in ("info", "summaries") or re.match(r"""\[\s*\{\s*["'](role|content)["']""", value))
    ):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise record.error(f"{name} is {brief(value)}; nested values in a table must be written as JSON.") from None
    if value is None or (record.delimiter and value == ""):
        raise missing(record, name)
    return value


def text(record: Record, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise record.error(f"{name} is {brief(value)}; it must be text.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise record.error(f"{name} holds {value[error.start]!r}, which is half of a character.") from None
    return value


def text_or_chat(record: Record, name: str) -> str:
    """Text as it is; chat messages as a transcript in the style of hh-rlhf, which any base model can read."""
    value = table_value(record, name)
    if not isinstance(value, list) or not value:
        return text(record, name, value)
    turns = []
    for message in value:
        if not isinstance(message, dict) or str(message.get("role")) not in SPEAKERS:
            raise record.error(
                f"{name} holds {brief(message)}; a message has content, and a role of {', '.join(SPEAKERS)}."
            )
        turns.append(f"\n\n{SPEAKERS[message['role']]}: {text(record, f'a message in {name}', message.get('content'))}")
    return "".join(turns)


def passages(record: Record, names: list[str]) -> list[Passage]:
    """The fields of OpenAI's layouts, each text or GPT-2 token ids."""
    values = [table_value(record, name) for name in names]
    if record.delimiter and all(re.fullmatch(r"\[[-\d,\s]*\]", str(value)) for value in values):
        values = [[int(digits) for digits in re.findall(r"-?\d{1,20}", value)] for value in values]
    return [
        token_ids(record, n, v) if isinstance(v, list) else text(record, n, v)
        for n, v in zip(names, values, strict=True)
    ]


def token_ids(record: Record, name: str, values: list[Any]) -> "array[int]":
    ids = [value for value in values if value != GPT2_PADDING]
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < GPT2_VOCABULARY):
        bad = next(value for value in ids if type(value) is not int or not 0 <= value < GPT2_VOCABULARY)
        raise record.error(
            f"{name} holds {brief(bad)}; token ids are GPT-2's, 0 to {GPT2_VOCABULARY - 1}, "
            f"and {GPT2_PADDING} for padding."
        )
    return array("i", ids)


def number(record: Record, name: str) -> float:
    written = value = table_value(record, name)
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
        if record.delimiter != ";" and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value):
            raise record.error(
                f"{name} is {written!r}, whose comma may mark decimals or thousands. Write it without one."
            )
        value = value.replace(",", ".")
        value = (
            float(value)
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value[:400]) and len(value) < 400
            else None
        )
    if type(value) not in (int, float) or not abs(value) < 1e15 or math.isnan(value):
        raise record.error(f"{name} is {brief(written)}; it must be a number of ordinary size.")
    return float(value)


def index(record: Record, name: str, count: int) -> int:
    value = number(record, name)
    if value != int(value) or not 0 <= value < count:
        raise record.error(
            f"{name} is {value:g}; among {count} samples it must be a whole number from 0 to {count - 1}."
        )
    return int(value)


def best(record: Record, count: int) -> Target:
    """One index, or a list of those that tie. A table writes the list as [0, 1]."""
    value = table_value(record, "best")
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value):
        value = value.strip()[1:-1].split(",")
    if not isinstance(value, list) or not value:
        return index(record, "best", count)
    tied = sorted({index(replace(record, fields={"best": item}), "best", count) for item in value})
    return tuple(tied) if len(tied) > 1 else tied[0]
