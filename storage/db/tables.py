"""Runs, trials and boots as SQLModel tables, and the session that changes them.

Events and other bulk rows go through `insert_many`. Commands that only read never import this
module, since importing SQLAlchemy takes about as long as they do. A change here needs a new file
in `migrations/`; a test holds the two together.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from sqlalchemy import NullPool, String, TypeDecorator, UniqueConstraint
from sqlalchemy.exc import StatementError
from sqlmodel import Field, Session, SQLModel, create_engine

from storage.db.database import Database, to_json


class _Json(TypeDecorator[Any]):
    impl, cache_ok = String, True

    def process_bind_param(self, value: object, dialect: object) -> str | None:
        return None if value is None else to_json(value)

    def process_result_value(self, value: Any, dialect: object) -> Any:
        return None if value is None else msgspec.json.decode(value)


class BootRow(SQLModel, table=True):
    __tablename__ = "boot_records"

    boot: int = Field(default=None, primary_key=True)  # stands for boot_id in other tables
    boot_id: str = Field(unique=True)
    started_unix: float
    url: str | None
    description: dict[str, Any] = Field(sa_type=_Json)  # the whole Boot
    server: str = Field(sa_column_kwargs={"server_default": ""})


class RunRow(SQLModel, table=True):
    __tablename__ = "run_records"
    __table_args__ = ({"sqlite_autoincrement": True},)  # a pruned run's id is never given again

    run_id: int = Field(default=None, primary_key=True)
    kind: str
    name: str
    label: str | None = None
    state: str = Field(default="running", index=True)
    note: str | None = None
    verdict: str | None = None
    started_unix: float
    ended_unix: float | None = None
    model: str | None
    device: str | None
    simulated: bool
    url: str | None
    seed: int | None
    recipe: dict[str, Any] | None = Field(sa_type=_Json)
    policy: dict[str, Any] | None = Field(sa_type=_Json)
    versions: dict[str, str] = Field(sa_type=_Json)
    context: dict[str, Any] = Field(sa_type=_Json)
    turn: int = Field(index=True)  # rises when a run is started or resumed: the highest is `last`
    active_unix: float  # the last sign of life


class TrialRow(SQLModel, table=True):
    __tablename__ = "trial_records"
    __table_args__ = (UniqueConstraint("run_id", "cell", "arm", "repeat"),)

    trial_id: int = Field(default=None, primary_key=True)
    run_id: int = Field(foreign_key="run_records.run_id", ondelete="CASCADE")
    cell: str
    arm: str
    repeat: int
    valid: bool
    problems: list[Any] = Field(sa_type=_Json)
    output_hash: str | None
    metrics: dict[str, Any] = Field(sa_type=_Json)
    seed: int | None
    policy: dict[str, Any] | None = Field(sa_type=_Json)
    detail: dict[str, Any] = Field(sa_type=_Json)


class _BorrowedConnection:
    """The connection of this thread's transaction, which only `Database.write` may end."""

    current = threading.local()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current.connection, name)

    def commit(self) -> None:
        pass

    rollback = close = commit

    def create_function(self, *arguments: object, **options: object) -> None:
        """SQLAlchemy's own functions are not used, and adding one expires cached statements."""


_ENGINE = create_engine("sqlite://", creator=_BorrowedConnection, poolclass=NullPool)


@contextmanager
def session_in(database: Database, lock_wait_s: float | None = None) -> Iterator[Session]:
    """A session inside a write transaction, so that raw SQL can be part of the same one."""
    with database.write(lock_wait_s) as connection, Session(_ENGINE) as session:
        _BorrowedConnection.current.connection = connection
        try:
            yield session
            session.flush()
        except StatementError as error:
            raise error.orig or error from None  # `Database` explains sqlite3's own errors
