"""Copies of the code as it was when the command began. Every run trains from one, so the user may go on editing."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from lib import CHECKOUT
from lib.launching.contents import content_of, hash_of
from lm_human_preference_details.lib.data.sources import PACKAGE
from lm_human_preference_details.lib.messages import UserError

SNAPSHOTS = ".snapshots"  # the folder for them, inside a command's output
SMALL_TRAINERS = ("train_reward.py", "train_policy.py")


@dataclass
class Code:
    """All the code of one arm. The defaults are the checkout itself, which only a dry run uses."""

    package: str = str(CHECKOUT)  # the folder from which our package is imported
    copies: list[str] = field(default_factory=list)  # a user's small trainers, which take the places of ours
    helpers: str | None = None  # the folder of a single file, if its neighbours could not be linked
    content: str = ""
    is_reusable: bool = True  # its runs may serve again: ours always, and a user's in an interrupted command

    def environment(self) -> dict[str, str]:
        """For a process that runs this code."""
        folders = [self.package, self.helpers, os.getenv("PYTHONPATH")]
        return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def snapshot_package(target: Path) -> Code:
    shutil.copytree(PACKAGE, target / PACKAGE.name, ignore=left_out)
    return Code(package=str(target), content=content_of(target))


def snapshot_edited(ours: Code, target: Path, edit: Callable[[Path], None]) -> Code:
    """A second copy of the package, which `edit` then changes."""
    shutil.copytree(ours.package, target, ignore=left_out)
    edit(target)
    return Code(package=str(target), content=content_of(target))


def snapshot_copies(ours: Code, target: Path, source: Path) -> Code:
    """`source` is a user's copy of a small trainer, or a folder with one or both."""
    names = [file.name for file in copies_in(source)]
    if source.is_dir():
        shutil.copytree(source, target, ignore=left_out)
    else:
        if source.stem in sys.stdlib_module_names:  # As copy.py, it would hide Python's own module from itself.
            names = [f"my_{source.name}"]
        target.mkdir(parents=True)
        shutil.copy(source, target / names[0])
    code = replace(
        ours,
        copies=[str(target / name) for name in names],
        content=hash_of([ours.content, content_of(target)]),
        is_reusable=False,
    )
    if source.is_file():
        try:
            link_neighbours(source.resolve(), target)
        except OSError:  # Windows may not allow links.
            code.helpers = str(source.resolve().parent)
    return code


def copies_in(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise UserError(f"{source}: no such file.")
    files = [source / name for name in SMALL_TRAINERS if (source / name).exists()]
    if not files:
        raise UserError(f"{source} holds neither train_reward.py nor train_policy.py.")
    return files


def link_neighbours(file: Path, target: Path) -> None:
    """By these links, a single file finds the modules and the data that lie beside it."""
    folder = file.parent
    names = os.listdir(folder)
    skipped = {file.name, PACKAGE.name, *left_out(str(folder), names), *os.listdir(target)}
    for name in set(names) - skipped:
        neighbour = folder / name
        if not target.is_relative_to(neighbour):
            (target / name).symlink_to(neighbour, target_is_directory=neighbour.is_dir())


def left_out(folder: str, names: list[str]) -> list[str]:
    """What a snapshot does not hold: runs, and whatever is not the user's work."""

    def is_left_out(path: Path) -> bool:
        is_output = (path / SNAPSHOTS).exists() and not any((path / name).exists() for name in SMALL_TRAINERS)
        is_stage = (path / "config.json").exists() and (path / "metrics.jsonl").exists()
        is_environment = (path / "pyvenv.cfg").exists()
        is_chore = path.name in ("__pycache__", ".git", ".lock", SNAPSHOTS)
        return is_output or is_stage or is_environment or is_chore or not path.exists()

    return [name for name in names if is_left_out(Path(folder, name))]
