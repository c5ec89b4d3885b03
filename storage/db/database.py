"""One SQLite file in WAL mode, for any number of threads and processes."""

import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from engine_bridge.protocol.errors import BadInput, StepdeckError
from storage.db import faults, migrating, privacy, schema
from storage.db.faults import UNWRITABLE, primary_code
from storage.db.owners import any_alive

WAL_CAP_BYTES = 16 * 2**20
LOCK_WAIT_S = 10.0
_ALONE_WAIT_S = 3.0  # for other commands to close a file that needs a migration
_BATCH_ROWS = (512, 64, 8, 1)


class Database:
    def __init__(
        self,
        path: Path,
        *,
        create: bool,
        finish_migration: migrating.FinishMigration,
        lock_wait_s: float = LOCK_WAIT_S,
        is_writing_run: Callable[[], bool] = bool,
    ) -> None:
        """Without `create`, a file that does not exist reads as an empty history.

        If the file is deleted or moved, whatever is then at `path` takes its place. But that has
        other runs, so while `is_writing_run()` every use raises HistoryMoved. `finish_migration`
        runs after a migration's SQL, and gets the version that the file had.
        """
        faults.check_sqlite()
        self.path = path
        self._create = create
        self._finish_migration = finish_migration
        self._lock_wait_s = lock_wait_s
        self._is_writing_run = is_writing_run
        self._idle: list[sqlite3.Connection] = []
        self._thread = threading.local()
        self._reopening = threading.RLock()
        self._closed = False
        self._inodes: dict[Path, int | None] = {}  # of the file and its WAL, once it is open
        self._unwritable: StepdeckError | None = None  # why, where the file can only be read
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def connect(self, *, read_only: bool = False) -> sqlite3.Connection:
        """A new connection, which the caller must close."""
        self.follow_path()
        mode = "immutable=1" if self._unwritable else "mode=ro" if read_only else ""
        target = f"{self.path.as_uri()}?{mode}"
        connection = sqlite3.connect(
            target if self._exists else ":memory:",
            uri=True,
            timeout=self._lock_wait_s,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA journal_size_limit = {WAL_CAP_BYTES}")
        if not self._exists:
            schema.migrate(connection, self.path)
        return connection

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """A pooled connection. Nested uses on one thread get the same one."""
        if (held := getattr(self._thread, "connection", None)) is not None:
            with self.explained():
                yield held
            return
        with self.explained():
            self.follow_path()
            pool = self._idle
            try:
                connection = pool.pop()
            except IndexError:
                connection = self.connect()
            self._thread.connection = connection
            try:
                yield connection
            finally:
                self._thread.connection = None
                pool.append(connection)
                if self._closed:
                    self.close()

    @contextmanager
    def write(self, lock_wait_s: float | None = None) -> Iterator[sqlite3.Connection]:
        """A transaction that holds the write lock. A nested one joins the outer one."""
        with self.connection() as connection:
            if connection.in_transaction:
                yield connection
                return
            if self._unwritable:
                raise self._unwritable
            wait_s = self._lock_wait_s if lock_wait_s is None else lock_wait_s
            connection.execute(f"PRAGMA busy_timeout = {int(wait_s * 1000)}")
            try:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
                connection.commit()
            finally:
                connection.rollback()
                connection.execute(f"PRAGMA busy_timeout = {int(self._lock_wait_s * 1000)}")

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        with self.connection() as connection:
            return connection.execute(sql, parameters).fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    def size_bytes(self) -> int:
        return int(self.value("PRAGMA page_count") * self.value("PRAGMA page_size"))

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the file's faults into messages for a person."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise faults.explain(error, self.path) or error from None
        except UnicodeEncodeError as error:
            raise BadInput(f"{error.object!r:.80} is not valid text; write it in UTF-8") from None

    def follow_path(self) -> None:
        """Notice that the file was deleted, moved or replaced."""
        with self._reopening:
            if not self._inodes or _inode(self.path) == self._inodes[self.path]:
                return
            self._release_old_file()
            if self._is_writing_run():
                raise faults.HistoryMoved(f"{self.path} was deleted or moved while it was written")
            gone = self._inodes
            try:
                self._open()
            except StepdeckError:
                self._inodes = gone  # so the next use tries again
                raise

    def close(self) -> None:
        self._closed = True
        _close_all(self._idle)

    def _open(self) -> None:
        self._inodes, self._unwritable = {}, None
        wal, shared = (Path(f"{self.path}-{ending}") for ending in ("wal", "shm"))
        try:
            self._exists = self._create or self.path.exists()
            if self._exists and (refusal := faults.network_refusal(self.path)):
                if self._create or _has_content(wal):
                    raise refusal
                self._unwritable = refusal
            if self._create:
                privacy.create_private(self.path)
            self._prepare()
        except OSError as error:
            raise BadInput(f"cannot use {self.path} as history: {error.strerror}") from None
        except StepdeckError as fault:
            # Even a reader of a WAL file must write beside it. With no WAL, the file holds all.
            cause = fault.__context__
            unwritable = isinstance(cause, sqlite3.Error) and primary_code(cause) in UNWRITABLE
            if self._create or not unwritable or _has_content(wal):
                raise
            _close_all(self._idle)
            self._unwritable = fault
            self._prepare()
        self._inodes = {path: _inode(path) for path in (self.path, wal, shared)}

    def _release_old_file(self) -> None:
        """Checkpoint the moved file, and remove its -wal and -shm so a new file starts clean."""
        old, self._idle = self._idle, []
        with suppress(sqlite3.Error):
            for connection in old[:1]:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for path, inode in self._inodes.items():
            if path != self.path:
                if inode and inode == _inode(path):
                    path.unlink(missing_ok=True)
                self._inodes[path] = None
        _close_all(old)

    def _prepare(self) -> None:
        deadline = time.monotonic() + min(self._lock_wait_s, _ALONE_WAIT_S)
        while (version := self._version_once_made()) < len(schema.MIGRATIONS):
            if self._unwritable:
                raise self._unwritable
            _close_all(self._idle)
            if any_alive(self.path) or time.monotonic() > deadline:
                raise migrating.in_use(self.path, version)
            with self.explained():
                if not migrating.migrate_alone(self.path, self._finish_migration):
                    time.sleep(random.uniform(0.01, 0.1))  # another command may be trying too

    def _version_once_made(self) -> int:
        """The file's schema version. An empty file gets its tables first."""
        with self.connection() as connection:
            if not schema.version_of(connection, self.path):
                self._enter_wal_mode(connection)
                with self.write():
                    if not schema.version_of(connection, self.path):  # else another was quicker
                        schema.migrate(connection, self.path)
            return schema.version_of(connection, self.path)

    def _enter_wal_mode(self, connection: sqlite3.Connection) -> None:
        """SQLite does not wait for a lock here, and two processes may create the file at once."""
        deadline = time.monotonic() + self._lock_wait_s
        while True:
            try:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)


def insert_many(
    connection: sqlite3.Connection,
    table: str,
    columns: tuple[str, ...],
    rows: Sequence[Sequence[Any]],
) -> None:
    """Store rows whose values are in the order of `columns`, whatever the table's own order."""
    for part in batches(len(rows)):
        by_column = zip(*rows[part], strict=True)
        insert_batch(connection, table, dict(zip(columns, by_column, strict=True)))


def batches(rows: int) -> Iterator[slice]:
    """Slices that split rows into multi-row INSERTs.

    sqlite3 releases the GIL once a statement, and beside a busy thread takes 5 ms to get it back.
    The slices come in few sizes, so that few statements are compiled.
    """
    done = 0
    for size in _BATCH_ROWS:
        while rows - done >= size:
            yield slice(done, done + size)
            done += size


def insert_batch(
    connection: sqlite3.Connection,
    table: str,
    columns: Mapping[str, Sequence[object]],
    zeros: tuple[str, ...] = (),
) -> None:
    """Store one of `batches`, given each column's values. `zeros` are further columns, all 0."""
    width, rows = len(columns), max(map(len, columns.values()))
    values: list[object] = [None] * (width * rows)
    for place, column in enumerate(columns.values()):
        values[place::width] = column
    connection.execute(_insert_statement(table, tuple(columns), zeros, rows), values)


@cache
def _insert_statement(
    table: str, columns: tuple[str, ...], zeros: tuple[str, ...], rows: int
) -> str:
    names = ", ".join(f'"{column}"' for column in columns + zeros)
    marks = f"({', '.join(['?'] * len(columns) + ['0'] * len(zeros))})"
    return f"INSERT INTO {table} ({names}) VALUES {', '.join([marks] * rows)}"


def to_json(value: object) -> str:
    """NaN and infinity become null, which SQLite's JSON functions can read."""
    return msgspec.json.encode(value, enc_hook=_plain).decode()


def with_json(columns: Sequence[str], row: Sequence[Any], *decoded: str) -> dict[str, Any]:
    """The row by column name, with those columns read as JSON."""
    values = dict(zip(columns, row, strict=True))
    return values | {key: values[key] and msgspec.json.decode(values[key]) for key in decoded}


def _plain(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _close_all(connections: list[sqlite3.Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()
