"""Containers -> records: JSON, JSON Lines, tables, Parquet, data sets and lists, one record at a time."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import pyarrow.parquet

from lm_human_preference_details.lib.data import books, sources, tables
from lm_human_preference_details.lib.data.charsets import read_text
from lm_human_preference_details.lib.data.tables import MAX_RECORD_CHARS, HeaderTest, field_name
from lm_human_preference_details.lib.data.tokens import Origin
from lm_human_preference_details.lib.messages import UserError, brief, first_line, say

MAX_DEPTH = 32  # a list of chat messages has 3
OPENAI_FILE = re.compile(r"([0-9a-f]{16}-)?(offline_5k|offline_60k|online_45k)\.json")  # or its downloaded copy
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


@dataclass
class Record:
    origin: Origin
    where: str  # "labels.csv, record 3 (line 5)"
    fields: dict[str, Any]
    delimiter: str | None = None  # that of its table, in which every value is text
    is_plain_text: bool = False

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


def make_record(origin: Origin, where: str, value: Any) -> Record:
    if isinstance(value, str):  # the original keeps its books as one JSON string a line
        return Record(origin, where, {"text": value})
    if not isinstance(value, dict):
        found = "null" if value is None else brief(value)
        raise UserError(f"{where}: found {found}; a record must be an object with named fields.")
    fields = {field_name(str(name)): item for name, item in value.items()}
    if len(fields) < len(value):
        raise UserError(f"{where}: two of the fields {brief(list(value), 200)} have the same name. Keep one.")
    return Record(origin, where, fields)


def read_records(
    source: sources.Source, is_header: HeaderTest, rename: Sequence[str] = (), passage_chars: int | None = None
) -> Iterator[Record]:
    """`rename` is --rename-fields. With `passage_chars`, plain text gives records too."""
    if wrong := [pair for pair in rename if not pair.partition("=")[0] or "=" not in pair or "," in pair.split("=")[1]]:
        raise UserError(f"--rename-fields has {wrong[0]!r}. Write OLD=NEW for each field, with spaces between them.")
    new_names = {field_name(old): field_name(new) for old, _, new in (pair.partition("=") for pair in rename)}

    def renamed(fields: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name not in new_names}
        return kept | {new: fields[old] for old, new in new_names.items() if old in fields and new}

    def is_renamed_header(names: Collection[str]) -> bool:
        return is_header(renamed(dict.fromkeys(names)))

    if (files := sources.find_files(source)) is None:
        found = numbered(Origin(sources.name_of(source)), sources.load_dataset(source))
    else:
        found = chain.from_iterable(read_file(path, is_renamed_header, passage_chars) for path in files)
    return (replace(record, fields=renamed(record.fields)) for record in found) if rename else found


def numbered(origin: Origin, values: Iterable[Any]) -> Iterator[Record]:
    return (make_record(origin, f"{origin.name}, record {number}", value) for number, value in enumerate(values, 1))


def read_file(path: Path, is_header: HeaderTest, passage_chars: int | None) -> Iterator[Record]:
    """By the file's name, or failing that by how it starts."""
    suffix = sources.suffix_of(path)
    origin = Origin(str(path), is_openai_s=bool(OPENAI_FILE.match(path.name)))
    if is_parquet(path):
        return numbered(origin, (record for batch in parquet_batches(path) for record in batch.to_pylist()))
    text = tables.workbook_as_csv(path, is_header) if suffix == ".xlsx" else read_text(path)
    is_table = suffix in (".csv", ".tsv", ".xlsx")
    if suffix in (".json", ".jsonl", ".ndjson") or (not is_table and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return read_json(origin, text, is_header)
    tabbed = [field_name(name) for name in text[:4096].split("\n")[0].split("\t")]  # a spreadsheet's "Unicode text"
    if is_table or not passage_chars or (len(tabbed) > 1 and is_header(tabbed)):
        return (Record(origin, *row) for row in tables.read_table(path, text, is_header))
    parts = books.read_plain(path, text, passage_chars)
    return (Record(origin, str(path), {"text": part}, is_plain_text=True) for part in parts)


def is_parquet(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        raise UserError(f"{path} is not a regular file that you may read. Save the data to a file first.")
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or sources.suffix_of(path) == ".parquet"


def parquet_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    try:
        yield from pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def text_column(path: Path, is_dialogue: Callable[[str], bool]) -> Iterator[str] | None:
    """The texts of a Parquet file that has nothing else."""
    first = next(parquet_batches(path), None) if is_parquet(path) else None
    if first is None or first.column_names != ["text"] or not isinstance(top := first[0][0].as_py(), str):
        return None
    if is_dialogue(top):
        return None
    return (text or "" for batch in parquet_batches(path) for text in batch[0].to_pylist())


def read_json(origin: Origin, text: str, is_header: HeaderTest) -> Iterator[Record]:
    """One array of records, or one after another. Each is parsed alone, so that an error can name it.

    `json.loads` would also hold every token id of OpenAI's large files as a Python int, in each process.
    """
    start = skip(text, 0)
    in_array = text.startswith("[", start)
    line = 1
    counted = 0
    start = skip(text, start + in_array)
    for number in count(1):
        line = line + text.count("\n", counted, start)
        counted = start
        where = f"{origin.name}, record {number} (line {line})"
        if start == len(text) or (in_array and text[start] == "]"):
            break
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where}: invalid or cut-off JSON ({first_line(error)}).") from None
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH and is_deeper(value, MAX_DEPTH):
            raise UserError(f"{where}: the record is nested deeper than the limit of {MAX_DEPTH} levels.")
        is_whole_file = number == 1 and not in_array and skip(text, end) == len(text)
        if is_whole_file and (inner := wrapped(value, is_header) or rows_of_columns(origin, value)):
            yield from numbered(origin, inner)
            return
        if end - start > MAX_RECORD_CHARS:
            raise UserError(f"{where}: the record is longer than the limit of {MAX_RECORD_CHARS:,} characters.")
        yield make_record(origin, where, value)
        start = skip(text, end)
        if in_array and text[start : start + 1] not in ",]":
            raise UserError(f"{where}: expected a comma or ] after it.")
        start = skip(text, start + (in_array and text.startswith(",", start)))
    if in_array and text[start:].strip(" \t\n\ufeff") != "]":
        problem = "more text follows the closing ]" if text[start:] else "the file ends before its closing ]"
        raise UserError(f"{where}: {problem}. A file holds one array, or one record a line.")


def rows_of_columns(origin: Origin, value: Any) -> list[Any]:
    """The records of an object that has a list for each column, or as pandas writes it, an object by row numbers."""
    if not isinstance(value, dict) or not value:
        return []
    keys = [list(column) if isinstance(column, dict) else [] for column in value.values()]
    if keys[0] and all(map(str.isdigit, keys[0])) and keys.count(keys[0]) == len(keys):
        value = {name: list(column.values()) for name, column in value.items()}
    if not all(isinstance(column, list) and column for column in value.values()):
        return []
    # The fields of one record may all be lists too, but then of messages or of token ids.
    firsts = [column[0] for column in value.values()]
    has_messages = any(isinstance(x, dict) and {"role", "from"} & set(map(str.lower, x)) for x in firsts)
    if has_messages or not any(isinstance(first, str | list) for first in firsts):
        return []
    lengths = {name: len(column) for name, column in value.items()}
    if len(set(lengths.values())) > 1:
        raise UserError(f"{origin.name}: its columns differ in length: {brief(lengths, 200)}.")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def wrapped(value: Any, is_header: HeaderTest) -> list[Any]:
    """The records of a file such as {"data": [...]}, which has one list, or one named train."""
    if not isinstance(value, dict) or is_header([field_name(name) for name in value]):
        return []
    lists = {name: x for name, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict)}
    if len(lists) > 1 and "train" in lists:
        say(f"Of the lists {', '.join(lists)}, only train is read")
    return lists.get("train") or (next(iter(lists.values())) if len(lists) == 1 else [])


def skip(text: str, position: int) -> int:
    """Past white space, and the byte order marks that files keep when they are joined end to end."""
    return BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]


def is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper(item, levels - 1) for item in items)
