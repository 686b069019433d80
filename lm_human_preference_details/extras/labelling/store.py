"""The labelling tool's SQLite file: named sets of items to compare, and people's answers.

Every call is one transaction on a connection of its own, so threads and processes can share a store, and what a call
wrote is on disk when it returns. docs/labelling.md describes the format.
"""

import json
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lm_human_preference_details.lib.messages import UserError, brief, first_line

APPLICATION_ID = int.from_bytes(b"LMHP")  # tells a store from any other SQLite file
VERSION = 1
LEASE_SECONDS = 600
STORE_IN_A_RUN, CLIPS = "gym/labels.sqlite", "clips/"  # train_gym.py's store, and its set: no file has that name

# Times are Unix times. Each `details` is a JSON object, where a feature can keep what has no column.
SCHEMA = """
CREATE TABLE sets (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    created REAL NOT NULL,
    details TEXT NOT NULL DEFAULT '{}'
);
CREATE TABLE items (
    id INTEGER PRIMARY KEY,
    set_id INTEGER NOT NULL REFERENCES sets,
    key TEXT NOT NULL,
    position INTEGER,  -- NULL once retired
    query TEXT NOT NULL,
    created REAL NOT NULL,
    details TEXT NOT NULL DEFAULT '{}',
    UNIQUE (set_id, key)
);
CREATE INDEX items_in_order ON items (set_id, position);
CREATE TABLE options (
    item_id INTEGER NOT NULL REFERENCES items,
    position INTEGER NOT NULL,
    media_type TEXT,  -- NULL for text
    content BLOB NOT NULL,
    PRIMARY KEY (item_id, position),
    CHECK (typeof(content) = CASE WHEN media_type IS NULL THEN 'text' ELSE 'blob' END)
);
CREATE TABLE answers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    item_id INTEGER NOT NULL REFERENCES items,
    labeller TEXT NOT NULL,
    verdict TEXT NOT NULL,
    best INTEGER,
    created REAL NOT NULL,
    withdrawn REAL,
    details TEXT NOT NULL DEFAULT '{}',
    CHECK ((verdict = 'best') = (best IS NOT NULL)),
    FOREIGN KEY (item_id, best) REFERENCES options
);
CREATE UNIQUE INDEX one_answer_an_item ON answers (item_id) WHERE withdrawn IS NULL;
CREATE TABLE leases (
    set_id INTEGER NOT NULL REFERENCES sets,
    labeller TEXT NOT NULL,
    item_id INTEGER NOT NULL REFERENCES items,
    expires REAL NOT NULL,
    PRIMARY KEY (set_id, labeller)
);
CREATE INDEX leases_of_item ON leases (item_id)
"""
ITEMS_WITH_ANSWERS = "items LEFT JOIN answers ON answers.item_id = items.id AND withdrawn IS NULL"
PLACE_TO_CUT = re.compile(r"[\w\s!-~]")  # before a letter, a digit, a space or ASCII: none of those continues an emoji

Choice = int | Literal["tie", "cant_tell"]  # an int is the index of the best option
Outcome = Literal["saved", "taken", "outdated", "replaced", "changed", "unknown"]


@dataclass
class Media:
    media_type: str  # such as "image/gif"
    content: bytes


@dataclass
class Item:
    key: str  # its name within the set
    query: str
    options: Sequence[str | Media]
    # Whether its texts join their query as they are, or were typed without the space. None if that is not recorded.
    has_exact_spaces: bool | None = field(default=None, compare=False)


@dataclass
class Answer:
    key: str
    labeller: str
    choice: Choice
    retired: bool = False


@dataclass
class AnswerRow:
    id: int
    labeller: str
    choice: Choice
    stands: bool
    action: str | None  # the labeller's own name for giving it
    replaces: int | None  # the id of the answer that stood before


@dataclass
class Excerpt:
    """A line in the list of answers."""

    key: str
    number: int | None  # the item's place in its set, from 1; None once retired
    query: str  # its end
    choice: Choice
    text: str | None  # the start of the best option, if there is one and it is text


@dataclass
class Standing:
    number: int | None  # as in an Excerpt
    choice: Choice | None


@dataclass
class Progress:
    answered: int
    total: int

    @property
    def left(self) -> int:
        return self.total - self.answered


class Store:
    def __init__(self, path: str | Path) -> None:
        """Open the store, making it if the file is missing or empty. Any other file is left as it is."""
        self.path = Path(path)
        with self.transaction(create=True) as db:
            is_new = is_blank(db) and self.path.stat().st_size == 0  # SQLite calls a file of one byte blank too
        with self.transaction(write=is_new) as db:
            if is_new and is_blank(db):  # another process may have been quicker
                create_tables(db)
            self.check_format(db)

    @contextmanager
    def transaction(self, write: bool = False, create: bool = False) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=10, isolation_level=None)) as db:
                db.execute("PRAGMA foreign_keys = ON")
                db.execute("PRAGMA synchronous = EXTRA")  # FULL leaves the journal's removal, the commit, unsynced
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                db.execute("COMMIT")
        except sqlite3.Error as error:
            raise UserError(f"could not use {self.path} as a label store ({first_line(error)}).") from None

    def check_format(self, db: sqlite3.Connection) -> None:
        if value(db, "PRAGMA application_id") != APPLICATION_ID:
            raise UserError(f"{self.path} is not a label store. Nothing was changed: give another --store.")
        if (version := value(db, "PRAGMA user_version")) != VERSION:
            raise UserError(
                f"{self.path} is a label store of version {version}, and this release reads version {VERSION}. "
                "Nothing was changed: upgrade the package, or give another --store."
            )

    def names(self) -> list[str]:
        with self.transaction() as db:
            return [name for (name,) in db.execute("SELECT name FROM sets ORDER BY id")]

    def add(self, name: str, items: Sequence[Item], retire_others: bool = False) -> None:
        """Append items to a set, which is made if it is new. An item that is there already keeps its answer.

        With `retire_others` the set becomes these items in this order. The others are kept, but no longer asked.
        """
        with self.transaction(write=True) as db:
            db.execute("INSERT OR IGNORE INTO sets (name, created) VALUES (?, ?)", (name, time.time()))
            set_id = find_set(db, name)
            if retire_others:
                db.execute("UPDATE items SET position = NULL WHERE set_id = ?", (set_id,))
            end = value(db, "SELECT coalesce(max(position) + 1, 0) FROM items WHERE set_id = ?", set_id)
            for position, item in enumerate(items, end):
                item_id = find_item(db, set_id, item.key)
                if item_id is None:
                    item_id = insert_item(db, set_id, item)
                elif not same_content(read_item(db, item_id), item):
                    raise UserError(f"the set {name} has another item with the key {brief(item.key)}.")
                db.execute("UPDATE items SET position = ? WHERE id = ? AND position IS NULL", (position, item_id))
                if item.has_exact_spaces is not None:
                    sql = "UPDATE items SET details = json_set(details, '$.exact_spaces', json(?)) WHERE id = ?"
                    db.execute(sql, (json.dumps(item.has_exact_spaces), item_id))
            self.check_option_counts(db, name)

    def check_option_counts(self, db: sqlite3.Connection, name: str) -> None:
        """The reward trainer reads labels of one size."""
        sql = "SELECT DISTINCT (SELECT count(*) FROM options WHERE item_id = items.id) FROM items WHERE set_id = ?"
        counts = sorted(count for (count,) in db.execute(sql, (find_set(db, name),)))
        if len(counts) > 1 or min(counts, default=2) < 2:
            raise UserError(
                f"the set {name} in {self.path} would have items of {' and '.join(map(str, counts))} options, and "
                "all need the same number, 2 or more. Nothing was changed: use another name, or another --store."
            )

    def items(self, name: str, keys: Sequence[str]) -> list[Item]:
        with self.transaction() as db:
            set_id = find_set(db, name)
            ids = [find_item(db, set_id, key) for key in keys]
            if None in ids:
                raise UserError(f"the set {name} has no item with the key {brief(keys[ids.index(None)])}.")
            return [read_item(db, item_id) for item_id in ids if item_id is not None]

    def answers(self, name: str) -> list[Answer]:
        """The answers that stand, in the set's order, those to retired items last. It reads no clips: poll it."""
        with self.transaction() as db:
            rows = db.execute(
                f"""SELECT key, labeller, coalesce(best, verdict), position FROM {ITEMS_WITH_ANSWERS}
                WHERE set_id = ? AND verdict IS NOT NULL ORDER BY position IS NULL, position, items.id""",
                (find_set(db, name),),
            )
            return [Answer(key, labeller, choice, position is None) for key, labeller, choice, position in rows]

    def excerpts(self, name: str, length: int) -> list[Excerpt]:
        """The same answers, each with about `length` characters of its query and of its best option."""
        with self.transaction() as db:
            rows = db.execute(
                f"""SELECT key, items.position + 1, query, coalesce(best, verdict), content FROM {ITEMS_WITH_ANSWERS}
                LEFT JOIN options ON options.item_id = items.id AND options.position = best AND media_type IS NULL
                WHERE set_id = ? AND verdict IS NOT NULL
                ORDER BY items.position IS NULL, items.position, items.id""",
                (find_set(db, name),),
            )
            return [
                Excerpt(key, number, end_of(query, length), choice, text and start_of(text, length))
                for key, number, query, choice, text in rows
            ]

    def revision(self, name: str) -> str:
        """A short text that changes whenever the list of answers does, and is cheap enough to poll."""
        sql = f"SELECT answers.id, position FROM {ITEMS_WITH_ANSWERS} WHERE set_id = ? AND verdict IS NOT NULL"
        with self.transaction() as db:
            return str(hash(frozenset(db.execute(sql, (find_set(db, name),)))))

    def standing(self, name: str, key: str) -> Standing:
        sql = f"SELECT position + 1, coalesce(best, verdict) FROM {ITEMS_WITH_ANSWERS} WHERE set_id = ? AND key = ?"
        with self.transaction() as db:
            return Standing(*db.execute(sql, (find_set(db, name), key)).fetchone())

    def progress(self, name: str) -> Progress:
        sql = f"SELECT count(verdict), count(*) FROM {ITEMS_WITH_ANSWERS} WHERE set_id = ? AND position IS NOT NULL"
        with self.transaction() as db:
            return Progress(*db.execute(sql, (find_set(db, name),)).fetchone())

    def next_item(self, name: str, labeller: str) -> Item | None:
        """Lease an unanswered item: the labeller's own, or else the first free one.

        When only other people's are left it shares one of those, so that a closed tab keeps nobody waiting.
        """
        with self.transaction(write=True) as db:
            set_id = find_set(db, name)
            db.execute("DELETE FROM leases WHERE expires < ? AND labeller != ?", (time.time(), labeller))
            sql = f"""SELECT items.id FROM {ITEMS_WITH_ANSWERS} LEFT JOIN leases ON leases.item_id = items.id
                WHERE items.set_id = ? AND position IS NOT NULL AND verdict IS NULL
                ORDER BY leases.labeller IS ? DESC, coalesce(expires, 0), position LIMIT 1"""
            if (item_id := value(db, sql, set_id, labeller)) is None:
                return None
            lease(db, set_id, labeller, item_id)
            return read_item(db, item_id)

    def answer(
        self,
        name: str,
        key: str,
        labeller: str,
        choice: Choice,
        replaces: Choice | None = None,
        action: str | None = None,
    ) -> Outcome:
        """Save a choice, if the item's answer is still the one that the labeller saw: `replaces`, or else none.

        `action` is a name for this call, by which `revert` can reverse it. Sending one twice is harmless.
        """
        with self.transaction(write=True) as db:
            if (item_id := find_item(db, find_set(db, name), key)) is None:
                return "unknown"
            count = value(db, "SELECT count(*) FROM options WHERE item_id = ?", item_id)
            if choice not in (*range(count), "tie", "cant_tell"):
                raise ValueError(f"the choice is {brief(choice)}; it must be 0 to {count - 1}, tie or cant_tell.")
            rows = answer_rows(db, item_id)
            standing = next((row for row in rows if row.stands), None)
            if action and any((row.labeller, row.action, row.choice) == (labeller, action, choice) for row in rows):
                return "saved" if standing and standing.choice == choice else "replaced"
            if standing and not action and standing.labeller == labeller and standing.choice == choice:
                return "saved"
            if replaces != (standing.choice if standing else None):
                return "taken" if replaces is None else "outdated"
            withdraw(db, item_id)
            verdict, best = (choice, None) if isinstance(choice, str) else ("best", int(choice))
            details = {"action": action, "replaces": standing.id if standing else None}
            db.execute(
                "INSERT INTO answers (item_id, labeller, verdict, best, created, details) VALUES (?, ?, ?, ?, ?, ?)",
                (item_id, labeller, verdict, best, time.time(), json.dumps(details)),
            )
            return "saved"

    def revert(self, name: str, key: str, labeller: str, action: str) -> Outcome:
        """Put an item back as it was before that action, unless it has been changed since. It can be retried."""
        with self.transaction(write=True) as db:
            set_id = find_set(db, name)
            if (item_id := find_item(db, set_id, key)) is None:
                return "unknown"
            rows = answer_rows(db, item_id)
            given = next((row for row in rows if (row.labeller, row.action) == (labeller, action)), None)
            if given is None:
                return "unknown"
            in_force = answers_in_force(rows)
            if given.id not in in_force:
                is_undone = given.replaces in in_force if given.replaces else not in_force
                return "saved" if is_undone else "changed"
            withdraw(db, item_id)
            if given.replaces is None:
                lease(db, set_id, labeller, item_id)
            else:
                db.execute("UPDATE answers SET withdrawn = NULL WHERE id = ?", (given.replaces,))
            return "saved"


def start_of(text: str, length: int) -> str:
    cut = PLACE_TO_CUT.search(text, length)
    return text[: cut.start()] + "…" if cut else text


def end_of(text: str, length: int) -> str:
    start = max(0, len(text) - length)
    while start and not PLACE_TO_CUT.match(text, start):
        start -= 1
    return "…" + text[start:] if start else text


def value(db: sqlite3.Connection, sql: str, *parameters: object) -> Any:
    """The first value that a query finds, or None."""
    row = db.execute(sql, parameters).fetchone()
    return row[0] if row else None


def is_blank(db: sqlite3.Connection) -> bool:
    return value(db, "SELECT count(*) FROM sqlite_master") == 0


def create_tables(db: sqlite3.Connection) -> None:
    for statement in SCHEMA.split(";"):  # executescript would end the transaction
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {VERSION}")


def find_set(db: sqlite3.Connection, name: str) -> int:
    if (set_id := value(db, "SELECT id FROM sets WHERE name = ?", name)) is None:
        names = [name for (name,) in db.execute("SELECT name FROM sets ORDER BY id")]
        raise UserError(f"the store has no set named {name}. It has {brief(names, 300)}.")
    return set_id


def find_item(db: sqlite3.Connection, set_id: int, key: str) -> int | None:
    return value(db, "SELECT id FROM items WHERE set_id = ? AND key = ?", set_id, key)


def insert_item(db: sqlite3.Connection, set_id: int, item: Item) -> int:
    db.execute(
        "INSERT INTO items (set_id, key, query, created) VALUES (?, ?, ?, ?)",
        (set_id, item.key, item.query, time.time()),
    )
    item_id = value(db, "SELECT last_insert_rowid()")
    for position, option in enumerate(item.options):
        stored = (option.media_type, option.content) if isinstance(option, Media) else (None, option)
        db.execute("INSERT INTO options VALUES (?, ?, ?, ?)", (item_id, position, *stored))
    return item_id


def read_item(db: sqlite3.Connection, item_id: int) -> Item:
    key, query, details = db.execute("SELECT key, query, details FROM items WHERE id = ?", (item_id,)).fetchone()
    rows = db.execute("SELECT media_type, content FROM options WHERE item_id = ? ORDER BY position", (item_id,))
    options = [content if media_type is None else Media(media_type, content) for media_type, content in rows]
    return Item(key, query, options, json.loads(details).get("exact_spaces"))


def same_content(first: Item, second: Item) -> bool:
    return (first.query, *first.options) == (second.query, *second.options)


def lease(db: sqlite3.Connection, set_id: int, labeller: str, item_id: int) -> None:
    expires = time.time() + LEASE_SECONDS
    db.execute("INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?)", (set_id, labeller, item_id, expires))


def answer_rows(db: sqlite3.Connection, item_id: int) -> list[AnswerRow]:
    """Every answer that an item has had, the latest first."""
    sql = """SELECT id, labeller, coalesce(best, verdict), withdrawn, details FROM answers
        WHERE item_id = ? ORDER BY id DESC"""
    rows = []
    for row_id, labeller, choice, withdrawn, text in db.execute(sql, (item_id,)):
        details = json.loads(text)
        action, replaces = details.get("action"), details.get("replaces")
        rows.append(AnswerRow(row_id, labeller, choice, withdrawn is None, action, replaces))
    return rows


def answers_in_force(rows: list[AnswerRow]) -> list[int]:
    """The ids of the answer that stands, and of those before it that it has merely kept."""
    by_id: dict[int | None, AnswerRow] = {row.id: row for row in rows}
    ids = []
    row = next((row for row in rows if row.stands), None)
    while row:
        ids.append(row.id)
        before = by_id.get(row.replaces)
        row = before if before and before.choice == row.choice else None
    return ids


def withdraw(db: sqlite3.Connection, item_id: int) -> None:
    db.execute("UPDATE answers SET withdrawn = ? WHERE item_id = ? AND withdrawn IS NULL", (time.time(), item_id))
