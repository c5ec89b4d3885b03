"""Which runs have a live process. An owner holds a file lock, which the OS frees on any exit."""

import fcntl
import os
from glob import escape
from pathlib import Path
from weakref import WeakSet

from engine_bridge.protocol.errors import Unavailable
from storage.db.privacy import mode_of


class Owners:
    """The runs that this process owns. Callers that change them hold the write lock."""

    def __init__(self, database_path: Path) -> None:
        self._database_path = database_path
        self._held: dict[int, int] = {}
        _ALL.add(self)

    def claim(self, run_id: int) -> None:
        """Become an owner. A recording may have several."""
        if run_id in self._held:
            return
        path = self._path(run_id)
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, mode_of(self._database_path))
        except OSError as error:
            raise Unavailable(f"cannot write {path}: {error.strerror}") from None
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        self._held[run_id] = descriptor

    def release(self, run_id: int) -> bool:
        """Stop being an owner. True if the run has no owner left."""
        if run_id in self._held:
            os.close(self._held.pop(run_id))
        if self.alive(run_id):
            return False
        self._path(run_id).unlink(missing_ok=True)
        return True

    def alive(self, run_id: int) -> bool:
        return _is_locked(self._path(run_id))

    def owns_any(self) -> bool:
        return bool(self._held)

    def abandon(self) -> None:
        for run_id in list(self._held):
            self.release(run_id)

    def close(self) -> None:
        """Runs that were not finished will be found ownerless."""
        while self._held:
            os.close(self._held.popitem()[1])

    def _path(self, run_id: int) -> Path:
        return self._database_path.with_name(f"{self._database_path.name}-run{run_id}.lock")


def any_alive(database_path: Path) -> bool:
    """Whether some run in that file has a live owner. Every release names its locks alike."""
    return any(
        map(_is_locked, database_path.parent.glob(f"{escape(database_path.name)}-run*.lock"))
    )


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


_ALL: WeakSet[Owners] = WeakSet()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep a killed owner's runs alive."""
    for owners in _ALL:
        owners.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)
