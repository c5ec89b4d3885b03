"""File modes. A history holds users' names and traffic, so only its owner may read it.

SQLite gives the -wal and -shm files the mode of the database.
"""

import os
import stat
import threading
from contextlib import suppress
from glob import escape
from pathlib import Path

from engine_bridge.support.private import PRIVATE_MODE

_SQLITE_DEFAULT = 0o644
# Closing a file drops all of this process's POSIX locks on it, so no thread may connect meanwhile.
_creating = threading.Lock()


def create_private(path: Path) -> None:
    """Make an empty file, and its folder. Whichever exists already keeps its mode."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _creating, suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_MODE))


def mode_of(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def make_private(path: Path) -> None:
    """Narrow an older release's history and the files beside it, unless a user chose their mode."""
    endings = ("", "-wal", "-shm", "-run*.lock", ".v*.backup")
    for ending in endings:
        for file in path.parent.glob(escape(path.name) + ending):
            with suppress(OSError):  # it is another user's
                if mode_of(file) == _SQLITE_DEFAULT:
                    file.chmod(PRIVATE_MODE)
