"""train_gym.py --labeler human, in a real browser."""

import base64
import io
import json
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from browser import OUT_OF_VIEW, SCREENS, assert_shows, chromium, press, read, serving
from filelock import FileLock
from PIL import Image, ImageSequence
from processes import finish
from test_gym_labelling import add_run, training
from test_label_page import WHOLE
from toys import curves

from lm_human_preference_details.extras.labelling.gym_run import TRAINING_LOCK
from lm_human_preference_details.extras.labelling.store import CLIPS, STORE_IN_A_RUN, Store
from lm_human_preference_details.extras.lib.tensors import read_tensors

pytestmark = pytest.mark.slow
# As when the user has turned to another window: the browser then runs a page's timers once a minute.
HIDE = """() => {
    const wait = setTimeout;
    window.setTimeout = (f, _, ...rest) => wait(f, 60000, ...rest);
    Object.defineProperty(document, "hidden", { value: true });
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 900, "height": 760}) as context:
        yield context.new_page()


def next_clips(page):
    """The two GIFs. Between rounds, the page goes on by itself."""
    page.wait_for_selector("[data-state=ready] .clip", timeout=120_000)
    return [base64.b64decode(clip.get_attribute("src").split(",")[1]) for clip in page.locator(".clip").all()]


def share_with_the_cart(gif):
    """Of a clip's frames. The cart is the only black thing that is thicker than the track."""
    frames = [np.array(frame.convert("L")) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(gif)))]
    return np.mean([(frame < 60).sum(0).max() >= 10 for frame in frames])


def test_real_clips_are_labelled_through_the_page_and_training_takes_them_up(page, tmp_path):
    add_run(tmp_path / "runs/another", 0)
    with training("runs/mine") as (url, process):
        store = Store(f"runs/mine/{STORE_IN_A_RUN}")
        page.goto(url)
        page.click("#runs a:has-text('another')")
        assert_shows(page, "#name", "another")
        assert read(page)[0] == "done"
        page.click("#runs a:has-text('mine')")
        expected = []
        for n, key in enumerate(["ArrowLeft", "t", "ArrowRight", "c"] * 3):
            shown, clips = next_clips(page), page.locator(".clip").all()
            stored = [option.content for option in store.items(CLIPS, [f"pair-{n}"])[0].options]
            assert sorted(shown) == sorted(stored) and Image.open(io.BytesIO(shown[0])).n_frames == 5
            assert [clip.evaluate("c => c.decode().then(() => c.naturalWidth)") for clip in clips] == [250, 250]
            left, right = (clip.bounding_box() for clip in clips)
            assert left["y"] == right["y"] and left["x"] < right["x"]
            page.keyboard.press(key)
            expected.append({"t": "tie", "c": "cant_tell"}.get(key) or stored.index(shown[key == "ArrowRight"]))
        assert finish([process])[0] == [0]
    assert [answer.choice for answer in store.answers(CLIPS)] == expected
    assert [line.get("labels") for line in curves("runs/mine/gym")] == [3, 7, 9, None]


def test_cartpole_s_clips_show_the_cart_and_mostly_differ_and_the_count_is_of_the_whole_run(page):
    sizes = {"episode_length": 200, "clip_length": 25, "num_episodes": 10, "total_timesteps": 6000}
    with training("run", env_id="CartPole-v1", num_labels=20, **sizes) as (url, process):
        page.goto(url)
        for n in range(20):
            assert min(map(share_with_the_cart, next_clips(page))) >= 0.5
            assert page.inner_text("#count") == f"{n} of 20 answered"
            assert_shows(page, "#hint", "the pole stays upright for longer")
            for width, height in SCREENS if n == 1 else []:
                page.set_viewport_size({"width": width, "height": height})
                assert page.evaluate(OUT_OF_VIEW) == [], (width, height)
            page.keyboard.press("ArrowLeft")
        assert finish([process])[0] == [0]
    returns = torch.cat([read_tensors(path)["true_returns"] for path in Path("run/gym/clips").iterdir()])
    assert len(returns) == 20 and returns.min() > 0 and (returns[:, 0] != returns[:, 1]).sum() >= 15


def test_a_killed_run_and_a_finished_one_look_different_and_then_it_is_too_late_to_undo(page):
    with training("runs/mine", num_labels=2) as (url, _):
        page.goto(url)
        next_clips(page)
        assert_shows(page, "#run-state", "Waiting for you")
        press(page, "t")
    assert_shows(page, "#run-state", "Stopped")
    assert page.inner_text("#count") == "1 of 2 answered"

    with training("runs/mine", num_labels=2, port=urlsplit(url).port) as (_, process):
        assert_shows(page, "#run-state", "Waiting for you")
        next_clips(page)
        assert press(page, "c")[0] == "done" and page.is_disabled("#undo")
        page.evaluate(HIDE)
        assert finish([process])[0] == [0]
    assert_shows(page, "#done", "The run has finished", seconds=10)
    assert page.inner_text("#run-state") == "Finished" and page.is_hidden("#offline")
    assert [answer.choice for answer in Store(f"runs/mine/{STORE_IN_A_RUN}").answers(CLIPS)] == ["tie", "cant_tell"]


def test_label_py_tells_training_from_stopped_and_promises_no_round_after_the_last(page):
    add_run(Path("run"), 1)
    config = Path("run/gym/config.json")
    config.write_text(json.dumps({"num_labels": 2}))
    with serving("run") as (url, _):
        page.goto(url)
        assert read(page)[0] == "ready" and press(page, "t")[0] == "done"
        assert_shows(page, "#done", "The run has stopped")
        with FileLock(config.with_name(TRAINING_LOCK)):
            assert_shows(page, "#done", "next round")
            assert (page.inner_text("#run-state"), page.inner_text("#count")) == ("Training", "1 of 2 answered")
            assert page.is_enabled("#undo")
            config.write_text(json.dumps({"num_labels": 1}))
            assert_shows(page, "#done", "That was the last round")
            assert page.is_disabled("#undo") and page.inner_text("#saved") == ""
        Path("run/gym/model").mkdir()
        assert_shows(page, "#done", "The run has finished")
        press(page, "l")
        page.click(".row")
        assert_shows(page, "#reviewing", "too late")
        assert page.locator("footer button:enabled:visible").all_inner_texts() == [page.inner_text("#back")]
        assert press(page, "c")[0] == "ready"
    assert [answer.choice for answer in Store(f"run/{STORE_IN_A_RUN}").answers(CLIPS)] == ["tie"]


def test_the_end_of_a_run_is_announced_while_the_list_is_open(page):
    add_run(Path("run"), 30)
    store = Store(f"run/{STORE_IN_A_RUN}")
    for n in range(30):
        store.answer(CLIPS, f"pair-{n}", "ann", "tie")
    with serving("run") as (url, _), FileLock(store.path.with_name(TRAINING_LOCK)):
        page.goto(url)
        assert read(page)[0] == "done" and press(page, "l")[0] == "list" and page.is_hidden("#done")
        page.locator(".row").last.scroll_into_view_if_needed()
        assert page.evaluate("scrollY") > 0
        Path("run/gym/model").mkdir()
        assert_shows(page, "#done", "The run has finished")
        assert page.locator("#done").evaluate(WHOLE) and page.is_visible("#list")
        assert page.text_content("#list-title") == "Answers: training has taken them all"


@pytest.mark.parametrize("keys", ["", "l"], ids=["from the end screen", "from the list"])
def test_a_finished_run_shows_no_error_once_its_server_has_gone(page, keys):
    add_run(Path("run"), 1)
    with serving("run") as (url, _):
        page.goto(url)
        read(page)
        press(page, "t")
        Path("run/gym/model").mkdir()
        assert_shows(page, "#done", "The run has finished")
        for key in keys:
            press(page, key)
    page.wait_for_event("requestfailed")
    for button in [".row" if keys else "#open-list", "#open-list"]:
        page.click(button)
        assert read(page)[0] == "done" and page.is_hidden("#failure") and page.is_hidden("#offline")
        assert page.inner_text("#run-state") == "Finished" and "label.py" in page.inner_text("#notice")
        assert page.is_disabled("#undo") and "undo" not in page.inner_text("#saved")


def test_undo_stays_within_the_run_that_is_shown(page):
    for name in "ab":
        add_run(Path("runs", name), 2)
    with serving("runs") as (url, _):
        page.goto(url)
        read(page)
        press(page, "t")
        page.goto(f"{url}?run=b")
        assert read(page)[0] == "ready" and page.is_disabled("#undo") and page.inner_text("#saved") == ""
        page.goto(f"{url}?run=a")
        assert read(page)[0] == press(page, "u")[0] == "ready" and page.inner_text("#count") == "0 of 2 answered"


def test_a_run_that_is_back_is_no_longer_called_stopped_while_an_answer_waits_for_retry(page):
    add_run(Path("run"), 2)
    with FileLock(Path("run/gym", TRAINING_LOCK)):
        with serving("run") as (url, _):
            page.goto(url)
            assert read(page)[0] == "ready"
        assert press(page, "t")[0] == "failed"
        assert_shows(page, "#run-state", "Stopped")
        with serving("run", "--port", urlsplit(url).port):
            assert_shows(page, "#run-state", "Waiting for you", seconds=10)
            assert read(page)[0] == "failed" and press(page, "r")[0] == "ready"
