"""Containers -> records: JSON, JSON Lines, CSV, TSV, Parquet and hub data sets, one record at a time."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from lm_human_preference_details.data import sources
from lm_human_preference_details.data.decoding import open_text
from lm_human_preference_details.messages import UserError, brief, first_line, say

MAX_RECORD_CHARS = 16_000_000  # a long novel has 3,000,000
MAX_DEPTH = 32  # a list of chat messages has 3
MAX_ROWS_ABOVE_HEADER = 50
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # files joined end to end keep their byte order marks

HeaderTest = Callable[[Collection[str]], bool]  # do these field names belong to a layout that the caller knows?


@dataclass
class Record:
    where: str  # "labels.csv, record 3 (line 5)"
    fields: dict[str, Any]
    delimiter: str | None = None  # that of its table, in which every value is text

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """ "Sample 0", "sample_0" and "sample0" are one name."""
    return re.sub(r"^sample[\s_-]+(?=\d)", "sample", written.strip(" \t\xa0\ufeff").lower())


def make_record(where: str, value: Any) -> Record:
    if isinstance(value, str):  # the original keeps its books as one JSON string a line
        return Record(where, {"text": value})
    if not isinstance(value, dict):
        found = "null" if value is None else brief(value)
        raise UserError(f"{where}: found {found}; a record must be an object with named fields.")
    fields = {field_name(name): item for name, item in value.items()}
    if len(fields) < len(value):
        raise UserError(f"{where}: two of the fields {brief(list(value), 200)} have the same name. Keep one.")
    return Record(where, fields)


def read_records(source: str, is_header: HeaderTest) -> Iterator[Record]:
    files = sources.find_files(source)
    if files is None:
        return numbered(source, sources.load_hub_dataset(source))
    return chain.from_iterable(read_file(path, is_header) for path in files)


def numbered(name: object, values: Iterable[Any]) -> Iterator[Record]:
    return (make_record(f"{name}, record {number}", value) for number, value in enumerate(values, 1))


def container_of(path: Path) -> str:
    """ "parquet", "json", "table" or "text": by the file's name, or failing that by how it starts."""
    by_name = {
        ".parquet": "parquet",
        ".json": "json",
        ".jsonl": "json",
        ".ndjson": "json",
        ".csv": "table",
        ".tsv": "table",
    }
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    if container := by_name.get(sources.suffix_of(path)):
        return container
    try:
        with path.open("rb") as binary:
            if binary.read(4) == b"PAR1":
                return "parquet"
    except OSError as error:
        raise UserError(f"{path} could not be read: {first_line(error)}") from None
    with open_text(path) as file:
        return "json" if re.match(r'\s*(\[\s*)?\{\s*"', file.read(4096)) else "text"


def read_file(path: Path, is_header: HeaderTest) -> Iterator[Record]:
    container = container_of(path)
    if container == "parquet":
        yield from numbered(path, read_parquet(path))
        return
    with open_text(path) as file:
        yield from JsonReader(path, file).records() if container == "json" else read_table(path, file, is_header)


def read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


class JsonReader:
    """Reads one array of records, or records one after another, holding only a window of the file."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.window, self.position, self.at_end = "", 0, False
        self.line, self.number = 1, 1

    def records(self) -> Iterator[Record]:
        if not self.accept("["):
            while self.peek():
                yield self.record()
            return
        while not self.accept("]"):
            if self.number > 1 and not self.accept(","):
                raise self.error("expected a comma or ]" if self.peek() else "the file ends before its closing ]")
            yield self.record()
        if self.peek():
            raise self.error("more text follows the closing ]. A file holds one array, or one record a line")

    def record(self) -> Record:
        self.peek()
        where = self.where()
        too_long = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
        too_deep = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
        try:
            value, end = json.JSONDecoder().raw_decode(self.window, self.position)
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos - self.position >= MAX_RECORD_CHARS
            if ran_out and not self.at_end:
                raise self.error(too_long) from None
            line = self.line + self.window.count("\n", self.position, error.pos)
            raise self.error(f"invalid or cut-off JSON on line {line}: {error.msg.removesuffix(' at')}") from None
        except RecursionError:
            raise self.error(too_deep) from None
        except ValueError:
            raise self.error("the record holds a number with thousands of digits") from None
        if end - self.position > MAX_RECORD_CHARS:
            raise self.error(too_long)
        brackets = sum(self.window.count(bracket, self.position, end) for bracket in "[{")
        if brackets > MAX_DEPTH and is_deeper(value, MAX_DEPTH):
            raise self.error(too_deep)
        self.advance(end)
        self.number += 1
        return make_record(where, value)

    def peek(self) -> str:
        """The next character that is not white space, with a whole record's worth of text behind it."""
        while True:
            self.advance(BETWEEN_VALUES.match(self.window, self.position).end())  # type: ignore[union-attr]
            if self.at_end or len(self.window) - self.position > MAX_RECORD_CHARS + 10:
                return self.window[self.position : self.position + 1]
            more = self.file.read(MAX_RECORD_CHARS)
            self.window, self.position, self.at_end = self.window[self.position :] + more, 0, not more

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def advance(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def where(self) -> str:
        return f"{self.path}, record {self.number} (line {self.line})"

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where()}: {problem}.")


def is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper(item, levels - 1) for item in items)


def bounded_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise UserError(f"{path}, line {number}: longer than the limit of {MAX_RECORD_CHARS:,} characters.")
        yield line


def find_header(lines: list[str], is_header: HeaderTest) -> tuple[int, str, list[str]]:
    """(line index, delimiter, names) of the first line that names a known layout, else of the first widest one."""
    candidates = []
    for index, line in enumerate(lines):
        splits = [
            (d, [field_name(cell) for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True))])
            for d in ",;\t|"
        ]
        for delimiter, names in sorted(splits, key=lambda split: -len(split[1])):
            if is_header(names):
                return index, delimiter, names
            candidates.append((index, delimiter, names))
    return next((c for c in candidates if sum(map(bool, c[2])) > 1), candidates[0])


def read_table(path: Path, file: TextIO, is_header: HeaderTest) -> Iterator[Record]:
    """Every cell stays text. Titles above the header, blank rows and repeated headers are passed over."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = bounded_lines(path, file)
    top = list(islice(lines, MAX_ROWS_ABOVE_HEADER))
    if not "".join(top).strip():
        return
    index, delimiter, names = find_header(top, is_header)
    if not is_header(names):
        yield Record(f"{path}, header (line {index + 1})", dict.fromkeys(filter(None, names), ""), delimiter)
        return
    for name in filter(None, names):
        if names.count(name) > 1 and not is_header([other for other in names if other != name]):
            raise UserError(f"{path}, line {index + 1}: the header has two columns named {name!r}. Keep one.")
    if len(names) > 1 and f"{delimiter} " in top[index]:
        say(f"{path}: the header has spaces after {delimiter!r}. In the rows, such a space is kept as part of the text")
    # With one column, a comma in a row separates nothing: it belongs to the text.
    reader = csv.reader(chain(top[index + 1 :], lines), delimiter=delimiter if len(names) > 1 else "\0", strict=True)
    number, passed_over, where = 1, index, f"{path}, record 1 (line {index + 2})"
    try:
        for cells in reader:
            if not "".join(cells).strip() or (len(names) > 1 and [field_name(c[:99]) for c in cells] == names):
                passed_over += 1
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {len(names)} headings. Quote text that holds {delimiter!r}."
                )
            else:
                yield Record(where, dict(zip(names, chain(cells, [""] * len(names)), strict=False)), delimiter)
                number += 1
            where = f"{path}, record {number} (line {index + 2 + reader.line_num})"
    except csv.Error as error:
        raise UserError(f"{where}: not a valid row ({error}). A quote inside a quoted cell is written twice.") from None
    if passed_over:
        say(f"{path}: passed over {passed_over} rows that are blank, a title or the header again")
