"""Plain text -> texts: the lines of a list, passages from wrapped prose, and tidied posts and articles."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

import ftfy

from lm_human_preference_details.lib.data.tables import lines_of
from lm_human_preference_details.lib.messages import say

LONG_TEXT_CHARS = 20_000  # beyond this a text is a book, not a prompt or an article
SENTENCE_END = re.compile(r"""[.!?](?<!\bMr.)(?<!\bMrs.)(?<!\bDr.)(?<!\bSt.)(?<!\b[A-Z].)["'”’)]*\s+(?![a-z])""")
ANY_SENTENCE_END = re.compile(r"""[.!?]["'”’)]*\s+|\n""")
GUTENBERG_START = re.compile(r"\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG")
GUTENBERG_END = re.compile(r"\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG|End of (the )?Project Gutenberg")
HEADING = re.compile(r"(?i:chapter|part|book|volume|letter) [\dIVXLC]+\b.{0,80}|\[.*\]|Produced by .*")
CAPITALS = re.compile(r"[\WA-ZÀ-Þ\d_]{0,80}")  # Latin ones: many scripts have no case
DROPPED = Counter[str]()  # since the last report


class Excerpt(str):
    """A passage that was cut from a longer text, so that its end is no ending."""

    __slots__ = ()


def read_plain(path: Path, text: str, passage_chars: int) -> Iterator[str]:
    lines = (line.removesuffix("\n") for line in lines_of(path, text))
    top = list(islice(lines, 1000))
    start = next((i + 1 for i, line in enumerate(top) if GUTENBERG_START.match(line)), 0)
    if start or is_wrapped(top):
        say(f"{path}: wrapped prose, read as passages")
        DROPPED["words"] += len(" ".join(top[:start]).split())
        yield from passages(paragraphs(chain(top[start:], lines), start > 0), passage_chars)
    else:
        yield from (part for line in chain(top, lines) if line.strip() for part in split_if_long(line, passage_chars))


def is_wrapped(lines: list[str]) -> bool:
    """Wrapped lines stop where the next word would not fit, and sentences end inside them or with a paragraph."""
    lengths = sorted(len(line) for line in lines if line.strip())
    width = lengths[len(lengths) * 9 // 10] if lengths else 0
    if not 50 <= width <= 130 or all(line[:1].islower() for line in lines if line):
        return False
    broken = sum(
        following[:1].islower() and len(line) + len(following.split(" ")[0]) >= 0.9 * width and line[-1:] not in ".!?"
        for line, following in pairwise(lines)
    )
    closed = [
        line.rstrip()[-1] in ".!?:\"'”’»)"
        for line, after in pairwise([*lines, ""])
        if line.strip() and not after.strip()
    ]
    is_prose = len(closed) > 1 and sum(closed) > len(closed) / 2
    return broken > 0.2 * len(lengths) and (
        is_prose or sum(map(bool, map(SENTENCE_END.search, lines))) > 0.2 * len(lines)
    )


def paragraphs(lines: Iterable[str], is_gutenberg: bool) -> Iterator[str]:
    """Unwrapped, and without headings. Project Gutenberg's books also lose their licence and the _ of italics."""
    paragraph: list[str] = []
    in_licence = False
    for line in chain(map(str.strip, lines), [""]):
        if "utenberg" in line or "UTENBERG" in line:  # books may be joined end to end
            in_licence = in_licence or bool(GUTENBERG_END.match(line))
            if GUTENBERG_START.match(line):
                DROPPED["words"] += len(line.split())
                in_licence = False
                is_gutenberg = True
                line = ""
        if in_licence:
            DROPPED["words"] += len(line.split())
        elif line:
            paragraph.append(line.replace("_", "") if is_gutenberg else line)
        if paragraph and (not line or len(paragraph) >= 10_000):
            text = " ".join(paragraph)
            paragraph = []
            if not (HEADING.fullmatch(text) or CAPITALS.fullmatch(text)) or text[:1] in '"“':
                yield text
            else:
                DROPPED["words"] += len(text.split())


def report_dropped(source: str) -> None:
    if words := DROPPED.pop("words", 0):
        say(f"{source}: dropped {words:,} words of headings and licences")


def passages(parts: Iterable[str], chars: int) -> Iterator[str]:
    """Runs of whole sentences, each of `chars` characters or a little more. A newline parts two paragraphs."""
    text = ""
    for part in parts:
        text = text + part + "\n"
        start = 0
        while len(text) - start > chars:
            window = (start + chars, start + 3 * chars)
            end = SENTENCE_END.search(text, *window) or ANY_SENTENCE_END.search(text, *window)
            stop = end.end() if end else text.rfind(" ", *window) + 1 or window[1]
            yield Excerpt(text[start:stop].strip())
            start = stop
        text = text[start:]
    if text.strip():
        yield Excerpt(text.strip())


def split_if_long(text: str, passage_chars: int) -> Iterable[str]:
    if len(text) <= LONG_TEXT_CHARS:
        return [text]
    lines = text.splitlines()
    return passages(paragraphs(lines, False) if is_wrapped(lines[:1000]) else filter(str.strip, lines), passage_chars)


# The tidying that the original gives its two summarisation data sets.
STAMP = r"\d\d:\d\d \w{3}, \d{1,2} \w+ \d{4}"
BYLINE = re.compile(r"\ABy\s*\.?\s*\n+[^\n]*\n+|\ABy \. [^.\n]{1,80} \. ")
DATELINE = re.compile(rf"\A.{{0,400}}(\(CNN\) ?(-- ?)?|UPDATED:\s*\.?\s*{STAMP}\s*\.?\s*)", re.DOTALL)
CO_AUTHOR = re.compile(r"\Aand \.? ?[A-Z][^.\n]{1,60}(\n+| \. )")


def clean_post(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", ftfy.fix_text(text)).strip()


def clean_article(text: str) -> str:
    """Without byline, dateline and update stamp, so that a query starts with the story."""
    for pattern in (BYLINE, DATELINE, CO_AUTHOR):
        text = pattern.sub("", text.lstrip())
    text = clean_post(re.sub("[‘’]", "'", text))
    # The cnndm task ends its queries on a line break. The hub's copy has lost them, so put one after each sentence.
    return text if "\n" in text else re.sub(r"""([a-z0-9][.!?]["']?) (?=["']?[A-Z])""", "\\1\n", text)
