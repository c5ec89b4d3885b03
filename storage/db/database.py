"""One SQLite file in WAL mode, for any number of threads and processes."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from storage.db import schema

WAL_CAP_BYTES = 16 * 2**20
LOCK_WAIT_S = 10.0
_BATCH_ROWS = (512, 64, 8, 1)


class Database:
    def __init__(self, path: Path, *, create: bool, lock_wait_s: float = LOCK_WAIT_S) -> None:
        """Without `create`, a file that does not exist reads as an empty history."""
        self.path = path.expanduser().resolve()
        self._lock_wait_s = lock_wait_s
        self._idle: list[sqlite3.Connection] = []
        self._thread = threading.local()
        self._closed = False
        self._exists = create or self.path.exists()
        try:
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._prepare()
        except OSError as error:
            raise BadInput(f"cannot use {self.path} as history: {error.strerror}") from None
        except BaseException:
            self.close()
            raise

    def connect(self, *, read_only: bool = False) -> sqlite3.Connection:
        """A new connection, which the caller must close."""
        target = self.path.as_uri() + ("?mode=ro" if read_only else "")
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
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self.connect()
            self._thread.connection = connection
            try:
                yield connection
            finally:
                self._thread.connection = None
                self._idle.append(connection)
                if self._closed:
                    self.close()

    @contextmanager
    def write(self, lock_wait_s: float | None = None) -> Iterator[sqlite3.Connection]:
        """A transaction that holds the write lock. A nested one joins the outer one."""
        with self.connection() as connection:
            if connection.in_transaction:
                yield connection
                return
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
            raise self._fault(error) or error from None
        except UnicodeEncodeError as error:
            raise BadInput(f"{error.object!r:.80} is not valid text; write it in UTF-8") from None

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _prepare(self) -> None:
        with self.connection() as connection:
            version = schema.version_of(connection, self.path)
            if version == len(schema.MIGRATIONS):
                return
            if not version:
                self._enter_wal_mode(connection)
            with self.write():
                schema.migrate(connection, self.path)

    def _enter_wal_mode(self, connection: sqlite3.Connection) -> None:
        """SQLite does not wait for a lock here, and two processes may create the file at once."""
        deadline = time.monotonic() + self._lock_wait_s
        while True:
            try:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _fault(self, error: sqlite3.Error) -> StepdeckError | None:
        match _code(error):
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
                return Unavailable(
                    f"{self.path} is locked by another program; end its transaction or close it"
                )
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return Unavailable(
                    f"cannot write {self.path}: the disk is full or failing ({error}); "
                    "free some space, for example with `stepdeck prune`"
                )
            case sqlite3.SQLITE_NOTADB:
                return BadInput(
                    f"{self.path} is not a stepdeck history; name another file with --db"
                )
            case sqlite3.SQLITE_CORRUPT:
                return BadInput(
                    f"{self.path} is damaged; restore a copy, or name another file with --db"
                )
            case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
                cause = "it is a folder" if self.path.is_dir() else "it or its folder is read-only"
                return BadInput(f"cannot use {self.path} as history: {cause}")
        return None


def insert_many(
    connection: sqlite3.Connection,
    table: str,
    columns: tuple[str, ...],
    rows: Sequence[Sequence[Any]],
) -> None:
    """Store rows whose values are in the order of `columns`, whatever the table's own order.

    Each statement takes many rows: sqlite3 gives up the GIL once a statement, and beside a busy
    thread it takes 5 ms to get it back.
    """
    done = 0
    for size in _BATCH_ROWS:
        while len(rows) - done >= size:
            values = tuple(chain.from_iterable(rows[done : done + size]))
            connection.execute(_insert_statement(table, columns, size), values)
            done += size


@cache
def _insert_statement(table: str, columns: tuple[str, ...], rows: int) -> str:
    names = ", ".join(f'"{column}"' for column in columns)
    marks = f"({', '.join('?' * len(columns))})"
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


def _code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
