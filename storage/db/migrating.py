"""Migrates a history that nothing else has open, after a backup, and tells how far it has got.

An older release that had the file open would go on writing its own format into the new one.
"""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from engine_bridge.protocol.errors import Unavailable
from storage.db import privacy, schema
from storage.db.faults import primary_code

OnStage = Callable[[str], None]
FinishMigration = Callable[[sqlite3.Connection, int, OnStage], None]

PROGRESS_EVERY_S = 2.0
_BACKUP_PAGES = 4096
_log = logging.getLogger(__name__)


def migrate_alone(path: Path, finish: FinishMigration) -> bool:
    """False, with nothing changed, if another connection has the file open."""
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        # In WAL mode even an idle connection holds a shared lock, so this also finds a recorder
        # that has no run yet. The exclusive lock then lasts until the connection closes.
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
            connection.commit()
        except sqlite3.OperationalError as error:
            if primary_code(error) != sqlite3.SQLITE_BUSY:
                raise
            return False
        if (version := schema.version_of(connection, path)) == len(schema.MIGRATIONS):
            return True  # another process was quicker
        connection.execute("PRAGMA foreign_keys = ON")
        with _progress(path) as on_stage:
            _back_up(connection, path.with_name(f"{path.name}.v{version}.backup"), on_stage)
            connection.execute("BEGIN")
            on_stage("rewriting its tables")
            schema.migrate(connection, path)
            finish(connection, version, on_stage)
            on_stage("saving")
            connection.commit()
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if version < 3:
            privacy.make_private(path)
    return True


def in_use(path: Path, version: int) -> Unavailable:
    import psutil

    pids = [
        str(process.pid)
        for process in psutil.process_iter(["open_files"])
        if process.pid != os.getpid()
        and any(file.path == str(path) for file in process.info["open_files"] or ())
    ]
    who = f" (pid {', '.join(pids)})" if pids else ""
    return Unavailable(
        f"{path} must be migrated from format {version} to {len(schema.MIGRATIONS)}, but an older "
        f"stepdeck or another program has it open{who}. "
        "Stop that first, or name another file with --db; nothing was changed"
    )


def _back_up(connection: sqlite3.Connection, backup: Path, on_stage: OnStage) -> None:
    def copied(_: int, left: int, pages: int) -> None:
        on_stage(f"copying it to {backup.name}, {1 - left / pages:.0%}")

    draft = backup.with_suffix(".part")
    try:
        draft.unlink(missing_ok=True)
        privacy.create_private(draft)
        with closing(sqlite3.connect(draft)) as target:
            connection.backup(target, pages=_BACKUP_PAGES, progress=copied)
        draft.replace(backup)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _progress(path: Path) -> Iterator[OnStage]:
    """Logs the latest stage every few seconds, from a thread: one statement can take a minute."""
    latest, started, done = "starting", time.monotonic(), threading.Event()

    def on_stage(stage: str) -> None:
        nonlocal latest
        latest = stage

    def tell() -> None:
        while not done.wait(PROGRESS_EVERY_S):
            _log.warning(
                "Migrating %s, %.0f s so far: %s", path, time.monotonic() - started, latest
            )

    teller = threading.Thread(target=tell, name="migration", daemon=True)
    teller.start()
    try:
        yield on_stage
    finally:
        done.set()
        teller.join()
