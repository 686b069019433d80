"""CSV, TSV and workbooks -> rows, in which every cell is text."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from lm_human_preference_details.lib.messages import UserError, first_line, optional, say

MAX_RECORD_CHARS = 16_000_000  # a long novel has 3,000,000
MAX_ROWS_ABOVE_HEADER = 50
DATE = "\1date"  # in place of a cell that a spreadsheet has made a date or a time: what was typed is lost

HeaderTest = Callable[[Collection[str]], bool]  # do these field names belong to a layout that the caller knows?


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """ "Sample 0", "sample_0" and "sample0" are one name."""
    return re.sub(r"^sample[\s_-]+(?=\d)", "sample", written.strip(" \t\xa0\ufeff").lower())


def lines_of(path: Path, text: str) -> Iterator[str]:
    """Each with its newline."""
    for match in re.finditer(r".+\n?|\n", text):
        if len(match[0]) > MAX_RECORD_CHARS:
            raise UserError(f"{path}: a line is longer than the limit of {MAX_RECORD_CHARS:,} characters.")
        yield match[0]


def workbook_as_csv(path: Path, is_header: HeaderTest) -> str:
    """The one sheet that has a known header."""
    openpyxl = optional("openpyxl", "xlsx")
    sheets = {}
    try:
        for sheet in openpyxl.load_workbook(path, data_only=True):
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
                [DATE if cell.is_date and cell.value is not None else cell.value for cell in row] for row in sheet
            )
            sheets[sheet.title] = text.getvalue()
    except Exception as error:  # zip and XML errors have no common class
        raise UserError(f"{path} is not a whole workbook: {first_line(error)}") from None
    known = [name for name, text in sheets.items() if is_header(find_header(text.split("\n"), is_header)[2])]
    if len(known) > 1:
        raise UserError(f"{path}: the sheets {', '.join(known)} all hold data. Join them, or save one as CSV.")
    return sheets[(known or list(sheets))[0]]


def find_header(lines: list[str], is_header: HeaderTest) -> tuple[int, str, list[str]]:
    """(line index, delimiter, names) of the first line that names a known layout, else of the first widest one."""
    candidates = []
    for index, line in enumerate(lines[:MAX_ROWS_ABOVE_HEADER]):
        splits = [
            (d, [field_name(cell) for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True))])
            for d in ",;\t|"
        ]
        for delimiter, names in sorted(splits, key=lambda split: -len(split[1])):
            if is_header(names):
                return index, delimiter, names
            candidates.append((index, delimiter, names))
    return next((c for c in candidates if sum(map(bool, c[2])) > 1), candidates[0])


def is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows each delimiter of the header and the first row. It is then no part of a text."""
    header, *rows = islice(csv.reader(filter(str.strip, lines), delimiter=delimiter), 2)
    width = sum(bool(name.strip()) for name in header)
    return width > 1 and all(cell.startswith(" ") for cells in (header, *rows) for cell in cells[1:width])


def joins_whole_rows(cells: list[str]) -> bool:
    """Many programs write tabs with no quoting. Then a text that opens with a quote swallows the rows that follow."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def read_table(path: Path, text: str, is_header: HeaderTest) -> Iterator[tuple[str, dict[str, str], str]]:
    """(where, cells by name, delimiter) of each row. Titles, blank rows and repeated headers are passed over."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = lines_of(path, text)
    top = list(islice(lines, MAX_ROWS_ABOVE_HEADER))
    if not "".join(top).strip():
        return
    index, delimiter, names = find_header(top, is_header)
    if not is_header(names):
        yield f"{path}, header (line {index + 1})", dict.fromkeys(filter(None, names), ""), delimiter
        return
    for name in filter(None, names):
        if names.count(name) > 1 and not is_header([other for other in names if other != name]):
            raise UserError(f"{path}, line {index + 1}: the header has two columns named {name!r}. Keep one.")
    reader = csv.reader(
        chain(top[index + 1 :], lines),
        delimiter=delimiter if len(names) > 1 else "\0",  # with one column, a comma in a row belongs to the text
        skipinitialspace=is_spaced(top[index:], delimiter),
        strict=True,
    )
    number = 1
    passed_over = index
    where = f"{path}, record 1 (line {index + 2})"
    try:
        for cells in reader:
            if not "".join(cells).strip() or (len(names) > 1 and [field_name(c[:99]) for c in cells] == names):
                passed_over += 1
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {len(names)} headings. Quote text that holds {delimiter!r}."
                )
            elif delimiter == "\t" and joins_whole_rows(cells):
                raise UserError(f"{where}: a quote takes in the next row. Quote that cell, and double its own quotes.")
            else:
                yield where, dict(zip(names, chain(cells, [""] * len(names)), strict=False)), delimiter
                number += 1
            where = f"{path}, record {number} (line {index + 2 + reader.line_num})"
    except csv.Error as error:
        raise UserError(f"{where}: not a valid row ({error}). A quote inside a quoted cell is written twice.") from None
    if passed_over:
        say(f"{path}: passed over {passed_over} rows that are blank, a title or the header again")
