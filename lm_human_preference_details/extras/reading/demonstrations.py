"""A source for supervised fine-tuning -> token sequences, each with the part that is to be learned."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lm_human_preference_details.data import books, fields, queries, records, sources
from lm_human_preference_details.data.dialogues import REPLY, dialogue, messages_of, transcript
from lm_human_preference_details.data.formats import TextFormat
from lm_human_preference_details.data.tokens import Passage, Tokenizer, as_text, chars_for, tokenize
from lm_human_preference_details.messages import UserError, say

__all__ = ["Demonstration", "load_demonstrations"]

RESPONSES = ("response", "completion", "output", *fields.DIALOGUES)


@dataclass(slots=True)
class Demonstration:
    tokens: Sequence[int]
    learned: int  # how many of them, at the end, have a loss


def is_header(names: Collection[str]) -> bool:
    return any(name in names for name in ("text", *RESPONSES))


def read_pairs(record: records.Record, chars: int, prefer_text: bool) -> list[tuple[Passage, str]]:
    """(prompt, response). Plain text has no prompt, and comes in passages of about `chars` characters."""
    prompt, response = fields.first_of(record, fields.PROMPTS), fields.first_of(record, RESPONSES)
    # A `text` beside an answer is taken only where it stands for the whole record. Otherwise it may be the question.
    is_whole = prefer_text if prompt else str(record.fields.get(response)) in str(record.fields.get("text"))
    if "text" in record.fields and (not response or (is_whole and response not in ("response", "completion"))):
        text = fields.text_or_messages(record, "text")
        return [("", part) for part in books.split_if_long(text if isinstance(text, str) else transcript(text), chars)]
    if not (prompt and response):
        accepted = "prompt and response, or text; instruction, input and output; messages; conversations"
        raise fields.unknown(record, ("prompt", "response"), f"which are no text to learn. Accepted: {accepted}")
    reply = fields.text_or_messages(record, response)
    if isinstance(reply, list) and reply[-1]["role"] != "assistant":
        raise record.error(f"{response} must end with the assistant's reply, which is what is learned.")
    query = queries.read_query(record, response if response in fields.PROMPTS else prompt)
    if isinstance(reply, list):
        if len(reply) > 1 and response not in fields.DIALOGUES:  # the dialogue goes on before its last reply
            query = dialogue(messages_of(as_text([query])[0]) + reply[:-1])
        reply = (" " if str(query).endswith(REPLY) else "") + reply[-1]["content"]
    return [(query, reply)]


def tokens_of(prompt: Passage, response: str, form: TextFormat, max_length: int) -> tuple[list[int], list[int], bool]:
    """The two in tokens, and whether the prompt gave way. A response ends in an end token, to teach stopping."""
    end = [] if form.tokenizer.eos_token_id is None or not prompt else [form.tokenizer.eos_token_id]
    if form.is_original:
        first, second = tokenize(form.tokenizer, [prompt, response], chars_for(max_length))
        return first, second + end, False
    if not prompt:
        return [], replace(form, chat=False).query(response[: chars_for(max_length)]), False
    (whole,) = as_text([prompt])
    response = form.fit_response(whole, response)
    room = max(max_length // 2, max_length - len(form.encode(response)) - len(form.closing or end))
    prompt = replace(form, query_length=room).fit(whole)
    first, (second,) = form.split(prompt, [response])
    return first, second + ([] if form.uses_template(prompt) else end), prompt != whole


def load_demonstrations(
    source: sources.Source,
    tokenizer: Tokenizer,
    max_length: int,
    form: TextFormat | None = None,
    rename: Sequence[str] = (),
) -> list[Demonstration]:
    found, total, cut, form, name = [], 0, 0, form or TextFormat(tokenizer), sources.name_of(source)
    for record in records.read_records(source, is_header, rename, 2 * max_length):
        for pair in read_pairs(record, 2 * max_length, prefer_text=form.is_original):
            prompt, response, gave_way = tokens_of(*pair, form, max_length)
            tokens = prompt + response
            learned = min(len(tokens), max_length) - max(1, len(prompt))  # nothing predicts the first token
            total, cut = total + 1, cut + (gave_way or len(tokens) > max_length)
            if learned > 0:
                found.append(Demonstration(array("i", tokens[:max_length]), learned))
    books.report_dropped(name)
    say(f"Of {total:,} texts from {name}, {cut:,} were cut to {max_length} tokens and {total - len(found):,} skipped.")
    if not found:
        raise UserError(f"{name} has no text with a token to learn within --max-length {max_length}.")
    return found
