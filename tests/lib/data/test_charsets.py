"""A file in any usual encoding gives its text, or a refusal that names the cause."""

from pathlib import Path

import pytest
from toys import ROOT

from lm_human_preference_details.lib.data.charsets import read_text
from lm_human_preference_details.lib.messages import UserError

CASES = ROOT / "tests/cases"
ENGLISH = "The rain had stopped by morning, and we walked down to the harbour.\n"
ACCENTED = "It’s a “naïve” café, where the crème brûlée costs £5.\n"


def read(content):
    Path("a.txt").write_bytes(content)
    return read_text(Path("a.txt"))


@pytest.mark.parametrize(("name", "words"), [("cp1250.txt", "mały"), ("cp1254.txt", "yaşam, değil")])
def test_polish_and_turkish(name, words):
    assert words in read_text(CASES / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mac_roman"])
@pytest.mark.parametrize("lines", [3, 4000], ids=["short", "beyond 200 kB"])
def test_english_with_a_few_accents_at_its_end(encoding, lines):
    text = ENGLISH * lines + ACCENTED
    assert read(text.encode(encoding)) == text


def test_a_guess_is_shown(capsys):
    text = (CASES / "russian_prose.txt").read_text("utf-8")
    assert read(text.encode()) == text and not capsys.readouterr().out
    assert read(text.encode("cp1251")) == text and "is read as Windows-1251" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "a \x1b[0m b\n", "1+AGEAYgBj- x\n", '<meta charset="iso-8859-1"> café\n'])
def test_valid_utf8_is_always_utf8(text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("utf8", ["It’s naïve\n" * 500, ENGLISH * 4000 + ACCENTED], ids=["short", "beyond 200 kB"])
def test_a_line_in_another_encoding_is_refused_wherever_it_stands(utf8):
    odd = "café\n".encode("cp1252")
    for content, line in ((odd + utf8.encode(), 1), (utf8.encode() + odd, utf8.count("\n") + 1)):
        with pytest.raises(UserError, match=f"mixes encodings: .* line {line} is not"):
            read(content)


@pytest.mark.parametrize("content", [b"a,\xa35,\x806\n", ACCENTED.encode() * 50 + b"\xe2\x80", b"a\0b\n"])
def test_what_is_unsure_or_cut_off_or_binary_is_refused(content):
    with pytest.raises(UserError, match="save it as UTF-8"):
        read(content)


FOREIGN = {
    "cp1250": (CASES / "cp1250.txt").read_text("cp1250"),
    "cp1251": (CASES / "russian_prose.txt").read_text("utf-8")[:1500],
    "gb18030": "早上雨停了，我们一起走到港口，看看船回来了没有。天气很好，大家都很高兴。\n" * 8,
    "cp932": "朝になって雨がやんだので、私たちは船が戻ったかどうかを見に港へ歩いて行きました。\n" * 8,
}
OPENINGS = {
    "plain": ENGLISH * 5000,
    "one line": ENGLISH.replace("\n", " ") * 5000,
    "quoted": "“The rain had stopped by morning,” she said, and we walked down to the harbour.\n" * 5000,
}


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("encoding", FOREIGN)
def test_another_language_after_much_english_is_read_rightly_or_refused(encoding, opening):
    text = OPENINGS[opening] + FOREIGN[encoding] + ENGLISH * 10
    try:
        is_right = read(text.encode(encoding)) == text
    except UserError as error:
        is_right = opening == "quoted" and "UTF-8" in str(error)
    assert is_right


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("before", [5, 5000])
def test_english_with_a_single_pound_sign(encoding, before):
    text = ENGLISH * before + "The boat cost £5.\n" + ENGLISH * 100
    assert read(text.encode(encoding)) == text
