"""A source for supervised fine-tuning -> token sequences, each with the part that is to be learned."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lm_human_preference_details.data import books, layouts, queries, records, sources
from lm_human_preference_details.data.tokens import Passage, chars_for, tokenize
from lm_human_preference_details.messages import UserError, brief, say

PROMPTS, RESPONSES = ("prompt", "query"), ("response", "completion")


@dataclass(slots=True)
class Demonstration:
    tokens: Sequence[int]
    learned: int  # how many of them, at the end, have a loss


def is_header(names: Collection[str]) -> bool:
    return any(name in names for name in ("text", *RESPONSES))


def read_pairs(source: str, max_length: int) -> Iterator[tuple[Passage, Passage]]:
    """(prompt, response). Plain text has no prompt, and comes in passages that mostly fit."""
    files, passage_chars = sources.find_files(source), 2 * max_length
    if files is None:
        yield from pairs_in(records.read_records(source, is_header), passage_chars)
    for path in files or []:
        if records.container_of(path) == "text":
            yield from (("", text) for text in books.read_text_file(path, passage_chars))
        else:
            yield from pairs_in(records.read_file(path, is_header), passage_chars)


def pairs_in(stream: Iterator[records.Record], chars: int) -> Iterator[tuple[Passage, Passage]]:
    first = next(stream, None)
    if first is None:
        return
    prompt, response = (next((name for name in names if name in first.fields), None) for names in (PROMPTS, RESPONSES))
    if not (prompt and response) and (response or "text" not in first.fields):
        raise first.error(f"found the fields {brief(list(first.fields), 400)}. Accepted: prompt and response, or text.")
    for record in chain([first], stream):
        if prompt and response:
            yield (
                queries.read_query(record, prompt),
                layouts.text(record, response, layouts.table_value(record, response)),
            )
        else:
            yield from (("", text) for text in books.split_if_long(layouts.text_or_chat(record, "text"), chars))


def load_demonstrations(source: str, tokenizer: Any, max_length: int) -> list[Demonstration]:
    """A response to a prompt gets an end-of-text token, so that the model learns to stop."""
    found, total, cut = [], 0, 0
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for pair in read_pairs(source, max_length):
        prompt, response = tokenize(tokenizer, pair, chars_for(max_length))
        tokens = prompt + response + (end if prompt else [])
        learned = min(len(tokens), max_length) - max(1, len(prompt))  # nothing predicts the first token
        total, cut = total + 1, cut + (len(tokens) > max_length)
        if learned > 0:
            found.append(Demonstration(array("i", tokens[:max_length]), learned))
    say(
        f"Of {total:,} texts from {source}, {cut:,} were cut to {max_length} tokens and {total - len(found):,} skipped."
    )
    if not found:
        raise UserError(f"{source} has no text with a token to learn within --max-length {max_length}.")
    return found
