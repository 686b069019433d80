"""The labelling page, in a real browser."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from browser import (
    DESKTOP,
    OUT_OF_VIEW,
    PHONE,
    RESPONSES,
    SCREENS,
    assert_selecting_never_answers,
    assert_shows,
    chromium,
    middle,
    press,
    read,
    serving,
    wait_for,
)
from toys import ROOT

from lm_human_preference_details.extras import label
from lm_human_preference_details.extras.labelling import server
from lm_human_preference_details.extras.labelling.store import Store

pytestmark = pytest.mark.slow
NAME = "c.jsonl"
LONG_QUERY = "Some words on a line.\n" * 91
UNEVEN = ["Three short words", *["Some more words to read. " * 50] * 3]
# Timed inside the page, so that a slow machine cannot stretch the gap. The second press comes 180 ms after the first,
# or, as the worst case, 180 ms after the next item has appeared.
PRESS_TWICE = """(afterTheSave) => new Promise((resolve) => {
    const press = () => document.dispatchEvent(new KeyboardEvent("keydown", { key: "1" }));
    const again = () => setTimeout(() => resolve(press()), 180);
    const observer = new MutationObserver(() => (observer.disconnect(), again()));
    if (afterTheSave) observer.observe(document.getElementById("query"), { childList: true });
    else again();
    press();
})"""
LOSE_ONE_REPLY = """(route) => {
    const real = fetch;
    window.fetch = async (url, options) => {
        const response = await real(url, options);
        if (url !== route) return response;
        window.fetch = real;
        throw new TypeError("the reply was lost");
    };
}"""
# Scrolling is animated: this waits until it has come to rest away from the top.
SCROLLED = """async () => {
    for (let before = 0, tries = 0; !scrollY || scrollY !== before; tries++) {
        if (tries > 100) throw new Error("the page did not scroll");
        before = scrollY;
        await new Promise((resolve) => setTimeout(resolve, 300));
    }
}"""
# Whether the last character is in the window, and neither scrolled out of its box nor covered.
ENDS_IN_SIGHT = """(selector) => {
    const box = document.querySelector(selector), range = new Range();
    range.setStart(box.lastChild, box.lastChild.length - 1);
    range.setEnd(box.lastChild, box.lastChild.length);
    const { x, y, width, height } = range.getBoundingClientRect();
    return box.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""

# Whether all of an element is in the window, and none of its text is cut off.
WHOLE = """(box) => {
    const { left, top, right, bottom } = box.getBoundingClientRect();
    const fits = box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight;
    return fits && left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
}"""


def write(count, samples=("a", "b", "c", "d"), query="q"):
    records = [{"query": f"{query}{n}", **{f"sample{i}": s for i, s in enumerate(samples)}} for n in range(count)]
    Path(NAME).write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def choices():
    return [answer.choice for answer in Store("c.sqlite").answers(NAME)]


def answer_in_the_store(numbers):
    """A tie for each of these items, counted from 0."""
    store, items = Store("c.sqlite"), label.read_items(Path(NAME))
    for number in numbers:
        store.answer(NAME, items[number].key, "ann", "tie")


def strike(page, key, code, modifiers=0):
    """A key of another layout. `modifiers` is 8 for Shift."""
    event = {"type": "keyDown", "key": key, "code": code, "modifiers": modifiers}
    page.context.new_cdp_session(page).send("Input.dispatchKeyEvent", event)
    return read(page)[:2]


def open_answer(page, row):
    press(page, "l")
    page.locator(".row").nth(row).click()
    return read(page)


class Mouse:
    def __init__(self, page):
        self.page = page

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up()

    def click(self, point, count, shift):
        if shift:
            self.page.keyboard.down("Shift")
        self.page.mouse.click(*point, click_count=count)
        self.page.keyboard.up("Shift")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    def open_page(url, state="ready", **options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        assert read(page)[0] == state
        return page

    errors = []
    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors


def test_keys_mouse_undo_and_download(visit):
    records = write(3)
    with serving(NAME) as (url, _):
        page = visit(url)
        first = read(page)
        assert press(page, "5") == press(page, "u") == press(page, "Control+c") == ("ready", "q0")
        assert press(page, "c") == ("ready", "q1")
        page.reload()
        assert read(page)[1] == "q1" and press(page, "U") == ("ready", "q0") and read(page) == first
        page.locator(".pick").nth(first[2].index("c")).click()
        assert read(page)[1] == "q1" and press(page, "t") == ("ready", "q2")
        page.click("#cant-tell")
        assert read(page)[0] == "done" and page.text_content("#count") == "3 of 3 answered"
        with page.expect_download() as download:
            page.click("#export")
        labels = [json.loads(line) for line in download.value.path().read_text().splitlines()]
    assert labels == [records[0] | {"best": 2}, records[1] | {"best": [0, 1, 2, 3]}]


def test_text_stays_text_and_fits_a_narrow_window(visit):
    samples = ["<img src=x onerror=\"document.title='ran'\">", "  two\r\n\n\tlines &amp; ", "", "w" * 500]
    write(1, samples, query=" </div><script>document.title='ran'</script>")
    with serving(NAME) as (url, _):
        page = visit(url, viewport={"width": 320, "height": 600})
        _, query, responses = read(page)
        assert query == " </div><script>document.title='ran'</script>0" and sorted(responses) == sorted(samples)
        assert page.locator("main img, main script").count() == 0 and page.title() != "ran"
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        assert page.locator("#query .space").bounding_box()["width"] > 0
        press(page, str(responses.index(samples[0]) + 1))
        assert press(page, "l")[0] == "list" and samples[0] in page.text_content("#saved")
        assert page.locator(".row > *").all_text_contents() == ["1", query, samples[0]]
        assert page.locator("body img, body script").count() == 0 and page.title() != "ran"
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_held_key_or_a_double_click_answers_once(visit):
    write(9)
    with serving(NAME) as (url, _):
        page = visit(url)
        for count, key in enumerate(["1", "Enter"], 1):
            page.focus("#tie")
            for _ in range(3):
                page.keyboard.down(key)
                read(page)
            page.keyboard.up(key)
            assert len(choices()) == count
        page.locator(".pick").first.hover()
        for click_count in (1, 2):
            page.mouse.down(click_count=click_count)
            page.mouse.up(click_count=click_count)
            read(page)
        assert len(choices()) == 3


def test_a_failed_save_is_shown_and_retried_after_a_restart(visit):
    write(3)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "c")
    assert press(page, "t") == press(page, "1") == ("failed", "q1")
    assert page.is_visible("#failure") and "Not saved" in page.text_content("#reason")
    with serving(NAME, "--port", urlsplit(url).port):
        assert press(page, "r") == ("ready", "q2")
        Path("c.sqlite").rename("away")
        assert press(page, "t") == ("failed", "q2") and "c.sqlite" in page.text_content("#reason")
        Path("away").rename("c.sqlite")
        assert press(page, "r")[0] == "done"
    assert choices() == ["cant_tell", "tie", "tie"]


def test_a_save_whose_reply_was_lost_counts_once(visit):
    write(3)
    with serving(NAME) as (url, _):
        page = visit(url)
        page.evaluate(LOSE_ONE_REPLY, "api/answer")
        assert press(page, "t") == ("failed", "q0") and choices() == ["tie"]
        for _ in range(2):  # polling must not move the page on
            page.wait_for_event("requestfinished")
        assert read(page)[:2] == ("failed", "q0")
        assert press(page, "r") == ("ready", "q1") and choices() == ["tie"] and page.is_hidden("#notice")


def test_two_people(visit):
    write(2)
    with serving(NAME) as (url, _):
        ann, bob = visit(url), visit(url)
        assert (read(ann)[1], read(bob)[1]) == ("q0", "q1")
        assert press(ann, "t") == ("ready", "q1")
        ann.route("**/api/progress", lambda route: route.abort())  # so that she answers before she has heard
        ann.wait_for_selector("#offline")
        assert press(bob, "c")[0] == press(ann, "1")[0] == "done"
        assert ann.is_visible("#notice") and "Somebody else" in ann.text_content("#notice")
        assert press(ann, "u") == ("ready", "q0") and choices() == ["cant_tell"]


def test_space_scrolls_after_a_click_and_presses_no_button(visit):
    write(9, samples=["line\n" * 60, "other\n" * 60])
    with serving(NAME) as (url, _):
        page = visit(url)
        for button, count in [("#tie", 1), (".pick >> nth=0", 2), ("#cant-tell", 3), ("#undo", 2)]:
            page.click(button)
            assert read(page)[:2] == ("ready", f"q{count}") and page.evaluate("scrollY") == 0
            assert press(page, "Space") == press(page, "Space") == ("ready", f"q{count}")
            page.evaluate(SCROLLED)
            assert len(choices()) == count


def test_a_key_pressed_twice_answers_once_and_the_page_says_what_was_saved(visit):
    write(9)
    with serving(NAME) as (url, _):
        page = visit(url)
        for count, after_the_save in enumerate([False, True], 1):
            first = read(page)[2][0]
            page.evaluate(PRESS_TWICE, after_the_save)
            assert read(page)[:2] == ("ready", f"q{count}")
            assert len(choices()) == count and choices()[-1] == "abcd".index(first)
            assert page.inner_text("#saved") == f"Saved: response 1, “{first}”"
        assert press(page, "t") == ("ready", "q3") and page.inner_text("#saved") == "Saved: a tie"


def test_the_third_of_13_answers_is_changed_alone_and_again_on_another_day(visit):
    write(14)
    with serving(NAME) as (url, _):
        page = visit(url)
        for _ in range(13):
            press(page, "1")
        expected = choices()
        assert press(page, "l")[0] == "list" and page.locator(".row").count() == 13
        assert page.locator(".row").nth(2).locator("> *").all_inner_texts() == ["3", "q2", "abcd"[expected[2]]]
        page.locator(".row").nth(2).click()
        assert read(page)[1] == "q2" and page.inner_text(".option.chosen .text") == "abcd"[expected[2]]
        assert press(page, "Escape")[0] == "list"
        assert press(page, "Escape") == ("ready", "q13") and choices() == expected
        press(page, "l")
        page.locator(".row").nth(2).click()
        expected[2] = "abcd".index(read(page)[2][1])
        assert press(page, "2") == ("ready", "q13") and choices() == expected
        assert page.inner_text("#saved").startswith("Changed to response 2")
        page.close()
    with serving(NAME) as (url, _):
        page = visit(url)
        page.click("#open-list")
        page.locator(".row").nth(2).click()
        assert read(page)[1] == "q2" and press(page, "t") == ("ready", "q13")
        assert page.inner_text("#count") == "13 of 14 answered"
    assert choices() == [*expected[:2], "tie", *expected[3:]]


def test_undo_reverses_what_the_footer_names_be_it_a_correction_or_an_unchanged_choice(visit):
    write(3)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "t")
        press(page, "c")
        for key, said, first in [("t", "Kept a tie", "tie"), ("c", "Changed to can't tell", "cant_tell")]:
            open_answer(page, 0)
            press(page, key)
            assert page.inner_text("#saved") == said and choices() == [first, "cant_tell"]
            assert press(page, "u") == ("ready", "q2") and choices() == ["tie", "cant_tell"]
            assert (
                page.inner_text("#saved") == "Undone. Item 1, “q0”, is back to a tie. Next to undo — Saved: can't tell"
            )
        page.reload()
        assert read(page)[1] == "q2" and page.inner_text("#saved") == "Next to undo — Saved: can't tell"
        assert press(page, "u") == ("ready", "q1") and choices() == ["tie"]
        assert press(page, "u") == ("ready", "q0") and choices() == [] and page.is_disabled("#undo")


def test_undoing_a_correction_names_the_answer_that_came_back_even_if_another_tab_gave_it(visit):
    write(4)
    with serving(NAME) as (url, _):
        ann = visit(url)
        for _ in range(2):
            press(ann, "t")
        bob = visit(url)
        third = open_answer(ann, 1)[2][2]
        press(ann, "3")
        responses = open_answer(bob, 1)[2]
        press(bob, "c")
        press(bob, "u")
        expected = f"Undone. Item 2, “q1”, is back to response {responses.index(third) + 1}, “{third}”."
        assert bob.inner_text("#saved") == expected and choices() == ["tie", "abcd".index(third)]


@pytest.mark.parametrize(("width", "height"), [DESKTOP, PHONE])
def test_the_list_is_where_it_was_left_when_an_opened_answer_is_closed(visit, width, height):
    write(150, query=LONG_QUERY)
    with serving(NAME) as (url, _):
        answer_in_the_store(range(1, 150))
        page = visit(url, viewport={"width": width, "height": height})
        press(page, "l")
        for number, close in [(120, "Escape"), (60, "back"), (90, "correct")]:
            row = page.locator(".row").nth(number - 1)
            row.evaluate("(row) => row.scrollIntoView({ block: 'center' })")
            row.hover()
            place = row.bounding_box()["y"]
            row.click()
            assert read(page)[1] == f"{LONG_QUERY}{number}" and page.evaluate("scrollY") == 0
            if close == "correct":
                press(page, "c")
                press(page, "l")
            elif close == "back":
                page.go_back()
            else:
                press(page, close)
            page.wait_for_selector("[data-state=list]")
            assert row.bounding_box()["y"] == pytest.approx(place, abs=2)


@pytest.mark.parametrize("emoji", ["😀", "👩‍👩‍👧", "🇺🇦"])
def test_the_confirmation_cuts_no_emoji_in_half(visit, emoji):
    write(1, ["x" * 59 + emoji * 2] * 2)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "1")
        assert page.inner_text("#saved") == f"Saved: response 1, “{'x' * 59}{emoji}”"


def test_a_key_counts_by_its_place_on_a_cyrillic_layout_and_by_its_letter_on_a_latin_one(visit):
    write(3)
    with serving(NAME) as (url, _):
        page = visit(url)
        assert strike(page, "е", "KeyT") == ("ready", "q1") and strike(page, "С", "KeyC") == ("ready", "q2")
        assert choices() == ["tie", "cant_tell"] and strike(page, "г", "KeyU") == ("ready", "q1")
        assert strike(page, "y", "KeyT") == ("ready", "q1") and strike(page, "t", "KeyK") == ("ready", "q2")  # Dvorak
        assert strike(page, "д", "KeyL")[0] == "list" and choices() == ["tie", "tie"]


def test_number_keys_pick_on_any_layout_and_on_the_keypad(visit):
    french = [("&", "Digit1", 0, 1), ("é", "Digit2", 0, 2), ("'", "Digit4", 0, 4), ("à", "Digit0", 0, 10)]
    czech = [("+", "Digit1", 0, 1), ("š", "Digit3", 0, 3), ("2", "Digit2", 8, 2)]
    others = [("۵", "Digit5", 0, 5), ("7", "Digit2", 8, 7), ("6", "Numpad6", 0, 6)]  # Persian, Programmer Dvorak
    write(11, "abcdefghij")
    with serving(NAME) as (url, _):
        page = visit(url)
        for key in [("!", "Digit1", 8), ("End", "Numpad1"), ("+", "NumpadAdd"), ("&", "KeyP"), ("é", "")]:
            assert strike(page, *key) == ("ready", "q0")
        for count, (*key, number) in enumerate(french + czech + others):
            text = read(page)[2][number - 1]
            strike(page, *key)
            assert choices()[count:] == ["abcdefghij".index(text)]


def test_an_opened_answer_that_another_tab_has_changed_is_not_overwritten(visit):
    write(3)
    with serving(NAME) as (url, _):
        ann, bob = visit(url), visit(url)
        press(ann, "t")
        for key in "t1":  # she confirms the old choice, or makes another
            open_answer(ann, 0)
            open_answer(bob, 0)
            press(bob, "c")
            press(ann, key)
            assert choices() == ["cant_tell"] and ann.inner_text("#saved").startswith("Not saved")
            assert_shows(ann, "#notice", "Somebody else has changed")
            press(bob, "u")
        open_answer(ann, 0)
        press(ann, "c")
        assert choices() == ["cant_tell"] and ann.is_hidden("#notice")


def test_the_open_list_shows_answers_as_they_are_given_changed_and_undone_and_keeps_its_place(visit):
    write(60)
    with serving(NAME) as (url, _):
        answer_in_the_store(range(1, 59))
        bob, ann = visit(url), visit(url)
        press(ann, "l")
        row = ann.locator(".row", has_text="q30")
        row.focus()
        place = row.bounding_box()["y"]

        press(bob, "c")
        wait_for(lambda: ann.locator(".row").first.locator("> *").all_text_contents() == ["1", "q0", "can't tell"])
        assert row.bounding_box()["y"] == pytest.approx(place, abs=2)
        open_answer(bob, 30)
        press(bob, "c")
        assert_shows(ann, ".row:focus", "q30can't tell")
        for _ in range(2):
            press(bob, "u")
        wait_for(lambda: ann.locator(".row").count() == 58)
        assert_shows(ann, ".row:focus", "q30a tie")
        assert row.bounding_box()["y"] == pytest.approx(place, abs=2)


def test_the_keyboard_keeps_its_place_in_the_list_and_never_goes_behind_the_footer(visit):
    write(31)
    with serving(NAME) as (url, _):
        answer_in_the_store(range(30))
        page = visit(url)
        press(page, "l")
        page.locator(".row").first.focus()
        for _ in range(20):
            press(page, "Tab")
            box = page.locator(".row:focus").bounding_box()
            assert box["y"] + box["height"] <= page.locator("footer").bounding_box()["y"] + 1
        for number, keys in enumerate([["Escape"], ["c", "l"], ["Escape", "Escape", "l"]], 20):
            assert press(page, "Enter") == ("ready", f"q{number}")
            for key in keys:
                press(page, key)
            assert_shows(page, ".row:focus", f"q{number}")
            press(page, "Tab")
        page.locator(".row").nth(22).click()  # after the mouse, Space scrolls and opens nothing
        assert read(page)[1] == "q22" and press(page, "Escape")[0] == press(page, "Space")[0] == "list"


@pytest.mark.parametrize("word", ["word ", "كلمة ", "מילה ", "Python كلمة ", "文字"])
def test_the_list_shows_a_query_s_end_and_a_response_s_start_in_any_script(visit, word):
    text = word * 60
    write(1, [text, text], query=text)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "1")
        press(page, "l")
        query, response = page.locator(".row bdi").all()
        assert query.text_content().endswith(f"{word}0") and response.text_content().startswith(word)
        for width, height in SCREENS:
            page.set_viewport_size({"width": width, "height": height})
            assert query.evaluate(WHOLE) and response.evaluate(WHOLE)


def test_undo_says_that_it_cannot_once_another_tab_has_corrected_the_answer(visit):
    write(4)
    with serving(NAME) as (url, _):
        ann = visit(url)
        for _ in range(2):
            press(ann, "t")
        bob = visit(url)
        for row in range(2):
            open_answer(bob, row)
            press(bob, "c")
        assert press(ann, "u") == ("ready", "q2") and choices() == ["cant_tell", "cant_tell"]
        assert_shows(ann, "#notice", "cannot be undone")
        for _ in range(2):
            press(bob, "u")
        assert choices() == ["tie", "tie"]
        assert press(ann, "u") == ("ready", "q0") and choices() == ["tie"]  # it is hers again


def test_an_undo_whose_reply_was_lost_counts_once(visit):
    write(2)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "t")
        open_answer(page, 0)
        press(page, "c")
        page.evaluate(LOSE_ONE_REPLY, "api/revert")
        assert press(page, "u")[0] == "failed" and choices() == ["tie"]
        assert press(page, "r") == ("ready", "q1") and choices() == ["tie"] and page.is_hidden("#notice")


def test_an_answer_to_an_item_that_has_left_the_file_is_announced_by_the_export_and_can_be_undone(visit):
    def export():
        with page.expect_download() as download:
            page.click("#export")
        return [json.loads(line)["query"] for line in download.value.path().read_text().splitlines()]

    write(4)
    with serving(NAME) as (url, _):
        page = visit(url)
        for key in "tct":
            press(page, key)
        assert export() == ["q0", "q2"] and page.is_hidden("#notice")
    write(1)
    with serving(NAME, "--port", urlsplit(url).port):
        assert export() == ["q0", "q2"]
        assert_shows(page, "#notice", "have left the file, exported last: 1.")
        assert press(page, "u")[0] == "done" and choices() == ["tie", "cant_tell"]
        assert export() == ["q0"] and page.is_hidden("#notice")


@pytest.mark.parametrize(("width", "height"), [DESKTOP, PHONE])
def test_selecting_text_answers_no_new_item_and_changes_no_stored_answer(visit, width, height):
    write(3, RESPONSES)
    with serving(NAME) as (url, _):
        page = visit(url, viewport={"width": width, "height": height})
        assert_selecting_never_answers(page, Mouse(page))
        assert choices() == [] and press(page, "t") == ("ready", "q1")
        first = open_answer(page, 0)[2][0]
        assert_selecting_never_answers(page, Mouse(page))
        assert choices() == ["tie"]
        page.locator(".option .text").first.dblclick(position={"x": 5, "y": 10})  # a selection blocks no answer
        page.locator(".pick").first.click()
        assert read(page)[1] == "q1" and choices() == [RESPONSES.index(first)]


@pytest.mark.parametrize(
    "samples",
    [UNEVEN[:2], UNEVEN, UNEVEN * 4, ["كلمة أخرى " * 125] * 3],
    ids=["two", "four", "sixteen", "right to left"],
)
def test_every_pick_button_and_the_number_of_what_is_being_read_stay_in_view(visit, samples):
    write(2, samples, query=LONG_QUERY)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "1")  # the footer now holds a confirmation too
        assert page.locator(".pick").count() == len(samples)
        for width, height in SCREENS:
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate(OUT_OF_VIEW) == [], (width, height)


def test_on_a_phone_every_pick_button_is_large_and_under_the_thumb_however_long_the_text(visit):
    samples = [f"{letter}\n" * 40 for letter in "abcd"]
    write(4, samples)
    with serving(NAME) as (url, _):
        page = visit(url, viewport={"width": 320, "height": 600}, has_touch=True, is_mobile=True)
        for position in range(4):
            text = read(page)[2][position]
            page.locator(".option .text").nth(position).tap()
            assert read(page)[1] == f"q{position}"
            button = page.locator(".pick").nth(position)
            box = button.bounding_box()
            assert button.evaluate(WHOLE) and min(box["width"], box["height"]) >= 48 and box["y"] > 400
            button.tap()
            read(page)
            assert choices()[position:] == [samples.index(text)]


@pytest.mark.parametrize("width", [1280, 375])
def test_every_back_goes_from_an_opened_answer_to_the_list_and_undo_never_takes_its_place(visit, width):
    write(3)
    with serving(NAME) as (url, _):
        page = visit(url, viewport={"width": width, "height": 667})
        press(page, "t")
        for back in (page.go_back, lambda: page.click("#back"), lambda: page.keyboard.press("Escape")):
            assert open_answer(page, 0)[1] == "q0"
            button = page.locator("#back").bounding_box()
            back()
            page.wait_for_selector("[data-state=list]")
            back()
            page.wait_for_selector("[data-state=ready]")
            assert read(page)[1] == "q1" and page.locator("#undo").bounding_box()["x"] > button["x"] + button["width"]
        assert press(page, "Escape") == ("ready", "q1") and choices() == ["tie"]
        open_answer(page, 0)
        assert press(page, "c") == ("ready", "q1")
        page.go_back()  # a correction leaves no entry behind
        assert page.url == "about:blank"


@pytest.mark.parametrize("width", [320, 375, 800])
def test_the_confirmation_shows_the_whole_choice_on_a_narrow_screen(visit, width):
    write(2, samples=["A response that is much longer than a phone is wide.", "w" * 50])
    with serving(NAME) as (url, _):
        page = visit(url, viewport={"width": width, "height": 667})
        for position in range(2):
            text = read(page)[2][position]
            press(page, str(position + 1))
            assert page.inner_text("#saved") == f"Saved: response {position + 1}, “{text}”"
            assert page.locator("#saved").evaluate(WHOLE)


def test_another_tab_shows_the_true_progress_within_seconds(visit):
    write(4)
    with serving(NAME) as (url, _):
        idle, busy = visit(url), visit(url)
        for _ in range(3):
            press(busy, "t")
        assert_shows(idle, "#count", "3 of 4 answered", seconds=10)
        assert read(idle)[:2] == ("ready", "q0") and press(busy, "t")[0] == "done"
        assert_shows(idle, "#done", "All done", seconds=10)
        assert press(busy, "u") == ("ready", "q0")
        assert_shows(idle, "#count", "3 of 4 answered", seconds=10)
        assert_shows(idle, "#query", "q0", seconds=10)
        assert idle.is_hidden("#done")


def test_a_duplicated_tab_is_another_person(visit):
    write(5)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "t")
        page.reload()
        assert read(page)[1] == "q1"
        with page.expect_popup() as opened:  # like "Duplicate tab", this copies sessionStorage
            page.evaluate("sessionStorage.probe = 'copied'; void open(location.href)")
        copy = opened.value
        copy.wait_for_load_state()
        assert copy.evaluate("sessionStorage.probe") == "copied"
        assert read(copy)[1] == "q2" and press(copy, "u") == ("ready", "q2") and choices() == ["tie"]
        assert press(page, "u") == ("ready", "q0") and choices() == []


def test_the_page_says_saving_while_the_server_hangs(visit):
    write(3)
    with serving(NAME) as (url, process):
        page = visit(url)
        process.send_signal(signal.SIGSTOP)
        page.keyboard.press("t")
        assert page.inner_text("#saved") == "Saving…" and page.is_visible("#saved")
        page.keyboard.press("c")
        process.send_signal(signal.SIGCONT)
        assert read(page)[:2] == ("ready", "q1") and page.inner_text("#saved") == "Saved: a tie"
    assert choices() == ["tie"]


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (375, 667)])
def test_a_long_query_s_end_and_the_first_response_are_on_the_first_screen(visit, width, height):
    write(2, query=LONG_QUERY)
    with serving(NAME) as (url, _):
        page = visit(url, viewport={"width": width, "height": height})
        for _ in range(2):
            assert len(read(page)[1]) > 2000 and page.is_visible("#long-query")
            assert page.evaluate(ENDS_IN_SIGHT, "#query") and page.evaluate(ENDS_IN_SIGHT, ".option .text")
            page.evaluate("document.getElementById('query').scrollTop = 0")
            assert not page.evaluate(ENDS_IN_SIGHT, "#query")
            press(page, "t")


def test_a_store_of_format_version_1_is_listed_whole_and_can_be_corrected(visit):
    """tests/format_v1 was written by the first release: never regenerate it."""
    store = Store(shutil.copy(ROOT / "tests/format_v1/labels.sqlite", "old.sqlite"))
    web = server.make_server(server.make_app(lambda: {"texts": (store, "texts")}))
    with server.listen(server.LOOPBACK, 0) as listener, ThreadPoolExecutor() as pool:
        url = server.page_url(server.LOOPBACK, listener.getsockname()[1])
        pool.submit(web.run, [listener])
        try:
            page = visit(url)
            assert press(page, "l")[0] == "list" and page.locator(".row").count() == 3
            page.locator(".row", has_text="can't tell").click()
            assert read(page)[0] == press(page, "t")[0] == "ready"
        finally:
            web.should_exit = True
    assert [answer.choice for answer in store.answers("texts")] == [1, "tie", "tie"]


@pytest.mark.parametrize("count", [2, 3, 4, 6])
def test_responses_stand_over_their_own_buttons_or_in_one_column(visit, count):
    write(1, ["Some more words to read. " * 50] * count)
    with serving(NAME) as (url, _):
        page = visit(url)
        for width, height in [*SCREENS, (1024, 768)]:
            page.set_viewport_size({"width": width, "height": height})
            cards = [card.bounding_box() for card in page.locator(".option").all()]
            buttons = [button.bounding_box() for button in page.locator(".pick").all()]
            is_one_column = len({card["x"] for card in cards}) == 1
            assert not is_one_column or width < 1280 or count > 4
            for card, button in [] if is_one_column else zip(cards, buttons, strict=True):
                assert card["y"] == cards[0]["y"] and abs(middle(card)[0] - middle(button)[0]) < 10


def test_a_retry_does_not_overwrite_what_another_tab_has_corrected_back(visit):
    write(3)
    with serving(NAME) as (url, _):
        ann, bob = visit(url), visit(url)
        press(ann, "t")
        open_answer(ann, 0)
        ann.evaluate(LOSE_ONE_REPLY, "api/answer")
        assert press(ann, "c")[0] == "failed" and choices() == ["cant_tell"]
        open_answer(bob, 0)
        press(bob, "t")
        assert press(ann, "r")[0] == "ready" and choices() == ["tie"] and ann.is_visible("#notice")


def test_an_opened_answer_shows_what_another_tab_has_made_of_it(visit):
    write(3)
    with serving(NAME) as (url, _):
        ann, bob = visit(url), visit(url)
        press(ann, "t")
        open_answer(ann, 0)
        open_answer(bob, 0)
        press(bob, "c")
        assert_shows(ann, "#reviewing", "can't tell", seconds=10)
        assert ann.locator("footer .chosen").get_attribute("id") == "cant-tell"
        press(bob, "u")
        assert_shows(ann, "#reviewing", "a tie", seconds=10)


def test_an_answer_that_another_tab_has_merely_kept_can_be_undone(visit):
    write(3)
    with serving(NAME) as (url, _):
        ann, bob = visit(url), visit(url)
        press(ann, "t")
        open_answer(bob, 0)
        press(bob, "t")
        assert press(ann, "u") == ("ready", "q0") and choices() == [] and ann.is_hidden("#notice")


def test_the_arrow_keys_walk_the_list(visit):
    write(40)
    with serving(NAME) as (url, _):
        answer_in_the_store(range(39))
        page = visit(url)
        press(page, "l")
        for key in ["ArrowDown", "ArrowUp"] + ["ArrowDown"] * 30 + ["ArrowUp"]:
            press(page, key)
        box = page.locator(".row:focus").bounding_box()
        assert box["y"] >= 0 and box["y"] + box["height"] <= page.locator("footer").bounding_box()["y"] + 1
        assert press(page, "Enter") == ("ready", "q29")


def test_right_to_left_text_keeps_its_order_in_the_footer(visit):
    place = """(character) => {
        const texts = document.createTreeWalker(document.getElementById("saved"), NodeFilter.SHOW_TEXT);
        while (!texts.nextNode().data.includes(character));
        const range = new Range(), at = texts.currentNode.data.indexOf(character);
        range.setStart(texts.currentNode, at);
        range.setEnd(texts.currentNode, at + 1);
        return range.getBoundingClientRect().x;
    }"""
    write(2, ["שלום X עולם!"] * 2)
    with serving(NAME) as (url, _):
        page = visit(url)
        press(page, "1")
        from_the_left = [page.evaluate(place, character) for character in "“!עXש”"]
        assert from_the_left == sorted(from_the_left)
