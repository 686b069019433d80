"""Bytes -> text, however the file was compressed, encoded and given line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from lm_human_preference_details.messages import UserError, first_line, say

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")


@lru_cache(maxsize=1)
def detect_encoding(path: Path, _identity: object) -> str:
    """Kept for as long as the file is unchanged: a reader looks at it before reading it, and this takes a pass."""
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 32:  # Latin letters, two bytes each
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd:
        raise UserError(f"{path} is not a text file. Accepted: JSON, JSON Lines, CSV, TSV, Parquet and plain text.")
    return utf8_or_cp1252(path)


def utf8_or_cp1252(path: Path) -> str:
    """UTF-8 if all of the file is. A file that is mostly UTF-8 is damaged, and cp1252 would garble it in silence."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
    good = bad = size = lines = first_bad_line = 0
    with open_bytes(path) as file:
        while (chunk := file.read(1 << 20)) or decoder.getstate()[0]:
            text = decoder.decode(chunk, final=not chunk)
            try:
                text.encode()
                invalid = 0
            except UnicodeEncodeError as error:
                invalid = len(text) - len(text.encode(errors="ignore").decode())
                first_bad_line = first_bad_line or lines + text.count("\n", 0, error.start) + 1
            good += len(text) - len(text.encode("ascii", errors="ignore")) - invalid
            bad, size, lines = bad + invalid, size + len(chunk), lines + text.count("\n")
    if bad and good >= bad:
        raise UserError(
            f"{path}, line {first_bad_line}: bytes that are not UTF-8, in a UTF-8 file. Save it again as UTF-8."
        )
    if bad > 20 and bad > size / 4:  # Western text has a few accents; this is another alphabet
        raise UserError(f"{path}, line {first_bad_line}: not UTF-8, UTF-16 or cp1252 text. Save it as UTF-8.")
    if bad:
        say(f"{path}: not UTF-8 (see line {first_bad_line}), so read as cp1252")
    return "cp1252" if bad else "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as text in which every line ends in a newline alone."""
    try:
        status = path.stat()
        encoding = detect_encoding(path, (status.st_ino, status.st_size, status.st_mtime_ns))
        with io.TextIOWrapper(open_bytes(path), encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8, UTF-16 or cp1252 text ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} could not be read: {first_line(error)}") from None
