"""An arm as the user wrote it: a script with flags. The script is ours, a copy, or ours with an edit."""

import filecmp
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lib.ablation.mistakes import MISTAKES, with_mistake
from lib.launching.flags import Flag, read_flags, refuse_flags
from lib.launching.snapshots import SMALL_TRAINERS, Code, snapshot_copies, snapshot_edited
from lm_human_preference_details.lib.data.charsets import read_text
from lm_human_preference_details.lib.data.sources import PACKAGE
from lm_human_preference_details.lib.messages import UserError

BASE = "base"
FULL_TRAINERS = ("train_reward_accelerate.py", "train_policy_accelerate.py")
VARIANTS = Path(__file__).parents[2] / "variants"


@dataclass
class Arm:
    name: str
    copy: Path | None = None  # of a small trainer, or a folder with one or both
    diff: Path | None = None  # of the full scripts
    detail: int | None = None  # whose mistake is made in the full scripts
    flags: list[Flag] = field(default_factory=list)

    @property
    def script(self) -> str | None:
        """In words. None if it is ours, unchanged."""
        if self.detail:
            return f"ours, with the mistake of detail {self.detail}"
        if self.diff:
            return f"ours, with {self.diff.name}"
        if self.copy and self.copy.resolve() in (PACKAGE, *(PACKAGE / name for name in SMALL_TRAINERS)):
            return f"the control's own {self.copy.name}"
        return str(self.copy) if self.copy else None

    def snapshot(self, ours: Code, target: Path) -> Code:
        if self.copy:
            return snapshot_copies(ours, target, self.copy)
        if not self.diff and not self.detail:
            return ours
        code = snapshot_edited(ours, target, self.edit)
        code.is_reusable = not self.diff
        return code

    def edit(self, folder: Path) -> None:
        """`folder` holds a copy of the package."""
        if self.diff:
            apply_diff(self.diff, folder)
        if self.detail:
            files = [folder / PACKAGE.name / name for name in FULL_TRAINERS]
            sources = {str(file): file.read_text() for file in files}
            for file, source in with_mistake(self.detail, sources).items():
                Path(file).write_text(source)


def choose_arms(
    scripts: Sequence[Path], variants: Sequence[str], flag_arms: Sequence[str], details: Sequence[int]
) -> list[Arm]:
    """All but the base."""
    if unknown := set(details) - set(MISTAKES):
        raise UserError(f"there is no detail {min(unknown)}. They run from 1 to {len(MISTAKES)}.")
    arms = [Arm(diff.stem, diff=diff) for diff in map(find_diff, variants)]
    arms += [Arm(script.resolve().name if script.is_dir() else script.stem, copy=script) for script in scripts]
    arms += [read_flag_arm(text) for text in flag_arms]
    arms += [Arm(str(detail), detail=detail) for detail in details]
    check_names([BASE, *(arm.name for arm in arms)])
    return arms


def find_diff(name: str) -> Path:
    path = Path(name) if os.path.isfile(name) else VARIANTS / f"{name}.diff"
    if not path.is_file():
        shipped = ", ".join(sorted(each.stem for each in VARIANTS.glob("*.diff") if "small" not in each.stem))
        raise UserError(f"--variants {name} is no file, and none of ours: {shipped}.")
    return path


def read_flag_arm(text: str) -> Arm:
    """From 'NAME=SCRIPT --flag value ...', in which the script may be left out."""
    name, _, rest = text.partition("=")
    if os.name == "nt":
        rest = rest.replace("\\", "\\\\")  # There a backslash parts folders, and escapes nothing.
    try:
        words = shlex.split(rest)
    except ValueError:  # a quote that is not closed
        words = []
    if not words or not re.fullmatch(r"\w([\w ,.-]*\w)?", name):
        raise UserError("write each of --flag-arms as 'NAME=--flag value ...', or as 'NAME=SCRIPT --flag value ...'.")
    arm = Arm(name)
    if not words[0].startswith("--"):
        script = Path(words.pop(0)).expanduser()
        if script.suffix in (".diff", ".patch"):
            arm.diff = find_diff(str(script))
        else:
            arm.copy = script
    arm.flags = read_flags(words)
    refuse_flags(arm.flags, ["preset", "seed", "run_dir"], "All arms share the preset, --seeds and --output.")
    return arm


def check_names(names: list[str]) -> None:
    if len({name.lower() for name in names}) < len(names):  # To a Mac or Windows, Idea and idea are one folder.
        raise UserError(f"two arms have the same name, among {', '.join(names)}.")


def apply_diff(diff: Path, folder: Path) -> None:
    # Inside a checkout, git would look for the files from the checkout's top, and skip them without a word.
    environment = os.environ | {"GIT_CEILING_DIRECTORIES": str(folder.resolve().parent)}
    done = subprocess.run(
        ["git", "apply", "--ignore-whitespace"],
        input=with_our_paths(read_text(diff)).encode(),
        cwd=folder,
        env=environment,
        capture_output=True,
    )
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())
        raise UserError(
            f"{diff} does not apply ({reason}). Make it with `git diff {PACKAGE.name}` or `diff -u OURS YOURS`, "
            "and undo the edit in your checkout."
        )
    if changed_files(PACKAGE.parent, folder) <= {*SMALL_TRAINERS, "train_both.py"}:
        raise UserError(f"{diff} changes nothing in the full scripts. For a small one, see --scripts.")


def with_our_paths(diff: str) -> str:
    """`diff -u` names two files that may lie anywhere. The one that is the package's is the one to change."""

    def header(match: re.Match[str]) -> str:
        for path in map(Path, match.groups()):
            inner = path.as_posix().rpartition(f"{PACKAGE.name}/")[2] if PACKAGE.name in path.parts else path.name
            if (PACKAGE / inner).is_file():
                return f"--- a/{PACKAGE.name}/{inner}\n+++ b/{PACKAGE.name}/{inner}"
        return match[0]

    if re.search("^diff --git ", diff, re.M):
        return diff
    return re.sub(r'^--- "?([^\t\n"]+).*\n\+\+\+ "?([^\t\n"]+).*', header, diff, flags=re.M)


def changed_files(before: Path, after: Path) -> set[str]:
    """The files that are new or different, in the second of two folders that each hold the package."""
    package = after / PACKAGE.name
    files = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    names = [path.relative_to(package).as_posix() for path in files]
    _, different, new = filecmp.cmpfiles(before / PACKAGE.name, package, names, shallow=False)
    return {*different, *new}
