"""The web server behind the labelling page. label.py and train_gym.py start it."""

import asyncio
import base64
import ipaddress
import json
import random
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode, urlsplit

from lm_human_preference_details.extras.labelling.gym_run import read_status
from lm_human_preference_details.extras.labelling.store import CLIPS, STORE_IN_A_RUN, Answer, Item, Media, Store
from lm_human_preference_details.extras.lib.candidates import Candidates
from lm_human_preference_details.lib.data.spacing import Unspaced
from lm_human_preference_details.lib.messages import UserError, brief, first_line

try:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.responses import FileResponse, PlainTextResponse, Response
    from fastapi.staticfiles import StaticFiles
    from pydantic import BaseModel, Field, StrictInt
except ImportError as missing:
    raise SystemExit(f"Error: the labelling tool needs {missing.name}. Run: pip install -e '.[label]'") from None

PAGE = Path(__file__).with_name("page")
LOOPBACK = "127.0.0.1"
EXCERPT_LENGTH = 56  # about one line of the list
EVERY_ADDRESS = ("0.0.0.0", "::")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


# ---- What is served

Sets = dict[str, tuple[Store, str]]  # by the name on the page: a store, and the name of a set in it


def printable_name(name: str) -> str:
    """A file's name may hold bytes that are not text."""
    return name.encode(errors="backslashreplace").decode()


def runs_in(folder: Path) -> Sets:
    """The clips of a run of train_gym.py, or of each run in a folder. One that cannot be read hides no other."""
    found = {}
    for path in sorted([*folder.glob(STORE_IN_A_RUN), *folder.glob(f"*/{STORE_IN_A_RUN}")]):
        with suppress(UserError, OSError):
            if CLIPS in (store := Store(path)).names():
                found[printable_name(path.parents[1].name)] = store, CLIPS
    return found


def exported_texts(item: Item) -> dict[str, object]:
    """The trainers judge the spaces by a whole file. They must read an export as they would its file of samples."""
    samples = [str(option) for option in item.options]
    if item.has_exact_spaces is None:
        return {"query": item.query} | {f"sample{n}": sample for n, sample in enumerate(samples)}
    if not item.has_exact_spaces:
        # One stray space would make all the samples of a JSON file pass for exact. After a line break, it indents.
        blanks = "" if item.query.endswith("\n") else " "
        samples = [Unspaced(sample.lstrip(blanks)) for sample in samples]
    return dict(Candidates(item.query, samples).fields())


def label_lines(store: Store, name: str, answers: list[Answer], in_file: Sequence[Item] = ()) -> str:
    """An earlier release recorded nothing of an item's spaces, which the items `in_file` then tell."""
    exact_in_file = {item.key: item.has_exact_spaces for item in in_file}
    usable = [answer for answer in answers if answer.choice != "cant_tell"]
    lines = []
    for answer, item in zip(usable, store.items(name, [answer.key for answer in usable]), strict=True):
        if not all(isinstance(option, str) for option in item.options):
            raise UserError("answers about clips are not exported: train_gym.py reads them from the store.")
        if item.has_exact_spaces is None:
            item.has_exact_spaces = exact_in_file.get(item.key)
        best = list(range(len(item.options))) if answer.choice == "tie" else answer.choice
        lines.append(json.dumps(exported_texts(item) | {"best": best}) + "\n")
    return "".join(lines)


def count_retired_labels(answers: list[Answer]) -> int:
    """How many of the exported lines are about items that have left the file."""
    return len([answer for answer in answers if answer.retired and answer.choice != "cant_tell"])


# ---- Who may ask


def is_own_host(header: str, host: str) -> bool:
    """A site can point its own name at this machine (DNS rebinding), and would then pass for the same origin."""
    try:
        name = urlsplit(f"//{header}").hostname or ""  # any port will do, as an SSH tunnel changes it
        if name in (host.lower(), LOOPBACK, "::1", "localhost"):
            return True
        return host in EVERY_ADDRESS and (name == socket.gethostname().lower() or bool(ipaddress.ip_address(name)))
    except ValueError:
        return False


def refusal(request: Request, host: str, token: str | None) -> Response | None:
    headers = request.headers
    if not is_own_host(headers.get("host", ""), host):
        return PlainTextResponse("That is not this server's name. Use the URL that it printed.", 403)
    origin, site = f"http://{headers['host']}", headers.get("sec-fetch-site", "none")
    if headers.get("origin", origin) != origin or site not in ("same-origin", "none"):
        return PlainTextResponse("Requests from other sites are refused. Paste the URL into the address bar.", 403)
    is_public = request.scope["path"].startswith("/page/")  # the script and the styles, which hold no data
    given = request.query_params.get("token", "")
    if token and not is_public and not secrets.compare_digest(given.encode(), token.encode()):
        return PlainTextResponse("The token is missing or wrong. Use the URL that the server printed.", 403)
    # Another site's form cannot send JSON, even in a browser that omits the headers above.
    if request.method == "POST" and headers.get("content-type", "").split(";")[0].strip() != "application/json":
        return PlainTextResponse("Only JSON is accepted.", 415)
    return None


# ---- The server

Name = Annotated[str, Field(min_length=1, max_length=200)]
SentChoice = StrictInt | Literal["tie", "cant_tell"]
Reply = dict[str, object]  # sent as JSON


class NextRequest(BaseModel):
    labeller: Name


class ItemRequest(NextRequest):
    key: Name


class AnswerRequest(ItemRequest):
    choice: SentChoice
    replaces: SentChoice | None = None
    action: Name | None = None


class RevertRequest(ItemRequest):
    action: Name


def displayed(option: str | Media) -> dict[str, str]:
    if isinstance(option, str):
        return {"text": option}
    return {"clip": f"data:{option.media_type};base64,{base64.b64encode(option.content).decode()}"}


def shuffled(item: Item, labeller: str) -> Reply:
    """Seeded, so that a reload or an undo shows the same order again."""
    options = [{"index": index, **displayed(option)} for index, option in enumerate(item.options)]
    random.Random(f"{labeller} {item.key}").shuffle(options)
    return {"key": item.key, "query": item.query, "options": options}


def pick(sets: Sets, run: str | None) -> tuple[str, Store, str]:
    """The run that the URL names. With no name: the first that waits for answers, or else the first."""
    if run is None:
        run = min(sets, key=lambda each: sets[each][0].progress(sets[each][1]).left == 0, default="")
    if run not in sets:
        raise UserError(f"there is no run named {brief(run)} here, or its store cannot be read.")
    return run, *sets[run]


def progress_state(sets: Sets, run: str | None) -> Reply:
    """All that the page shows but the item. It writes nothing to the store, so every tab can poll it."""
    run, store, name = pick(sets, run)
    progress = store.progress(name)
    return {
        "name": run,
        **asdict(progress),
        "left": progress.left,
        "revision": store.revision(name),
        "runs": [{"name": each, "left": its.progress(CLIPS).left} for each, (its, n) in sets.items() if n == CLIPS],
        **(asdict(read_status(store)) if name == CLIPS else {}),
    }


def page_state(sets: Sets, run: str | None, labeller: str) -> Reply:
    run, store, name = pick(sets, run)
    item = None if is_final(store, name) else store.next_item(name, labeller)
    return progress_state(sets, run) | {"item": shuffled(item, labeller) if item else None}


def review_state(store: Store, name: str, body: ItemRequest) -> Reply:
    """An item with its number and the answer that it has. Looking at it changes nothing."""
    (item,) = store.items(name, [body.key])
    return {"item": shuffled(item, body.labeller), "review": asdict(store.standing(name, body.key))}


def is_final(store: Store, name: str) -> bool:
    return name == CLIPS and read_status(store).final


def save_answer(store: Store, name: str, body: AnswerRequest) -> str:
    if is_final(store, name) and Answer(body.key, body.labeller, body.choice) not in store.answers(name):  # no retry
        return "too_late"
    return store.answer(name, body.key, body.labeller, body.choice, body.replaces, body.action)


def guarded_app(host: str, token: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from elsewhere

    @app.middleware("http")
    async def guard(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            response = refusal(request, host, token) or await proceed(request)
        except UserError as error:  # the disk is full, or the store is locked: the page offers a retry
            response = PlainTextResponse(str(error), 503)
        response.headers.update(HEADERS)
        return response

    return app


def make_app(find_sets: Callable[[], Sets], host: str = LOOPBACK, token: str | None = None) -> FastAPI:
    """`find_sets` is asked at every request, so a run that starts later is listed too."""
    app = guarded_app(host, token)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/")
    def index() -> Response:
        return FileResponse(PAGE / "index.html")

    @app.get("/api/pause")
    async def pause() -> None:
        """A clock for a hidden tab, whose own timers the browser slows to one a minute."""
        await asyncio.sleep(1)

    add_answering(app, find_sets)
    add_reading(app, find_sets)
    return app


def add_answering(app: FastAPI, find_sets: Callable[[], Sets]) -> None:
    """Each of these replies with the item to answer next."""

    @app.post("/api/next")
    def next_item(body: NextRequest, run: str | None = None) -> Reply:
        return page_state(find_sets(), run, body.labeller)

    @app.post("/api/answer", response_model=None)
    def answer(body: AnswerRequest, run: str | None = None) -> Reply | Response:
        run, store, name = pick(sets := find_sets(), run)
        try:
            outcome = save_answer(store, name, body)
        except ValueError as error:
            return PlainTextResponse(str(error), 422)
        return page_state(sets, run, body.labeller) | {"outcome": outcome}

    @app.post("/api/revert")
    def revert(body: RevertRequest, run: str | None = None) -> Reply:
        run, store, name = pick(sets := find_sets(), run)
        outcome = "too_late" if is_final(store, name) else store.revert(name, body.key, body.labeller, body.action)
        was_a_correction = outcome == "saved" and store.standing(name, body.key).choice is not None
        restored = review_state(store, name, body) if was_a_correction else None
        return page_state(sets, run, body.labeller) | {"outcome": outcome, "restored": restored}


def add_reading(app: FastAPI, find_sets: Callable[[], Sets]) -> None:
    @app.post("/api/progress")
    def progress(run: str | None = None) -> Reply:
        return progress_state(find_sets(), run)

    @app.post("/api/answers")
    def list_answers(run: str | None = None) -> Reply:
        run, store, name = pick(sets := find_sets(), run)
        state = progress_state(sets, run)  # first, so that the list is never older than its revision
        return state | {"answers": [asdict(excerpt) for excerpt in store.excerpts(name, EXCERPT_LENGTH)]}

    @app.post("/api/review")
    def review(body: ItemRequest, run: str | None = None) -> Reply:
        run, store, name = pick(sets := find_sets(), run)
        return progress_state(sets, run) | review_state(store, name, body)

    @app.get("/api/export")
    def download(run: str | None = None) -> Response:
        _, store, name = pick(find_sets(), run)
        answers = store.answers(name)
        headers = {"Retired-Labels": str(count_retired_labels(answers))}
        return Response(label_lines(store, name, answers), headers=headers, media_type="application/jsonl")


def listen(host: str, port: int) -> socket.socket:
    if not host:  # it would mean every address
        raise UserError(f"--host is empty. Give an address, such as {LOOPBACK}.")
    if not 0 <= port <= 65535:
        raise UserError(f"--port is {port}; it must be 0 to 65535.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        raise UserError(
            f"could not listen on {host}, port {port} ({first_line(error)}). Check --host, or try --port 0."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits for a delayed ACK
    return listener


def page_url(host: str, port: int, token: str | None = None, run: str | None = None) -> str:
    name = socket.gethostname() if host in EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    query = urlencode({key: value for key, value in (("token", token), ("run", run)) if value})
    return f"http://{name}:{port}/?{query}".removesuffix("?")


def make_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))  # that log would repeat the token
