"""Which tokens are the assistant's, where a response goes on through later turns of a dialogue."""

from collections.abc import Callable
from functools import partial

from lm_human_preference_details.lib.data.dialogues import TURN, LaterTurns, messages_of, turns_of
from lm_human_preference_details.lib.data.formats import TextFormat
from lm_human_preference_details.lib.data.tokens import shared_length

Span = tuple[int, int]  # of characters


def own_tokens(form: TextFormat, prompt: str, response: str) -> list[bool]:
    """For each token of `form.row`: whether it belongs to a reply, or is the end of turn after one."""
    encode: Callable[[str], list[int]]
    if form.uses_template(prompt):
        text, spans = replies_in_template(form, prompt, response)
        encode = form.encode
        closing = form.closing
    else:
        text = response
        spans = replies_in_transcript(response)
        encode = partial(form.row, prompt)
        closing = []
    row = encode(text)
    is_own = [False] * len(row)
    for start, end in spans:
        first = shared_length(encode(text[:start]), row)
        last = min(len(encode(text[:end])), len(row))
        last += shared_length(row[last:], closing)
        is_own[first:last] = [True] * (last - first)
    return is_own


def replies_in_template(form: TextFormat, prompt: str, response: str) -> tuple[str, list[Span]]:
    """A template may write anything around a reply, so a reply is known as what changes when it is replaced."""
    opening = messages_of(prompt)
    messages = opening + turns_of(response)
    text = form.render(messages, cue=False)
    spans = []
    for n in range(len(opening), len(messages)):
        if messages[n]["role"] == "assistant":
            other = form.render([*messages[:n], messages[n] | {"content": "\0"}, *messages[n + 1 :]], cue=False)
            spans.append((shared_length(text, other), len(text) - shared_length(text[::-1], other[::-1])))
    return text, [(0, spans[0][1]), *spans[1:]]  # as for a lone reply, all that follows the query counts


def replies_in_transcript(response: str) -> list[Span]:
    turns = [turn for turn in TURN.finditer(response) if "\n" in turn[0]]
    starts = [("Assistant", 0), *((turn[1], turn.end(1) + len(":")) for turn in turns)]
    ends = [*(turn.start() for turn in turns), len(response)]
    return [(start, end) for (speaker, start), end in zip(starts, ends, strict=True) if speaker == "Assistant"]


def others_tokens(form: TextFormat, prompt: str, response: object, start: int) -> frozenset[int]:
    """The places of the tokens that are not the assistant's, counted from token `start` of the row."""
    if not isinstance(response, LaterTurns):
        return frozenset()
    return frozenset(place for place, is_own in enumerate(own_tokens(form, prompt, response)[start:]) if not is_own)
