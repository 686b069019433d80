"""A command's output folder: who may write there, and what becomes of a command that is interrupted."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from lib.launching.contents import hash_of
from lib.launching.runs import Run, seconds_trained
from lib.launching.snapshots import SNAPSHOTS, Code
from lm_human_preference_details.lib.messages import UserError, say
from lm_human_preference_details.lib.runs.files import read_json, write_json

LONG = 600  # seconds of training. A shorter run is trained anew whenever there is a doubt


class Output:
    def __init__(self, folder: Path, argv: list[str]) -> None:
        self.folder = folder
        self.command = hash_of(argv)  # only a hash, as a flag may hold a signed URL
        self.unfinished = folder / "unfinished.json"  # exists from the first training until the command ends
        (folder / SNAPSHOTS).mkdir(exist_ok=True)
        self.snapshots = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder / SNAPSHOTS))
        self.snapshots = self.snapshots.resolve()
        self.codes: dict[str, Code] = {}
        self.runs: list[str] = []
        self.caveats: list[str] = []  # what the verdict must say of the code that it is about
        self.has_trained = False
        self.is_resumed = False
        self.has_ended = False
        self.is_submitted = False  # its runs go on under SLURM after the command has ended

    def choose_code(self, codes: dict[str, Code]) -> dict[str, Code]:
        """Each arm's code as it is now, unless this command was interrupted among long runs. It then keeps its own."""
        earlier = self.interrupted_code()
        self.codes = earlier or codes
        self.is_resumed = bool(earlier)
        if self.is_resumed:
            say(f"The interrupted command goes on from its own snapshot. To begin anew, delete {self.unfinished}")
        if edited := [name for name, code in codes.items() if code.content != self.codes[name].content]:
            names = ", ".join(edited)
            self.caveats.append(f"the code of {names} is as the interrupted command had it, without your later edits")
            say(f"Note that {self.caveats[0]}.")
        return self.codes

    def interrupted_code(self) -> dict[str, Code]:
        earlier = read_json(self.unfinished) if self.unfinished.exists() else {}
        if earlier.get("command") != self.command:
            return {}
        codes = {name: replace(Code(**code), is_reusable=True) for name, code in earlier["codes"].items()}
        has_snapshots = all(Path(code.package).exists() for code in codes.values())
        has_long_run = any(seconds_trained(self.folder / run) > LONG for run in earlier["runs"])
        return codes if has_snapshots and has_long_run else {}

    def begin_training(self, runs: list[Run]) -> None:
        self.runs += [str(run.folder.relative_to(self.folder)) for run in runs]
        self.has_trained |= not all(run.is_finished for run in runs)
        if self.has_trained and not self.has_ended:
            codes = {name: asdict(code) for name, code in self.codes.items()}
            state = {"format_version": 1, "command": self.command, "codes": codes, "runs": self.runs}
            write_json(self.unfinished, state)

    def end(self) -> None:
        """From now on, the same command begins anew."""
        self.has_ended = True
        if (self.has_trained or self.is_resumed) and not self.is_submitted:
            self.unfinished.unlink(missing_ok=True)


@contextmanager
def holding(folder: Path, argv: list[str], verdicts: list[str]) -> Iterator[Output]:
    """One command at a time has the folder. The last one's verdicts go first, in case this one fails."""
    if folder.is_file():
        raise UserError(f"--output {folder} is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock"):
        for name in verdicts:
            set_aside(folder / name)
        output = Output(folder, argv)
        try:
            yield output
            output.end()
        finally:
            if not output.has_trained:
                shutil.rmtree(output.snapshots, ignore_errors=True)


@contextmanager
def locked(lock: Path, patience: float = 0) -> Iterator[None]:
    try:
        with FileLock(lock, timeout=patience):
            yield
    except Timeout:
        raise UserError(
            f"another command is using {lock.parent}. Wait for it, or give another --output. "
            f"If none is, because it was killed on another machine, delete {lock}"
        ) from None


def set_aside(path: Path) -> None:
    """Nothing is deleted. It moves into a hidden folder, where no report looks."""
    if path.exists():
        hidden = tempfile.mkdtemp(prefix=".earlier-", dir=path.parent)
        path.rename(Path(hidden, path.name))


def check_apart(read: list[Path], written: list[Path]) -> None:
    for source in read:
        for target in written:
            is_inside = source.resolve().is_relative_to(target.resolve())
            is_around = target.resolve().is_relative_to(source.resolve())
            if is_inside or is_around:
                raise UserError(f"this command reads {source}, and would write {target}. Give another --output.")
