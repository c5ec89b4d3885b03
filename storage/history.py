"""History: the entry point to a history file's runs, trials and events."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from storage.db.alerts import store_alert
from storage.db.database import LOCK_WAIT_S, Database
from storage.db.events import Events
from storage.db.owners import Owners
from storage.db.records import Alert
from storage.db.runs import Runs
from storage.db.trials import Trials
from storage.db.upgrades import finish_migration

if TYPE_CHECKING:
    from storage.db.digests import Digests


class History:
    """A history file, safe to share between threads. A locked file or a full disk raises
    Unavailable.

    Commands that only read pass `create=False`: a missing file then reads as empty.
    """

    def __init__(
        self, path: Path | str, *, create: bool = True, lock_wait_s: float = LOCK_WAIT_S
    ) -> None:
        self.path = Path(path).expanduser().resolve()
        self._owners = Owners(self.path)
        self.database = Database(
            self.path,
            create=create,
            lock_wait_s=lock_wait_s,
            is_writing_run=self._owners.owns_any,
            finish_migration=finish_migration,
        )
        self.runs = Runs(self.database, self._owners)
        self.trials = Trials(self.database)
        self.events = Events(self.database)

    @cached_property
    def digests(self) -> "Digests":
        from storage.db.digests import Digests  # numpy is slow to import, and few commands need it

        return Digests(self.database, self.events)

    def store_alert(self, alert: Alert) -> bool:
        """False if the alert's boot is not stored yet."""
        return store_alert(self.database, alert)

    def size_bytes(self) -> int:
        return self.database.size_bytes()

    def abandon_runs(self) -> None:
        """After HistoryMoved: leave this process's runs unfinished, and go on in a new file."""
        self._owners.abandon()

    def close(self) -> None:
        self._owners.close()
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
