"""The real labelling server, and its page in the headless Chromium that is on PATH."""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "lm_human_preference_details" / "extras" / "label.py"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
# Polling would cost a frame or more for every label.
READ_WHEN_SETTLED = """() => new Promise((resolve) => {
    const check = () => {
        const state = document.body.dataset.state;
        if (state === "busy") return;
        observer.disconnect();
        const texts = [...document.querySelectorAll("#query, .option .text")].map((node) => node.textContent);
        resolve([state, texts[0], texts.slice(1)]);
    };
    const observer = new MutationObserver(check);
    observer.observe(document.body, { attributes: true });
    setTimeout(() => resolve(["busy", "", []]), 60000);
    check();
})"""


@contextmanager
def serving(candidates, *flags):
    """label.py on a free port: (its URL, its process). It ends by a kill, which must lose nothing."""
    command = [sys.executable, SCRIPT, candidates, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next((found[0] for line in process.stdout if (found := re.search(r"http://\S+", line))), None)
            assert url, "the server ended without printing a URL"
            yield url, process
        finally:
            process.kill()


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH (on Debian: apt-get install chromium)")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


def read(page):
    """(state, query, responses) as displayed, once no request is under way."""
    return tuple(page.evaluate(READ_WHEN_SETTLED))


def label_all(url: str, choose: Callable[[str, list[str]], int]) -> int:
    """Answer every item with the key of the position, from 0, that `choose` returns. Returns how many there were."""
    with chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        answered = 0
        state, query, responses = read(page)
        while state == "ready":
            position = choose(query, responses)
            assert 0 <= position < len(responses)
            page.keyboard.press("1234567890"[position])
            answered += 1
            state, query, responses = read(page)
        assert state == "done", f"the page is {state}: {page.text_content('#reason')}"
        return answered
