"""One field of a record -> text, messages, token ids or a number; or an error that says what it holds."""

import ast
import json
import math
import re
from array import array
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lm_human_preference_details.data.dialogues import REPLY, Message, dialogue, messages_of, transcript
from lm_human_preference_details.data.records import Record
from lm_human_preference_details.data.tables import DATE
from lm_human_preference_details.data.tokens import GPT2_PADDING, GPT2_VOCABULARY, Passage
from lm_human_preference_details.messages import UserError, brief, say_once

PLAIN_PROMPTS = ("prompt", "query")
DIALOGUES = ("conversations", "messages")  # ShareGPT's name, and the usual one
PROMPTS = (*PLAIN_PROMPTS, "instruction", *DIALOGUES)
UNREAD = ("history", "tools", "functions")  # parts of a dialogue that stand beside its messages
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
STRUCTURE = re.compile("tool|function|reason|think|thought")  # in a key of a message: a part of what the model says
IDS_IN_A_CELL = re.compile(r"\[[-\d,\s]*\]")


def first_of(record: Record, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in record.fields), "")


def unknown(record: Record, needed: tuple[str, ...], problem: str) -> UserError:
    """A refusal. Only the user knows which field is which, so it suggests no name."""
    advice = f"To read fields under other names: --rename-fields {' '.join(f'FIELD={name}' for name in needed)}"
    if record.delimiter:
        advice = f"If that is a row of data, the header is missing: add a line such as {','.join(needed)}. {advice}"
    return record.error(f"found the fields {brief(list(record.fields), 400)}, {problem}. {advice}")


def table_value(record: Record, name: str) -> Any:
    value = record.fields.get(name)
    if value is None or (record.delimiter and value == ""):
        raise record.error(f"{name} is missing or empty; found the fields {brief(list(record.fields), 200)}.")
    return value


def parsed(value: Any) -> Any:
    """The list or object that all of a string is, in JSON or as pandas or NumPy write it. Else the value itself."""
    if isinstance(value, str) and re.match(r"""\s*\[?\s*\{\s*["']""", value):
        for parse in (json.loads, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {"))):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(value)
    return value


def is_dialogue(value: Any) -> bool:
    """The one rule for a string, in any field: all of it is a list of messages, and one of them has a role we know."""
    turns = parsed(value)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return False
    are_messages = all(
        {"role", "from"} & turn.keys() and {"content", "value", "tool_calls"} & turn.keys() for turn in turns
    )
    return are_messages and any(str(turn.get("role", turn.get("from"))) in ROLES for turn in turns)


def text(record: Record, name: str, value: Any) -> str:
    if not isinstance(value, str) or value == DATE:
        raise record.error(f"{name} is {'a date' if value == DATE else brief(value)}; it must be text.")
    if half := re.search("[\ud800-\udfff]", value):
        raise record.error(f"{name} holds {half[0]!r}, which is half of a character.")
    return value


def message(record: Record, name: str, value: Any) -> Message:
    """With role and content, or ShareGPT's from and value. The content is text, or a list of text parts."""
    role = ROLES.get(str(value.get("role", value.get("from")))) if isinstance(value, dict) else None
    if role is None:
        raise record.error(f"{name} holds {brief(value)}; a message has content, and a role of {', '.join(ROLES)}.")
    for key in (key for key in value if value[key] and key not in ("role", "content", "from", "value")):
        if STRUCTURE.search(str(key)):
            raise record.error(f"a message in {name} has {key}, which would be lost. Write it into the content.")
        say_once(f"Of a message, only role and content are read, and not its {key}")
    content = value.get("content", value.get("value"))
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    parts = [part.get("text") if part.get("text") is not None else part for part in content] if is_parts else [content]
    return {"role": role, "content": "".join(text(record, f"a message in {name}", part) for part in parts)}


def text_or_messages(record: Record, name: str) -> str | list[Message]:
    value = table_value(record, name)
    value = parsed(value) if is_dialogue(value) else value
    if isinstance(value, dict | list) and value:
        return [message(record, name, each) for each in (value if isinstance(value, list) else [value])]
    return text(record, name, value)


def system_message(record: Record, messages: list[Message]) -> list[Message]:
    system = record.fields.get("system")
    is_new = isinstance(system, str) and system and messages[0]["role"] != "system"
    return [{"role": "system", "content": text(record, "system", system)}] if is_new else []


def check_nothing_lost(record: Record) -> None:
    for name in UNREAD:
        if record.fields.get(name) not in (None, "", [], "[]"):
            raise record.error(f"{name} would be lost. Write it into the messages, or drop it: --rename-fields {name}=")


def read_prompt(record: Record, name: str) -> str:
    """Text as it is, Alpaca's instruction with its input, or a dialogue up to the reply that is to come."""
    check_nothing_lost(record)
    value = text_or_messages(record, name)
    if isinstance(value, list):
        answered = name in DIALOGUES and len(value) > 1 and value[-1]["role"] == "assistant"
        turns, value = (value[:-1] if answered else value), transcript(value) + REPLY
    else:
        if name == "instruction":
            value = "\n\n".join(text(record, "input", part) for part in (value, record.fields.get("input")) if part)
        turns = messages_of(value)
    turns = system_message(record, turns) + turns
    if name in DIALOGUES or (name == "instruction" and len(turns) > 1):
        return dialogue(turns)
    return dialogue(turns, value) if len(turns) > 1 or value.endswith(REPLY) else value


def passages(record: Record, names: list[str]) -> list[Passage]:
    """The fields of OpenAI's layouts, each text or GPT-2 token ids."""
    values = [table_value(record, name) for name in names]
    if record.delimiter and all(IDS_IN_A_CELL.fullmatch(str(value)) for value in values):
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


def best(record: Record, count: int) -> int | tuple[int, ...]:
    """One index, or a list of those that tie. A table writes the list as [0, 1]."""
    value = table_value(record, "best")
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value):
        value = value.strip()[1:-1].split(",")
    if not isinstance(value, list) or not value:
        return index(record, "best", count)
    tied = sorted({index(replace(record, fields={"best": item}), "best", count) for item in value})
    return tuple(tied) if len(tied) > 1 else tied[0]
