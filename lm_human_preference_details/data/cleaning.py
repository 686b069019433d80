"""The tidying that the original gives its two summarisation data sets."""

import re

import ftfy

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
