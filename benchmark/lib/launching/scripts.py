"""Running a small trainer, or a user's copy of one, inside this process, as check.py and exact.py do."""

import importlib.util
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import datasets

from lm_human_preference_details.lib.messages import UserError


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Within it, `datasets` leaves nothing in the user's cache, and reports to no server."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(datasets.config, HF_DATASETS_CACHE=folder, HF_UPDATE_DOWNLOAD_COUNTS=False),
    ):
        yield Path(folder)


def import_script(file: Path) -> ModuleType:
    if not file.is_file():
        raise UserError(f"{file}: no such file.")
    loader = SourceFileLoader("copied_trainer", str(file.resolve()))
    spec: Any = importlib.util.spec_from_loader(loader.name, loader)
    script = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.resolve().parent))  # it may import files that lie beside it
    try:
        exec(loader.source_to_code(file.read_bytes(), loader.path), vars(script))  # never a stale .pyc
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} does not run:\n{''.join(traceback.format_exception(error, limit=-1))}") from None
    if not all(hasattr(script, name) for name in ("Args", "train")):
        raise UserError(f"{file} is no trainer: it needs `Args` and `train`.")
    return script
