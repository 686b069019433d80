"""A source of queries -> its texts, in its order, each cleaned and tokenised only when it is asked for."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from lm_human_preference_details.lib.data import books, disk, fields, layouts, records, sources, spacing
from lm_human_preference_details.lib.data.dialogues import Dialogue
from lm_human_preference_details.lib.data.formats import UNCUT, Prompts, TextFormat
from lm_human_preference_details.lib.data.labels import labels_in
from lm_human_preference_details.lib.data.tokens import Passage, Tokenizer, as_text, chars_for, tokenize
from lm_human_preference_details.lib.messages import UserError, say

LARGE_BYTES = 100_000_000  # more than this is not held in each process's memory

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
NAMES = ("prompt", "query", "text", "post", "content", "article", "instruction", "conversations", "messages")
CLEANERS: dict[str, Callable[[str], str]] = dict.fromkeys(("post", "content"), books.clean_post)
CLEANERS["article"] = books.clean_article


@dataclass
class Texts:
    source: str
    rows: Any  # a list of passages, or a data set with one column
    tokenizer: Tokenizer
    query_length: int
    field_name: str = "text"
    counts: Counter[str] = field(default_factory=Counter)
    known_fingerprint: str = ""
    form: TextFormat | None = None
    fields: dict[str, list[Any]] = field(default_factory=dict)  # further ones, a value for each row
    is_typed: bool = False  # from lines of text or a table, where nobody sees a space at the end

    @property
    def format(self) -> TextFormat:
        return self.form or TextFormat(self.tokenizer, self.query_length)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[int]:
        return self.tokens([index])[0]

    def raw(self, indices: list[int] | range) -> list[Passage]:
        if not hasattr(self.rows, "column_names"):
            return [self.rows[index] or "" for index in indices]
        (column,) = self.rows[indices].values()  # never `rows[name][index]`, which takes 0.2 s at BookCorpus's size
        return [row or "" for row in column]

    def cleaned(self, indices: list[int]) -> list[Passage]:
        return [self.clean(row) if isinstance(row, str) else row for row in self.raw(indices)]

    def clean(self, text: str) -> str:
        if self.field_name in CLEANERS:
            text = CLEANERS[self.field_name](text)
        is_exact = not (self.is_typed or self.format.special_tokens)  # the original reads a record's text as it is
        return spacing.without_end_spaces(text) if self.format.mends_spaces and not is_exact else text

    def tokens(self, indices: list[int]) -> list[list[int]]:
        if self.format.is_original:
            return tokenize(self.tokenizer, self.cleaned(indices), chars_for(self.query_length))
        fitted = self.prompts(indices).texts
        self.counts["fitted"] += sum(map(str.__ne__, fitted, as_text(self.cleaned(indices), self.tokenizer)))
        return [self.format.query(text) if text else [] for text in fitted]

    def prompts(self, indices: list[int]) -> Prompts:
        whole = [] if self.format.is_original else as_text(self.cleaned(indices), self.tokenizer)
        texts = [self.format.fit(text) for text in whole]
        return Prompts(self.format, texts, {name: [all_[i] for i in indices] for name, all_ in self.fields.items()})

    def count(self, tokens: list[int], query: list[int]) -> None:
        """Note what became of a text."""
        self.counts["whole" if query and len(query) == len(tokens) else "cut" if query else "skipped"] += 1

    def summary(self) -> str:
        cut = self.counts["cut"]
        skipped = self.counts["skipped"]
        fitted = self.counts["fitted"]
        total = self.counts.total() - fitted
        cut = max(cut, fitted)
        return f"Of {total:,} texts read from {self.source}, {cut:,} were cut and {skipped:,} skipped."

    def fingerprint(self) -> str:
        """Of every text; for a hub data set, which may have 74 million, of their number and a thousand of them."""
        return self.known_fingerprint or self.digest(1 if isinstance(self.rows, list) else max(1, len(self) // 1000))

    def dialogues_fingerprint(self) -> str:
        """A text need not show all the messages that it stands for, such as a system message."""
        dialogues = [row.messages for row in self.rows if isinstance(row, Dialogue)] if type(self.rows) is list else []
        return hashlib.sha256(repr(dialogues).encode()).hexdigest()

    def digest(self, stride: int) -> str:
        digest = hashlib.sha256(f"{len(self)} {self.field_name}".encode())
        indices = range(0, len(self), stride)
        for start in range(0, len(indices), 100_000):
            rows = self.raw(indices[start : start + 100_000])
            digest.update("".join(f"{row if isinstance(row, str) else list(row)}\0" for row in rows).encode())
        digest.update(repr(self.fields).encode() if self.fields else b"")
        return digest.hexdigest()


def load_texts(
    source: sources.Source,
    tokenizer: Tokenizer,
    query_length: int,
    form: TextFormat | None = None,
    rename: Sequence[str] = (),
    wanted: Collection[str] = (),
) -> Texts:
    """`wanted`: further fields to keep, of those that the records have."""
    chars = max(400, 6 * query_length)  # of a passage: enough for a full query after its first sentence is dropped
    if form and form.has_start_text:
        form = replace(form, query_length=UNCUT)  # the trainer cuts a text, once it has found its start
    texts = Texts(sources.name_of(source), [], tokenizer, query_length, form=form, fields={name: [] for name in wanted})
    is_plain = not (wanted or texts.format.chat)
    files = sources.find_files(source)

    def rows_of(part: sources.Source) -> Iterator[Passage]:
        if is_plain and isinstance(part, Path) and (column := records.text_column(part, fields.is_dialogue)):  # faster
            return (row for text in column for row in books.split_if_long(text, chars))
        return record_rows(texts, records.read_records(part, is_header, rename, chars), chars)

    if files is None:
        dataset = sources.load_dataset(source)
        column = text_column(texts, dataset, [*wanted, *(pair.partition("=")[0] for pair in rename)], chars)
        texts.rows = list(rows_of(dataset)) if column is None else column
    else:
        key = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns, chars, rename) for path in files]
        texts.is_typed = any(sources.suffix_of(path) not in RECORD_SUFFIXES for path in files)
        texts.rows = chain.from_iterable(map(rows_of, files))
        if is_plain and sum(size for _, size, *_ in key) >= LARGE_BYTES:
            keep_on_disk(texts, key)
        else:
            texts.rows = list(texts.rows)
    texts.fields = {name: values for name, values in texts.fields.items() if any(x is not None for x in values)}
    books.report_dropped(texts.source)
    if not len(texts):
        raise UserError(f"{texts.source} has no text in it, so it gives no query.")
    say(f"Read {len(texts):,} texts from {texts.source} (as {texts.field_name})")
    return texts


def keep_on_disk(texts: Texts, key: object) -> None:
    """Even the first row takes the whole of its file into memory, so the other processes wait from the start."""

    def describe(dataset: Any) -> tuple[str, str]:
        return texts.field_name, replace(texts, rows=dataset).digest(1)

    with disk.alone(key):
        first = [] if disk.is_stored(key) else list(islice(texts.rows, 1))
        rows = chain(first, texts.rows)
        if first and not isinstance(first[0], str):  # token ids are small enough as they are
            texts.rows = list(rows)
        else:
            texts.rows, (texts.field_name, texts.known_fingerprint) = disk.stored(key, rows, describe)


def is_header(names: Collection[str]) -> bool:
    return bool(layouts.layouts_of(names) or query_field(names))


def query_field(names: Collection[str]) -> str:
    """Beside Alpaca's instruction, a `text` holds the answer too."""
    return next((name for name in NAMES if name in names and not (name == "text" and "instruction" in names)), "")


def record_rows(texts: Texts, stream: Iterator[records.Record], chars: int) -> Iterator[Passage]:
    """The queries, whose field is noted in `texts`. A file of labels gives its prompts."""
    if (first := next(stream, None)) is None:
        return
    stream, copy = tee(chain([first], stream))
    name = query_field(first.fields)
    if layouts.layouts_of(first.fields):
        name = ""
        found = (label.query for label in labels_in(copy))
    elif name:
        as_ids = name == "query" and bool(first.delimiter and fields.IDS_IN_A_CELL.fullmatch(first.fields[name]))
        found = (fields.passages(record, [name])[0] if as_ids else read_query(record, name) for record in copy)
    else:
        raise fields.unknown(first, ("prompt",), f"and a query is read from one of: {', '.join(NAMES)}")
    texts.field_name = texts.field_name if first.is_plain_text else name or "text"
    for record, query in zip(stream, found, strict=True):
        for row in books.split_if_long(query, chars) if name == "text" and isinstance(query, str) else [query]:
            for further, values in texts.fields.items():
                values.append(record.fields.get(records.field_name(further)))
            yield texts.format.checked(row)


def read_query(record: records.Record, name: str) -> Passage:
    value = record.fields.get(name)
    if value == "" and name != "instruction":
        return ""  # skipped and counted, like any text that gives no query
    if record.is_plain_text and not fields.is_dialogue(value):  # faster, as it has no other field
        return fields.text(record, name, value)
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        return fields.token_ids(record, name, value)
    return fields.read_prompt(record, name)


def text_column(texts: Texts, dataset: Any, by_record: list[str], chars: int) -> Any:
    """A data set's column of plain text stays on disk. None if it has more to read, as a field of `by_record`."""
    name = query_field(names := getattr(dataset, "column_names", []))
    others = {other.lower() for other in names if other != name}
    bears_on_it = any(map(fields.OF_THE_PROMPT.fullmatch, others))
    is_special = bears_on_it or layouts.layouts_of(names) or {*others, name} & set(map(str.lower, by_record))
    top = dataset[:100][name] if name and name not in ("instruction", *fields.DIALOGUES) and not is_special else []
    if not top or not all(isinstance(text, str) and not fields.is_dialogue(text) for text in top):
        return None
    texts.field_name = name
    if name != "text" or sum(len(text) > books.LONG_TEXT_CHARS for text in top) <= len(top) / 2:
        return dataset.select_columns(name)
    passages = (passage for book in dataset for passage in books.split_if_long(book["text"] or "", chars))
    return disk.stored((dataset.cache_files, len(dataset), top, chars), passages, len)[0]
