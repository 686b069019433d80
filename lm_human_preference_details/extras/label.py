"""Label samples in a browser: pick the best of each query's, call a tie, or say that you can't tell.

    python lm_human_preference_details/extras/label.py samples.jsonl
    python lm_human_preference_details/extras/label.py samples.jsonl --export labels.jsonl
    python lm_human_preference_details/extras/label.py runs        # the clips of train_gym.py's runs

It reads what sample.py wrote, and exports labels that train_reward_accelerate.py reads. See docs/labelling.md.
"""

import hashlib
import json
import os
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tyro

from lm_human_preference_details.extras.labelling import server
from lm_human_preference_details.extras.labelling.store import Answer, Item, Store
from lm_human_preference_details.extras.lib.candidates import read_candidates
from lm_human_preference_details.lib.data.spacing import Unspaced
from lm_human_preference_details.lib.messages import UserError, first_line, plain_errors, say


@dataclass
class Args:
    """Label samples in a browser, or export the labels."""

    candidates: tyro.conf.Positional[str]
    """a JSON Lines file of query, sample0, sample1, ..., as sample.py writes; or a folder of train_gym.py's runs"""
    port: int = 8000
    """0 picks a free one"""
    store: str | None = None
    """the SQLite file that keeps the answers; by default the candidates' path with the suffix .sqlite"""
    host: str = server.LOOPBACK
    """the address to listen on; any other than the default needs a token"""
    token: str | None = None
    """a secret that the page's URL must carry; one is made up if --host needs it"""
    export: str | None = None
    """write the labels to this new JSON Lines file, and exit without serving"""
    rename_fields: tuple[str, ...] = ()
    """OLD=NEW ...: read a file's field OLD as our NEW"""


# ---- From candidates to items, and from answers to labels


def read_items(path: Path, rename: Sequence[str] = ()) -> list[Item]:
    """An item's key comes from its content, so an answer stays with its text however the file is edited."""
    if not os.path.isfile(path):
        raise UserError(f"{path} is not a file. Give a JSON Lines file of query, sample0, sample1, ...")
    items, copies = [], Counter[str]()
    for candidates in read_candidates(str(path), rename):
        if len(candidates.samples) < 2:
            raise UserError(f"{path} has one sample a query, and a label needs two. See sample.py's --num-samples.")
        digest = hashlib.sha256(json.dumps([candidates.query, *candidates.samples]).encode()).hexdigest()[:32]
        copies[digest] += 1
        is_exact = not any(isinstance(sample, Unspaced) for sample in candidates.samples)
        items.append(Item(f"{digest}-{copies[digest]}", candidates.query, candidates.samples, is_exact))
    return items


def set_name(candidates: Path, store: Path) -> str:
    """The path from the store's folder: the two can move together, and round1/a.jsonl is not round2/a.jsonl."""
    path = candidates.parent.resolve() / candidates.name
    with suppress(ValueError):  # Windows has no path from one drive to another
        path = Path(os.path.relpath(path, store.parent.resolve()))
    return server.printable_name(path.as_posix())


def summary(answers: list[Answer]) -> str:
    counts = Counter(answer.choice for answer in answers)
    labels = len(answers) - counts["cant_tell"]
    text = f"labels: {labels:,} (ties among them: {counts['tie']:,}); can't tell, left out: {counts['cant_tell']:,}"
    if retired := server.count_retired_labels(answers):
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


def export(store_path: Path, name: str, output: Path, in_file: Sequence[Item]) -> None:
    if os.path.lexists(output):
        raise UserError(f"{output} exists already, and nothing is overwritten. Give another name to --export.")
    if not os.path.isfile(store_path):
        raise UserError(f"there is no store at {store_path}. Label first, or give the --store that you used.")
    store = Store(store_path)
    answers = store.answers(name)
    if not (text := server.label_lines(store, name, answers, in_file)):
        raise UserError(f"{name} has nothing to export yet: {summary(answers)}.")
    write_whole(output, text)
    say(f"Wrote {output}: {summary(answers)}")


# ---- Serving


def open_candidates(candidates: Path, store_path: Path, rename: Sequence[str] = ()) -> server.Sets:
    items, name = read_items(candidates, rename), set_name(candidates, store_path)
    store = Store(store_path)
    store.add(name, items, retire_others=True)
    say(f"{name}: {len(items):,} items; {summary(store.answers(name))}")
    if others := [other for other in store.names() if other != name]:
        say(f"Other sets in this store, each with its own answers: {', '.join(others)}")
    say(f"Answers are saved in {store_path} as they are given. Ctrl-C stops the server.")
    return {name: (store, name)}


def open_runs(folder: Path) -> Callable[[], server.Sets]:
    if not (found := server.runs_in(folder)):
        raise UserError(
            f"{folder} is a folder, with no readable run of train_gym.py --labeler human. "
            "Give one that has, or a JSON Lines file of query, sample0, sample1, ..."
        )
    say(f"Runs: {', '.join(found)}. Answers are saved in each run's folder. Ctrl-C stops the server.")
    return lambda: server.runs_in(folder)


def main(args: Args) -> None:
    path = Path(args.candidates)
    if os.path.isdir(path) and (args.store or args.export is not None):
        raise UserError(f"{path} is a folder. --store and --export are for a file of candidates.")
    store_path = Path(args.store) if args.store else path.parent / f"{path.stem}.sqlite"
    if args.export is not None:
        in_file = []
        with suppress(UserError):  # The store is enough, so the file may have gone.
            in_file = read_items(path, args.rename_fields)
        export(store_path, set_name(path, store_path), Path(args.export), in_file)
        return
    token = args.token or (None if args.host == server.LOOPBACK else secrets.token_urlsafe(24))
    with server.listen(args.host, args.port) as listener:
        if os.path.isdir(path):
            app = server.make_app(open_runs(path.resolve()), args.host, token)
        else:
            sets = open_candidates(path, store_path, args.rename_fields)
            app = server.make_app(lambda: sets, args.host, token)
        say(server.page_url(args.host, listener.getsockname()[1], token))
        server.make_server(app).run([listener])


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
