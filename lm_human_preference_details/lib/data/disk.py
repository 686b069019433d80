"""The texts of a large source, written once to an Arrow file in the cache, which all processes then map.

`datasets.Dataset.from_generator` does the same, but a row at a time, which is too slow for BookCorpus's 74 million.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from filelock import FileLock

from lm_human_preference_details.lib.data.sources import cache_folder
from lm_human_preference_details.lib.messages import UserError, first_line, say


def place(key: object) -> Path:
    """Raise the version in the name when the same file comes to give other texts."""
    return cache_folder() / f"texts-v4-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"


@contextmanager
def alone(key: object) -> Iterator[None]:
    """One process at a time, which may enter again."""
    path = place(key)
    try:
        with FileLock(f"{path}.lock", is_singleton=True):
            yield
    except (OSError, pyarrow.ArrowTypeError) as error:
        raise UserError(f"could not store the texts in {path} ({first_line(error)}). See XDG_CACHE_HOME.") from None


def is_stored(key: object) -> bool:
    done = place(key).with_suffix(".json")
    return place(key).exists() and done.exists() and done.stat().st_size > 0


def stored(key: object, rows: Iterator[Any], describe: Callable[[Any], Any]) -> tuple[Any, Any]:
    """`rows` as the column "text" of a data set, and what `describe` said of it. Both are computed once a `key`."""
    import datasets  # slow to import, and small files do without it

    path = place(key)
    done = path.with_suffix(".json")
    schema = pyarrow.schema({"text": pyarrow.large_string()})
    with alone(key):
        if not is_stored(key):
            say(f"Storing the texts in {path}, once")
            done.unlink(missing_ok=True)
            with pyarrow.ipc.new_stream(path, schema) as writer:
                while chunk := list(islice(rows, 200_000)):
                    writer.write_table(pyarrow.table({"text": chunk}, schema))
            done.write_text(json.dumps(describe(datasets.Dataset.from_file(str(path)))))
    return datasets.Dataset.from_file(str(path)), json.loads(done.read_text())
