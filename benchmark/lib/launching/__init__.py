"""Helpers of the commands that start trainers."""

import os
import socket
import sys
from pathlib import Path

from lib import CHECKOUT


def environment(code: Path = CHECKOUT) -> dict[str, str]:
    """For a child process that is to import the package from the folder `code`."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(code.resolve()), os.getenv("PYTHONPATH")]))}


def launcher(processes: int) -> list[str]:
    if processes == 1:
        return [sys.executable]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    return [*torchrun, f"--nproc_per_node={processes}", "--master_addr=127.0.0.1", f"--master_port={port}"]


def split_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """A command's own, and those after a lone -- for the trainers."""
    split = argv.index("--") if "--" in argv else len(argv)
    return argv[:split], argv[split + 1 :]
