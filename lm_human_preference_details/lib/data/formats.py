"""How a model reads a prompt and a response: as the original did, as the stock tokenizer does, or in a chat template.

Labels and PPO's episodes go through the same `TextFormat.row`, so a reward model reads the two alike.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from lm_human_preference_details.lib.data import dialogues, spacing
from lm_human_preference_details.lib.data.dialogues import Message, is_transcript, messages_of, written
from lm_human_preference_details.lib.data.tokens import Passage, Tokenizer, chars_for, decode, encode, shared_length
from lm_human_preference_details.lib.messages import UserError, brief, first_line

UNCUT = 1 << 20  # a length that no text reaches
KEPT = ("date", "mends_spaces", "trims_first")  # by a continued run, as no option sets them
RECORDED = ("query_length", "response_length", "chat", "special_tokens", "query_keep", *KEPT)


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Tokenizer
    query_length: int = UNCUT
    response_length: int = UNCUT
    chat: bool = False
    special_tokens: bool = False  # in a text they are tokens, and a text begins as the model expects
    query_keep: str = "start"
    end_tokens: tuple[int, ...] = ()  # at which a sampled response stops
    date: str = field(default_factory=lambda: datetime.now().date().isoformat())  # for a template that prints one
    mends_spaces: bool = True  # between a prompt and its response, where a file has too few or too many
    trims_first: bool = True  # --task.start-text is looked for in the whole of a text, before any cut
    has_start_text: bool = False  # and the task has one

    @property
    def is_original(self) -> bool:
        return not (self.special_tokens or self.end_tokens) and self.query_keep == "start"

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RECORDED}

    @cached_property
    def beginning(self) -> list[int]:
        wanted = self.special_tokens and self.tokenizer("a")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return [self.tokenizer.bos_token_id] if wanted else []

    def encode(self, text: str) -> list[int]:
        return encode(self.tokenizer, [text], sampled=self.special_tokens)[0]

    def uses_template(self, prompt: str) -> bool:
        """A prompt that opens with one of the model's own marks has been through the template already."""
        return self.chat and not (prompt.lstrip().startswith(self.marks) and not hasattr(prompt, "messages"))

    @cached_property
    def marks(self) -> tuple[str, ...]:
        return tuple(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    @cached_property
    def template(self) -> str:
        """With our date written in, so that a run reads the same ids on every day."""
        day = datetime.fromisoformat(self.date)
        template = self.tokenizer.get_chat_template()
        return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(day.strftime(call[2])), template)

    def render(self, messages: list[Message], cue: bool) -> str:
        text = self.apply_template(messages, cue)
        self.check_none_dropped(messages)
        return text

    def apply_template(self, messages: list[Message], cue: bool) -> str:
        try:
            options: Any = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": cue}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template may raise whatever it likes
            raise UserError(f"the chat template refuses {brief(messages, 200)}: {first_line(error)}") from None

    def check_none_dropped(self, messages: list[Message]) -> None:
        """Tried on stand-ins, as a template may rightly tidy what a message says."""
        probe = [message | {"content": f"@{n}@"} for n, message in enumerate(messages)]
        try:
            text = self.apply_template(probe, cue=False)
        except UserError:
            return
        for message, stand_in in zip(messages, probe, strict=True):
            if message["content"].strip() and stand_in["content"] not in text:
                raise UserError(
                    f"the chat template drops the {message['role']} message {brief(message['content'], 200)}. "
                    "Write it into the user's last turn, take it out of the data, or switch the chat template off."
                )

    def checked(self, prompt: Passage) -> Passage:
        """A prompt from a file, in the form in which the model reads all of it."""
        if not isinstance(prompt, str):
            return prompt
        if not self.chat:
            return dialogues.with_system_text(prompt)
        if dialogues.TURN.match(prompt) and dialogues.REPLY in prompt and not is_transcript(prompt):
            raise UserError(f"the prompt {brief(prompt, 200)} {dialogues.BEGUN}")
        if len(messages := messages_of(prompt)) > 1:
            self.check_none_dropped(messages)
        return prompt

    def query(self, prompt: str, prefix: str = "", suffix: str = "") -> list[int]:
        if self.uses_template(prompt):
            *earlier, last = messages_of(prompt)
            return self.encode(self.render([*earlier, last | {"content": prefix + last["content"] + suffix}], cue=True))
        return self.with_beginning(self.encode(prefix + prompt + suffix))

    def with_beginning(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.beginning else self.beginning + ids

    def shorten(self, text: str, tokens: int, keep: str) -> str:
        """`text` less about that many tokens."""
        ids = self.encode(text)
        kept = decode(self.tokenizer, [ids[tokens:] if keep == "end" else ids[:-tokens]])[0].strip("\ufffd")
        return kept if len(kept) < len(text) else text[1:] if keep == "end" else text[:-1]

    def fit(self, prompt: str) -> str:
        """The prompt, cut to a query's length. A dialogue loses its oldest turns first, and keeps a system message."""
        while prompt and (excess := len(self.query(prompt)) - self.query_length) > 0:
            if not (self.uses_template(prompt) or (is_transcript(prompt) and self.query_keep == "end")):
                # What has been through the template keeps its opening mark, or it would go through it again.
                mark = re.match(rf"\s*({'|'.join(map(re.escape, self.marks))})(\w*\n)?(?=.)", prompt, re.S)
                opening = mark[0] if mark and self.chat else ""
                prompt = opening + self.shorten(prompt[len(opening) :], excess, self.query_keep)
                continue
            messages = list(messages_of(prompt))
            first = int(messages[0]["role"] == "system")
            longest = max(range(len(messages)), key=lambda n: len(messages[n]["content"]))
            if later := [n for n, message in enumerate(messages) if message["role"] == "user" and n > first]:
                del messages[first : self.first_turn_kept(prompt, first, later)]
            elif content := messages[longest]["content"]:
                cut = min(excess, len(self.encode(content)) // 2 + 1)
                messages[longest] = messages[longest] | {"content": self.shorten(content, cut, self.query_keep)}
            else:
                raise UserError(f"--task.query-length must be above {self.query_length + excess} to hold a dialogue.")
            prompt = dialogues.in_style_of(prompt, messages)
        return prompt

    def first_turn_kept(self, prompt: str, first: int, starts: list[int]) -> int:
        """The earliest of `starts` from which the dialogue fits, or else the last."""
        messages = messages_of(prompt)

        def fits(start: int) -> bool:
            kept = dialogues.in_style_of(prompt, messages[:first] + messages[start:])
            return len(self.query(kept)) <= self.query_length

        return starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]

    def bare(self, prompt: str, response: str) -> str:
        """Without an end token, which a sampled response loses too, or the space that a transcript puts before it."""
        if self.special_tokens and (end := self.tokenizer.eos_token) and response.rstrip().endswith(end):
            response = response.rstrip().removesuffix(end)
        return response.removeprefix(" ") if self.chat and is_transcript(prompt) else response

    def fit_response(self, prompt: str, response: str) -> str:
        kept = self.bare(prompt, response)[: chars_for(self.response_length)]
        if (excess := len(self.encode(kept)) - self.response_length) > 0:
            kept = self.shorten(kept, excess, "start")
        return type(response)(kept)  # LaterTurns stay such

    def joined(self, prompt: Any, responses: list[Any]) -> tuple[Any, list[Any]]:
        """With the space between them, unless a template parts them."""
        return spacing.joined(prompt, responses) if self.mends_spaces and not self.chat else (prompt, responses)

    def read(self, prompt: str, response: str) -> list[int]:
        """What a reward model reads of a sampled response. One that the template spoils follows the query as it is."""
        prompt, (response,) = self.joined(prompt, [response])
        response = self.fit_response(prompt, response)
        prompt = self.fit(prompt if self.chat else dialogues.with_system_text(prompt))
        with suppress(UserError):
            return self.row(prompt, response)
        return self.query(prompt) + self.encode(response) + self.closing

    def row(self, prompt: str, response: str) -> list[int]:
        """What it reads of a prompt and a response that fit."""
        if self.uses_template(prompt):
            turns = dialogues.turns_of(response)
            text = self.render(messages_of(prompt) + turns, cue=False)
            if not all(dialogues.is_within(turn["content"], text) for turn in turns):
                raise UserError(
                    f"the chat template drops or changes part of the reply {brief(response, 200)}, such as its "
                    "reasoning. Take that part out of the data, or switch the chat template off."
                )
            return self.encode(text)
        return self.query(prompt + response) if self.special_tokens else self.query(prompt) + self.encode(response)

    def split(self, prompt: str, responses: list[str]) -> tuple[list[int], list[list[int]]]:
        """The rows, as the tokens that they share with the query and the rest of each."""
        rows = [self.row(prompt, response) for response in responses]
        shared = shared_length(self.query(prompt), *rows)
        return rows[0][:shared], [row[shared:] for row in rows]

    @cached_property
    def closing(self) -> list[int]:
        """What the chat template puts after a reply."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "@@"}]
        return self.encode(self.render(turns, cue=False).rpartition("@@")[2]) if self.chat else []

    @property
    def end_of_turn(self) -> list[int]:
        """The special token with which the chat template ends a reply, if it has one."""
        return [id for id in self.closing if decode(self.tokenizer, [[id]])[0] in self.marks][:1]


@dataclass
class Prompts:
    """What a batch of queries was made from. Their responses may be several to a query, in the queries' order."""

    format: TextFormat
    texts: list[Any] = field(default_factory=list)  # needed only under a chat template
    fields: dict[str, list[Any]] = field(default_factory=dict)  # of their records, for a reward function

    def contexts(self, queries: list[list[int]], prefix: str, suffix: str) -> list[list[int]]:
        form = self.format
        texts = self.texts if form.chat else decode(form.tokenizer, [ids[len(form.beginning) :] for ids in queries])
        return [form.query(text, prefix, suffix) for text in texts]

    def as_label(self, queries: Any, responses: Any) -> list[tuple[str, str]]:
        """Each episode's prompt and response as a file of labels would hold them, without end token or padding."""
        form = self.format
        pairs = []
        for n, (query, response) in enumerate(zip(queries.tolist(), responses.tolist(), strict=True)):
            query = [id for id in query if id >= 0][len(form.beginning) :]
            response = [id for id in response if id >= 0 and id not in form.end_tokens]
            prompt, whole, alone = decode(form.tokenizer, [query, query + response, response])
            if form.chat:
                prompt = self.texts[n * len(self.texts) // len(queries)]
                reply = spacing.Unspaced(alone) if form.mends_spaces else alone  # for a reader with no template
                pairs.append((prompt, f" {alone}" if is_transcript(prompt) else reply))
            else:  # SentencePiece drops the space at the start of a text, so a response is decoded after its query
                pairs.append((prompt, whole[len(prompt) :] if whole.startswith(prompt) else alone))
        return pairs

    def as_text(self, queries: Any, responses: Any) -> tuple[list[str], list[str]]:
        """The same for people and reward functions: in a chat, a lone question is not dressed as a transcript."""
        pairs = self.as_label(queries, responses)
        if self.format.chat:
            pairs = [(written(x), spacing.Unspaced(y[1:]) if is_transcript(x) else y) for x, y in pairs]
        return [str(prompt) for prompt, _ in pairs], [reply for _, reply in pairs]

    def rows(self, queries: Any, responses: Any, reader: TextFormat | None) -> list[list[int]]:
        """The episodes in the tokens of a reward model. The original's reads the very ids that were sampled."""
        if reader is None or (reader.is_original and self.format.is_original):
            return [[id for id in q + r if id >= 0] for q, r in zip(queries.tolist(), responses.tolist(), strict=True)]
        reader = replace(reader, query_length=self.format.query_length, response_length=self.format.response_length)
        return [reader.read(x, y) for x, y in self.as_label(queries, responses)]
