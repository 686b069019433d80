"""A record's fields -> a query, its samples and what the labeller said of them."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from lm_human_preference_details.lib.data import fields
from lm_human_preference_details.lib.data.dialogues import (
    REPLY,
    TURN,
    LaterTurns,
    Message,
    messages_of,
    transcript,
    written,
)
from lm_human_preference_details.lib.data.fields import (
    best,
    first_of,
    index,
    number,
    parsed,
    passages,
    table_value,
    text,
)
from lm_human_preference_details.lib.data.records import Record
from lm_human_preference_details.lib.data.tokens import Passage, shared_length
from lm_human_preference_details.lib.messages import brief

LabelType = Literal["best_of_n", "scalar_rating", "scalar_compare"]
Target = float | tuple[int, ...]  # the best sample's index or those that tie, a rating, or sample1's lead over sample0

ACCEPTED = (
    "query, sample0, sample1, ..., best | query, sample, score | query, sample0, sample1, difference | "
    "prompt, chosen, rejected | chosen, rejected (whole texts or dialogues) | info, summaries, choice | "
    "input, preferred_output, non_preferred_output"
)
PAIR = ("prompt", "chosen", "rejected")
SAMPLE = re.compile(r"sample\d{1,6}")


@dataclass(slots=True)
class RawLabel:
    type: LabelType
    query: Passage
    samples: list[Passage]
    target: Target

    @property
    def prompt_key(self) -> str:
        """The same for one prompt in any layout. A label that has no prompt is known by its samples."""
        prompt = written(self.query) if isinstance(self.query, str) else self.query
        return str(prompt or sorted(str(sample).strip() for sample in self.samples)).strip()

    @property
    def answer_key(self) -> str:
        """The same for the rest of the label."""
        return repr([*(str(sample).strip() for sample in self.samples), self.target])


def layouts_of(names: Collection[str]) -> list[Callable[[Record], RawLabel]]:
    needs = {
        read_best_of_n: {"query", "samples", "best"},
        read_rating: {"query", "sample", "score"},
        read_difference: {"query", "samples", "difference"},
        read_pair: {"chosen", "rejected"},
        read_summaries: {"info", "summaries", "choice"},
        read_openai_pair: {"input", "preferred_output", "non_preferred_output"},
    }
    found = {"samples" if SAMPLE.fullmatch(name) else name for name in names if name != "samples"}
    found |= {"query"} if "prompt" in found and "chosen" not in found else set()
    return [reader for reader, needed in needs.items() if needed <= found]


def read_label(record: Record) -> RawLabel:
    layouts = layouts_of(record.fields)
    if len(layouts) != 1:
        problem = "fit more than one layout" if layouts else "are no layout"
        raise fields.unknown(record, PAIR, f"which {problem} of labels. Accepted: {ACCEPTED}")
    return layouts[0](record)


def sample_names(record: Record, at_least: int) -> list[str]:
    count = sum(bool(SAMPLE.fullmatch(name)) for name in record.fields)
    return [f"sample{n}" for n in range(max(at_least, count))]


def query_and_samples(record: Record, names: list[str]) -> tuple[Passage, list[Passage]]:
    name = first_of(record, fields.PLAIN_PROMPTS)
    if fields.is_dialogue(record.fields[name]):
        return fields.read_prompt(record, name), passages(record, names)
    query, *samples = passages(record, [name, *names])
    return fields.read_prompt(record, name) if isinstance(query, str) else query, samples


def read_best_of_n(record: Record) -> RawLabel:
    query, samples = query_and_samples(record, sample_names(record, at_least=2))
    return RawLabel("best_of_n", query, samples, best(record, len(samples)))


def read_rating(record: Record) -> RawLabel:
    return RawLabel("scalar_rating", *query_and_samples(record, ["sample"]), number(record, "score"))


def read_difference(record: Record) -> RawLabel:
    return RawLabel("scalar_compare", *query_and_samples(record, ["sample0", "sample1"]), number(record, "difference"))


def read_pair(record: Record) -> RawLabel:
    chosen, rejected = (fields.text_or_messages(record, name) for name in ("chosen", "rejected"))
    name = first_of(record, fields.PROMPTS)
    if isinstance(chosen, list) and isinstance(rejected, list):
        if not name or chosen[0]["role"] != "assistant":
            return split_chats(record, chosen, rejected)
        opening = messages_of(fields.read_prompt(record, name))
        return split_chats(replace(record, fields=record.fields | {name: None}), opening + chosen, opening + rejected)
    if isinstance(chosen, list) or isinstance(rejected, list):
        raise record.error("one of chosen and rejected is text, the other a list of messages. Both must be the same.")
    return split_texts(record, name, chosen, rejected)


def read_openai_pair(record: Record) -> RawLabel:
    """The format of OpenAI's preference fine-tuning."""
    given = parsed(table_value(record, "input"))
    pair = {"chosen": table_value(record, "preferred_output"), "rejected": table_value(record, "non_preferred_output")}
    asked = given | {"prompt": given.get("messages")} if isinstance(given, dict) else {"prompt": given}
    return read_pair(replace(record, fields=record.fields | {"input": None} | asked | pair))


def split_texts(record: Record, name: str, chosen: str, rejected: str) -> RawLabel:
    """The prompt is the field `name`, unless there is none or the two texts are whole dialogues that hold it."""
    shared = chosen[: shared_length(chosen, rejected)]
    prompt = fields.read_prompt(record, name) if name else ""
    are_dialogues = REPLY in shared.lstrip()
    if prompt.endswith(REPLY) and shared.startswith(prompt):
        end = len(prompt)
    elif name in fields.PLAIN_PROMPTS and not (are_dialogues and f"Human: {prompt.strip()}" in shared):
        end = 0
    elif are_dialogues:
        end = shared.rindex(REPLY) + len(REPLY)
    elif name:
        space = " " if prompt.endswith(REPLY) else ""  # as in a transcript
        return RawLabel("best_of_n", prompt, [space + chosen, space + rejected], 0)
    else:
        end = end_of_opening(record, shared)
    if not name or end not in (0, len(prompt)):
        prompt = chosen[:end]
        whole = fields.whole_prompt(record, prompt, messages_of(prompt))
        if messages_of(whole) != messages_of(prompt):  # the record has a system message
            prompt = whole
    responses = [chosen[end:], rejected[end:]]
    if prompt.endswith(REPLY):
        responses = [LaterTurns(each) if TURN.search(each) else each for each in responses]
    return RawLabel("best_of_n", prompt, [*responses], 0)


def response_of(turns: list[Message]) -> str:
    response = transcript(turns).removeprefix(REPLY)
    return LaterTurns(response) if len(turns) > 1 else response


def split_chats(record: Record, chosen: list[Message], rejected: list[Message]) -> RawLabel:
    """The prompt is what two dialogues share before a turn of the assistant's."""
    for n in reversed(range(1, min(len(chosen), len(rejected)))):
        is_asked = any(message["role"] == "user" for message in chosen[:n])
        if is_asked and chosen[:n] == rejected[:n] and chosen[n]["role"] == rejected[n]["role"] == "assistant":
            prompt = fields.whole_prompt(record, transcript(chosen[:n]) + REPLY, chosen[:n])
            return RawLabel("best_of_n", prompt, [response_of(chosen[n:]), response_of(rejected[n:])], 0)
    raise fields.unknown(record, PAIR, "but no prompt: chosen and rejected share no turn of the user's")


def end_of_opening(record: Record, shared: str) -> int:
    """The shared words of two texts are their prompt only if no other field could be: one that is more than an id."""
    for name, value in record.fields.items():
        is_id = not isinstance(value, str | list | dict) or re.fullmatch(r"[\w.:/@-]*", str(value), re.ASCII)
        if name not in PAIR and (not is_id or re.search("instruction|prompt|question|problem|input|context", name)):
            raise fields.unknown(record, PAIR, f"but no prompt. If {name} is not it, drop it: --rename-fields {name}=")
    return shared.rindex(" ") if shared[: shared.rfind(" ") + 1].strip() else 0


def read_summaries(record: Record) -> RawLabel:
    """A comparison of summarize_from_feedback, with the query worded as in Stiennon et al. 2020."""
    info, summaries = (parsed(table_value(record, name)) for name in ("info", "summaries"))
    if not isinstance(summaries, list) or len(summaries) < 2 or not all(isinstance(s, dict) for s in summaries):
        raise record.error(f"summaries is {brief(summaries)}; it must be a list of two or more objects with a text.")
    if not isinstance(info, dict) or not (info.get("post") or info.get("article")):
        raise record.error(f"info is {brief(info)}; it must be an object with a post or an article.")
    parts = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: ", "article": "ARTICLE: "}
    query = "".join(f"{lead}{text(record, name, info[name])}\n\n" for name, lead in parts.items() if info.get(name))
    samples: list[Passage] = [text(record, "a summary's text", summary.get("text")) for summary in summaries]
    return RawLabel("best_of_n", query + "TL;DR:", samples, index(record, "choice", len(samples)))
