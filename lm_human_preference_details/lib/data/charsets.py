"""A file's bytes -> its text."""

import re
from contextlib import suppress
from pathlib import Path

import chardet
from xopen import xopen

from lm_human_preference_details.lib.messages import UserError, first_line, say

# What today's programs save text in. Each rarer encoding would only be one more way to guess wrongly.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += [*(f"cp{page}" for page in range(1250, 1259)), "cp874", "cp932", "cp949", "gb18030", "big5hkscs"]
ENCODINGS += ["iso8859-1", "iso8859-2", "iso8859-9", "mac_roman"]
# These bytes tell no encoding from another: ASCII but for zero, and the quotes and dashes of all Windows code pages.
COMMON = bytes(range(1, 128)) + b"\x85\x91\x92\x93\x94\x96\x97"
# The middle of a long run of them, in whole characters of any width. chardet needs the words that stay at its ends.
DULL = re.compile(rb"(?<=[%b]{60})(?:[%b]{4})+(?=[%b]{60})" % ((re.escape(COMMON),) * 3))
MIN_CONFIDENCE = 0.1  # most wrong guesses lie below this, and three lines of prose are enough to pass it
ADVICE = 'save it as UTF-8 (in a spreadsheet, "CSV UTF-8")'


def read_text(path: Path) -> str:
    """The file as text in which every line ends in a newline alone."""
    try:
        with path.open("rb") as binary, xopen(binary, "rb", threads=0) as file:
            content = file.read()
    except Exception as error:  # each kind of compression has its own class
        raise UserError(f"{path} could not be read: {first_line(error)}") from None
    text = content.decode() if is_utf8(content) else decode_by_guess(path, content)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def is_utf8(content: bytes) -> bool:
    """chardet is not asked, as it takes some plain text for UTF-7 or for binary data. UTF-16 shows by its zeros."""
    with suppress(UnicodeDecodeError):
        return "\0" not in content.decode()[:4096]
    return False


def telling_part(content: bytes) -> bytes:
    """For chardet, which weighs only 256 KiB, and takes a little Polish among much English for English."""
    first, *others = DULL.split(content)  # The first may hold a byte order mark.
    others.sort(key=lambda passage: len(passage.translate(None, COMMON)), reverse=True)
    return first + b"".join(others[:16])


def decode_by_guess(path: Path, content: bytes) -> str:
    part = telling_part(content)
    guess = chardet.detect(
        part, max_bytes=len(part), include_encodings=ENCODINGS, prefer_superset=True, no_match_encoding=None
    )
    encoding = guess["encoding"]
    if not encoding or "\0" in (text := content.decode(encoding, errors="replace"))[:4096]:
        raise UserError(f"{path} is not a text file that can be read. If it is text, {ADVICE}.")
    if encoding.lower().startswith("utf-8") or len(text) == len(content):  # other wide encodings mimic UTF-8 by chance
        check_not_mixed(path, content.splitlines())
    if guess["confidence"] < MIN_CONFIDENCE or re.search("[\x80-\x9f\ufffd]", text):  # No text has those characters.
        raise UserError(f"{path} is not UTF-8, and its encoding cannot be told with confidence. Please {ADVICE}.")
    if not encoding.lower().startswith("utf") and (word := re.search(r"\w{0,30}[^\0-\x7f][^\s,;]{0,30}", text)):
        say(f"{path} is read as {encoding}, and its first accented word as {word[0]!r}. If that is wrong, {ADVICE}.")
    return text


def check_not_mixed(path: Path, lines: list[bytes]) -> None:
    """chardet is sure of a code page wherever most of a text is English, even if its accents are in UTF-8."""
    kinds = {number: is_utf8(line) for number, line in enumerate(lines, 1) if not line.isascii()}
    if any(kinds.values()) and not all(kinds.values()):
        good, bad = (next(number for number in kinds if kinds[number] == kind) for kind in (True, False))
        raise UserError(
            f"{path} mixes encodings: line {good} is UTF-8, and line {bad} is not. Retype the odd lines, and {ADVICE}."
        )
