"""One field of a record -> text, messages, token ids or a number; or an error that says what it holds."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lm_human_preference_details.lib.data.dialogues import (
    BEGUN,
    REPLY,
    Message,
    dialogue,
    is_transcript,
    is_within,
    messages_of,
    transcript,
)
from lm_human_preference_details.lib.data.records import Record
from lm_human_preference_details.lib.data.tables import DATE
from lm_human_preference_details.lib.data.tokens import GPT2_PADDING, GPT2_VOCABULARY, Ids, Passage
from lm_human_preference_details.lib.messages import UserError, brief, say_once

PLAIN_PROMPTS = ("prompt", "query")
DIALOGUES = ("conversations", "messages")  # ShareGPT's name, and the usual one
PROMPTS = (*PLAIN_PROMPTS, "instruction", *DIALOGUES)
REPLIES = ("response", "completion", "output")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
# A field of one of these names bears on the prompt, so it is read or the file is refused.
OF_THE_PROMPT = re.compile(
    r"system(_prompt|_message|_instruction)?|(\w+_)?history|tools|functions|conversations?|messages"
    r"|(prompt|query|question|instruction|input|context|passage|document|image|audio|video)s?"
)

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
CONTENTS = ("content", "value", "text", "parts")  # where a message, or a part of one, keeps its text
STRUCTURE = re.compile("tool|function|reason|think|thought|image|audio|video|attach|context|prefix")  # in its keys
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


def lowered(value: Any) -> dict[str, Any]:
    """The entries of a message or a part. Parquet gives every message the keys of all, so those of None are absent."""
    entries = value.items() if isinstance(value, dict) else ()
    return {str(key).lower(): item for key, item in entries if item is not None}


def role_of(value: Any) -> str | None:
    turn = lowered(value)
    return ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())


def is_dialogue(value: Any) -> bool:
    """Whether it is a list of messages, or a string all of which is one."""
    turns = parsed(value)
    keys = [lowered(turn).keys() for turn in turns] if isinstance(turns, list) else []
    return bool(keys) and all(each & {"role", "from"} and each & {*CONTENTS, "tool_calls"} for each in keys)


def text(record: Record, name: str, value: Any) -> str:
    if not isinstance(value, str) or value == DATE:
        raise record.error(f"{name} is {'a date' if value == DATE else brief(value)}; it must be text.")
    if half := re.search("[\ud800-\udfff]", value):
        raise record.error(f"{name} holds {half[0]!r}, which is half of a character.")
    return value


def content(record: Record, name: str, value: Any) -> str:
    """Text, or a list of parts such as {"type": "text", "text": ...}. A part of any other type is refused."""
    texts = []
    for part in value if isinstance(value, list) else [value]:
        entries = lowered(part)
        is_text = str(entries.get("type", "text")).lower().endswith("text") and not entries.get("thought")
        found = next((entries[key] for key in CONTENTS if key in entries and is_text), part)
        texts.append(text(record, name, found))
    return "".join(texts)


def message(record: Record, name: str, value: Any) -> Message:
    """With role and content, or ShareGPT's from and value."""
    role = role_of(value)
    turn = lowered(value)
    if role is None:
        raise record.error(f"{name} holds {brief(value)}; a message has content, and a role of {', '.join(ROLES)}.")
    for key in (key for key in turn if turn[key] and key not in ("role", "from", *CONTENTS)):
        if STRUCTURE.search(key):
            raise record.error(f"a message in {name} has {key}, which would be lost. Write it into the content.")
        say_once(f"Of a message, only role and content are read, and not its {key}")
    said = next((turn[key] for key in CONTENTS if key in turn), None)
    return {"role": role, "content": content(record, f"a message in {name}", said)}


def text_or_messages(record: Record, name: str) -> str | list[Message]:
    value = table_value(record, name)
    if is_dialogue(value) and (name in PROMPTS or any(map(role_of, parsed(value)))):  # a reply may be other JSON
        value = parsed(value)
    if isinstance(value, dict | list) and value:
        return [message(record, name, each) for each in (value if isinstance(value, list) else [value])]
    return text(record, name, value)


def is_given(record: Record, name: str) -> bool:
    value = record.fields.get(name)
    return value not in (None, "", "[]", [], {}) and value == value  # pandas gives NaN for an empty cell


def system_text(record: Record, name: str) -> str:
    """A table holds a list of parts as a string."""
    value = record.fields[name]
    is_parts = re.match(r"""\[\{["'](type|text)""", str(value))
    return content(record, name, parsed(value) if is_parts else value)


def check_nothing_lost(record: Record, prompt: str, read_from: str = "") -> None:
    """The one rule: what a field that bears on the prompt says must be in the prompt."""
    for name, value in record.fields.items():
        if name == read_from or not OF_THE_PROMPT.fullmatch(name) or not is_given(record, name):
            continue
        if name in SYSTEMS:
            value = system_text(record, name)
        elif is_dialogue(value):  # it may be the prompt over again, with a reply
            value = message(record, name, parsed(value)[0])["content"]
        if not is_within(str(value), prompt):
            raise record.error(f"{name} would be lost. Write it into the prompt, or drop it: --rename-fields {name}=")


def whole_prompt(record: Record, shown: str, turns: list[Message], read_from: str = "") -> str:
    """The text `shown`, which stands for `turns`, with the record's system message and nothing left over."""
    system = first_of(record, SYSTEMS) or "system"
    if is_given(record, system) and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": system_text(record, system)}, *turns]
    check_nothing_lost(record, transcript(turns) + shown, read_from)
    if read_from in DIALOGUES or (read_from == "instruction" and len(turns) > 1):
        return dialogue(turns)
    return dialogue(turns, shown) if len(turns) > 1 or shown.endswith(REPLY) else shown


def is_answered(record: Record, turns: list[Message]) -> bool:
    """Whether the last turn is the record's reply. If other fields hold the replies, it may only have begun them."""
    given = [text_or_messages(record, name) for name in ("chosen", *REPLIES) if is_given(record, name)]
    replies = [each if isinstance(each, str) else each[-1]["content"] for each in given]
    return len(turns) > 1 and turns[-1]["role"] == "assistant" and (not replies or turns[-1]["content"] in replies)


def with_context(record: Record, name: str, asked: str) -> str:
    """Dolly's context, the text, and Alpaca's input. A `prompt` may have the two others written into it already."""

    def added(field: str) -> str:
        value = record.fields.get(field)
        is_new = isinstance(value, str) and (name == "instruction" or value not in asked)
        return text(record, field, value) if is_new else ""

    return "\n\n".join(filter(None, [added("context"), asked, added("input")]))


def read_prompt(record: Record, name: str) -> str:
    """A text with its context, or a dialogue up to the reply that is to come."""
    value = text_or_messages(record, name)
    if isinstance(value, list):
        turns = value[:-1] if name in DIALOGUES and is_answered(record, value) else value
        if turns[-1]["role"] == "assistant":
            raise record.error(f"the prompt {BEGUN}")
        return whole_prompt(record, transcript(turns) + REPLY, turns, name)
    if not is_transcript(value):
        value = with_context(record, name, value)
    return whole_prompt(record, value, messages_of(value), name)


def passages(record: Record, names: list[str]) -> list[Passage]:
    """The fields of OpenAI's layouts, each text or GPT-2 token ids."""
    values = [table_value(record, name) for name in names]
    if record.delimiter and all(IDS_IN_A_CELL.fullmatch(str(value)) for value in values):
        values = [[int(digits) for digits in re.findall(r"-?\d{1,20}", value)] for value in values]
    return [
        token_ids(record, name, value) if isinstance(value, list) else text(record, name, value)
        for name, value in zip(names, values, strict=True)
    ]


def token_ids(record: Record, name: str, values: list[Any]) -> Ids:
    for value in values:
        if type(value) is not int or not (0 <= value < GPT2_VOCABULARY or value == GPT2_PADDING):
            raise record.error(
                f"{name} holds {brief(value)}; token ids are GPT-2's, 0 to {GPT2_VOCABULARY - 1}, "
                f"and {GPT2_PADDING} for padding. For any other model, give the data as text."
            )
    if OF_THE_PROMPT.fullmatch(name):
        check_nothing_lost(record, "", name)
    ids = Ids("i", [value for value in values if value != GPT2_PADDING])
    ids.origin = record.origin
    ids.origin.is_openai_s |= values[-1:] == [GPT2_PADDING]
    return ids


def number(record: Record, name: str) -> float:
    written = value = table_value(record, name)
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
        if record.delimiter != ";" and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value):
            raise record.error(
                f"{name} is {written!r}, whose comma may mark decimals or thousands. Write it without one."
            )
        with suppress(ValueError):
            value = float(value.replace(",", "."))
    if type(value) not in (int, float) or not abs(value) < 1e15:  # nor is NaN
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
