"""Run a trainer, and stop it when the launcher goes, even if the launcher is killed.

    python guard.py LOCK COMMAND ...

The launcher holds our standard input open, and writes nothing to it. While the trainer lives, we hold the lock of its
folder, so that no later command puts another run there.
"""

import os
import signal
import subprocess
import sys
import threading

from filelock import FileLock


def stop_with_the_launcher(trainer: subprocess.Popen) -> None:
    os.read(sys.stdin.fileno(), 1)
    trainer.terminate()  # A full trainer then saves at the end of its step.


def main(lock: str, *command: str) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # On Windows, Ctrl-C reaches every process.
    with FileLock(lock):
        trainer = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        threading.Thread(target=stop_with_the_launcher, args=[trainer], daemon=True).start()
        status = trainer.wait()
    return status if status >= 0 else 128 - status  # as a shell reports a signal


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
