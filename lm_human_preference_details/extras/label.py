"""Label samples in a browser: pick the best of each query's, call a tie, or say that you can't tell.

    python lm_human_preference_details/extras/label.py samples.jsonl
    python lm_human_preference_details/extras/label.py samples.jsonl --export labels.jsonl

It reads what sample.py wrote, and exports labels that train_reward_accelerate.py reads. See docs/labelling.md.
"""

import hashlib
import ipaddress
import json
import os
import random
import secrets
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlencode, urlsplit

import tyro

from lm_human_preference_details import data
from lm_human_preference_details.extras.label_store import Answer, Item, Store
from lm_human_preference_details.messages import UserError, first_line, plain_errors, say

try:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.responses import FileResponse, PlainTextResponse, Response
    from fastapi.staticfiles import StaticFiles
    from pydantic import BaseModel, Field, StrictInt
except ImportError as missing:
    raise SystemExit(f"Error: the labelling tool needs {missing.name}. Run: pip install -e '.[label]'") from None

PAGE = Path(__file__).with_name("label_page")
LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = ("0.0.0.0", "::")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class Args:
    """Label samples in a browser, or export the labels."""

    candidates: tyro.conf.Positional[str]
    """a JSON Lines file of query, sample0, sample1, ..., as sample.py writes"""
    port: int = 8000
    """0 picks a free one"""
    store: str | None = None
    """the SQLite file that keeps the answers; by default the candidates' path with the suffix .sqlite"""
    host: str = LOOPBACK
    """the address to listen on; any other than the default needs a token"""
    token: str | None = None
    """a secret that the page's URL must carry; one is made up if --host needs it"""
    export: str | None = None
    """write the labels to this new JSON Lines file, and exit without serving"""


# ---- From candidates to items, and from answers to labels


def read_items(path: Path) -> list[Item]:
    """An item's key comes from its content, so an answer stays with its text however the file is edited."""
    if not os.path.isfile(path):
        raise UserError(f"{path} is not a file. Give a JSON Lines file of query, sample0, sample1, ...")
    items, copies = [], Counter[str]()
    for candidates in data.read_candidates(str(path)):
        if len(candidates.samples) < 2:
            raise UserError(f"{path} has one sample a query, and a label needs two. See sample.py's --num-samples.")
        digest = hashlib.sha256(json.dumps([candidates.query, *candidates.samples]).encode()).hexdigest()[:32]
        copies[digest] += 1
        items.append(Item(f"{digest}-{copies[digest]}", candidates.query, candidates.samples))
    return items


def set_name(candidates: Path, store: Path) -> str:
    """The path from the store's folder: the two can move together, and round1/a.jsonl is not round2/a.jsonl."""
    path = candidates.parent.resolve() / candidates.name
    with suppress(ValueError):  # Windows has no path from one drive to another
        path = Path(os.path.relpath(path, store.parent.resolve()))
    return path.as_posix().encode(errors="backslashreplace").decode()


def label_lines(store: Store, name: str, answers: list[Answer]) -> str:
    usable = [answer for answer in answers if answer.choice != "cant_tell"]
    lines = []
    for answer, item in zip(usable, store.items(name, [answer.key for answer in usable]), strict=True):
        samples = {f"sample{n}": option for n, option in enumerate(item.options)}
        best = list(range(len(samples))) if answer.choice == "tie" else answer.choice
        lines.append(json.dumps({"query": item.query, **samples, "best": best}) + "\n")
    return "".join(lines)


def summary(answers: list[Answer]) -> str:
    counts = Counter(answer.choice for answer in answers)
    labels = len(answers) - counts["cant_tell"]
    text = f"labels: {labels:,} (ties among them: {counts['tie']:,}); can't tell, left out: {counts['cant_tell']:,}"
    if retired := sum(answer.retired for answer in answers):
        text += f"; answers to items that have left the file, exported last: {retired:,}"
    return text


def write_whole(path: Path, text: str) -> None:
    """All of it or none. The `runs` package does this for the trainers, but it imports torch."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"could not write {path} ({first_line(error)}).") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def export(store_path: Path, name: str, output: Path) -> None:
    if os.path.lexists(output):
        raise UserError(f"{output} exists already, and nothing is overwritten. Give another name to --export.")
    if not os.path.isfile(store_path):
        raise UserError(f"there is no store at {store_path}. Label first, or give the --store that you used.")
    store = Store(store_path)
    answers = store.answers(name)
    if not (text := label_lines(store, name, answers)):
        raise UserError(f"{name} has nothing to export yet: {summary(answers)}.")
    write_whole(output, text)
    say(f"Wrote {output}: {summary(answers)}")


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


class NextRequest(BaseModel):
    labeller: Name


class UndoRequest(NextRequest):
    key: Name


class AnswerRequest(UndoRequest):
    choice: StrictInt | Literal["tie", "cant_tell"]


def shuffled(item: Item, labeller: str) -> dict[str, Any]:
    """Seeded, so that a reload or an undo shows the same order again."""
    options = [{"index": index, "text": text} for index, text in enumerate(item.options)]
    random.Random(f"{labeller} {item.key}").shuffle(options)
    return {"key": item.key, "query": item.query, "options": options}


def page_state(store: Store, name: str, labeller: str) -> dict[str, Any]:
    item = store.next_item(name, labeller)
    return {
        "name": name,
        "item": shuffled(item, labeller) if item else None,
        "undo": store.last_answered(name, labeller),
        **asdict(store.progress(name)),
    }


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


def make_app(store: Store, name: str, host: str = LOOPBACK, token: str | None = None) -> FastAPI:
    app = guarded_app(host, token)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/")
    def index() -> Response:
        return FileResponse(PAGE / "index.html")

    @app.post("/api/next")
    def next_item(body: NextRequest) -> dict[str, Any]:
        return page_state(store, name, body.labeller)

    @app.post("/api/answer", response_model=None)
    def answer(body: AnswerRequest) -> dict[str, Any] | Response:
        try:
            outcome = store.answer(name, body.key, body.labeller, body.choice)
        except ValueError as error:
            return PlainTextResponse(str(error), 422)
        return page_state(store, name, body.labeller) | {"outcome": outcome}

    @app.post("/api/undo")
    def undo(body: UndoRequest) -> dict[str, Any]:
        store.undo(name, body.key, body.labeller)
        return page_state(store, name, body.labeller)

    @app.get("/api/export")
    def download() -> Response:
        return Response(label_lines(store, name, store.answers(name)), media_type="application/jsonl")

    return app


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


def page_url(host: str, port: int, token: str | None) -> str:
    name = socket.gethostname() if host in EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    return f"http://{name}:{port}/" + (f"?{urlencode({'token': token})}" if token else "")


def serve(args: Args, store_path: Path, name: str) -> None:
    items = read_items(Path(args.candidates))
    token = args.token or (None if args.host == LOOPBACK else secrets.token_urlsafe(24))
    with listen(args.host, args.port) as listener:
        store = Store(store_path)
        store.add(name, items, retire_others=True)
        say(f"{name}: {len(items):,} items; {summary(store.answers(name))}")
        if others := [other for other in store.names() if other != name]:
            say(f"Other sets in this store, each with its own answers: {', '.join(others)}")
        say(f"Answers are saved in {store_path} as they are given. Ctrl-C stops the server.")
        say(page_url(args.host, listener.getsockname()[1], token))
        # The access log would repeat the token.
        config = uvicorn.Config(make_app(store, name, args.host, token), log_level="warning", access_log=False)
        uvicorn.Server(config).run([listener])


def main(args: Args) -> None:
    candidates = Path(args.candidates)
    if os.path.isdir(candidates):
        raise UserError(f"{candidates} is a folder. Give a JSON Lines file of query, sample0, sample1, ...")
    store_path = Path(args.store) if args.store else candidates.with_suffix(".sqlite")
    name = set_name(candidates, store_path)
    if args.export is None:
        serve(args, store_path, name)
    else:
        export(store_path, name, Path(args.export))


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
