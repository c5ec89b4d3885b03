"""The tables, and the inserts made from them. Readers never import this: SQLAlchemy is slow to.

A change here needs a new file in `migrations/`; a test holds the two together.
"""

import sqlite3
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

from sqlalchemy import Index, UniqueConstraint, inspect, text
from sqlalchemy.dialects.sqlite import dialect
from sqlmodel import Field, SQLModel

_CLUSTERED = {"sqlite_with_rowid": False}
_BATCH_ROWS = (512, 64, 8, 1)


class BootRow(SQLModel, table=True):
    __tablename__ = "boot_records"

    boot: int | None = Field(default=None, primary_key=True)  # stands for boot_id in other tables
    boot_id: str = Field(unique=True)
    started_unix: float
    url: str | None
    description: str  # the whole Boot, as JSON


class RunRow(SQLModel, table=True):
    __tablename__ = "run_records"
    __table_args__ = ({"sqlite_autoincrement": True},)  # a pruned run's id is never given again

    run_id: int | None = Field(default=None, primary_key=True)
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
    recipe: str | None
    policy: str | None
    versions: str
    context: str
    turn: int = Field(index=True)  # rises when a run is started or resumed: the highest is `last`
    active_unix: float  # the last sign of life
    result: str | None = None


class TrialRow(SQLModel, table=True):
    __tablename__ = "trial_records"
    __table_args__ = (UniqueConstraint("run_id", "cell", "arm", "repeat"),)

    trial_id: int | None = Field(default=None, primary_key=True)
    run_id: int = Field(foreign_key="run_records.run_id", ondelete="CASCADE")
    cell: str
    arm: str
    repeat: int
    valid: bool
    problems: str
    output_hash: str | None
    metrics: str
    seed: int | None
    policy: str | None
    detail: str


class RunRangeRow(SQLModel, table=True):
    """A run's ranges in one boot never touch each other."""

    __tablename__ = "run_ranges"
    __table_args__ = (Index("run_ranges_by_run", "run_id", "boot", "first_seq"),)

    range_id: int | None = Field(default=None, primary_key=True)
    run_id: int = Field(foreign_key="run_records.run_id", ondelete="CASCADE")
    boot: int = Field(foreign_key="boot_records.boot", index=True)
    first_seq: int
    last_seq: int
    cut: bool = False  # the engine or the recorder died, so more may have followed


class TrialRangeRow(SQLModel, table=True):
    __tablename__ = "trial_ranges"
    __table_args__ = (Index("trial_ranges_by_run", "run_id", "boot", "first_seq"),)

    range_id: int | None = Field(default=None, primary_key=True)
    trial_id: int = Field(foreign_key="trial_records.trial_id", ondelete="CASCADE", index=True)
    run_id: int
    boot: int = Field(foreign_key="boot_records.boot")
    first_seq: int
    last_seq: int


class StoredRangeRow(SQLModel, table=True):
    """The events that the file holds. What a run covers beyond these is a gap."""

    __tablename__ = "stored_ranges"
    __table_args__ = (_CLUSTERED,)

    boot: int = Field(primary_key=True)
    first_seq: int = Field(primary_key=True)
    last_seq: int


class ClientRequestRow(SQLModel, table=True):
    __tablename__ = "client_requests"
    __table_args__ = (_CLUSTERED,)

    trial_id: int = Field(
        primary_key=True, foreign_key="trial_records.trial_id", ondelete="CASCADE"
    )
    client_id: str = Field(primary_key=True)
    role: str | None
    due_s: float
    send_delay_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    itl_max_ms: float | None
    e2e_ms: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    max_tokens: int | None
    outcome: str
    error: str | None
    prompt_hash: str | None
    output_hash: str | None


class EventRow(SQLModel):
    """After `boot`, an event table's columns begin with its struct's fields, in their order."""

    boot: int = Field(primary_key=True)
    seq: int = Field(primary_key=True)
    time: float


class StepRow(EventRow, table=True):
    __tablename__ = "step_events"
    __table_args__ = (_CLUSTERED,)

    step: int
    replica: int
    started_at: float
    duration_ms: float
    schedule_ms: float | None
    execute_ms: float | None
    decode_reqs: int
    decode_context_tokens: int | None
    prefill_reqs: int
    prefill_tokens: int
    output_tokens: int | None
    cached_tokens: int | None
    recomputed_tokens: int | None
    waiting: int | None
    running: int | None
    kv_used_blocks: int | None
    kv_group_blocks: str | None
    retracted: int | None
    contended: bool | None
    prefill_budget: int | None
    reason: str | None
    policy_version: int | None
    prefills: str | None
    target_share: float | None
    memory_bytes: int | None
    gap_ms: float | None  # how long its decodes waited for this token


class RequestRow(EventRow, table=True):
    __tablename__ = "request_events"
    __table_args__ = (
        Index("request_events_by_request", "request_id", "boot", "phase", "time"),
        Index(
            "request_events_by_client", "client_id", "boot", sqlite_where=text("client_id NOT NULL")
        ),
        _CLUSTERED,
    )

    phase: str
    request_id: str
    client_id: str | None
    replica: int
    step: int
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    max_tokens: int
    outcome: str | None
    error: str | None
    prompt_hash: str | None
    output_hash: str | None


class PolicyRow(EventRow, table=True):
    __tablename__ = "policy_events"
    __table_args__ = (_CLUSTERED,)

    before: str
    after: str
    policy_version: int


class SampleRow(EventRow, table=True):
    __tablename__ = "sample_events"
    __table_args__ = (_CLUSTERED,)

    running: int | None
    waiting: int | None
    kv_usage: float | None
    prompt_tokens_total: int | None
    output_tokens_total: int | None
    retractions_total: int | None
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float | None
    requests_per_s: float | None
    cache_hit_rate: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    itl_p50_ms: float | None
    itl_p99_ms: float | None
    lower_bounds: str


class BlockRow(SQLModel, table=True):
    """Totals over a fixed block of events, so that a long run is summed without reading it."""

    __tablename__ = "step_blocks"

    boot: int = Field(primary_key=True)
    block: int = Field(primary_key=True)
    steps: int
    longest_gap_ms: float
    retractions: int
    totals: str


def insert(connection: sqlite3.Connection, row: SQLModel) -> int:
    """Store one row, and give its id where its table makes one."""
    table = inspect(type(row), raiseerr=True).local_table
    values = [getattr(row, column.name) for column in table.columns]
    return connection.execute(_statement(table.name, 1), values).lastrowid or 0


def insert_many(connection: sqlite3.Connection, table: str, rows: Sequence[Sequence[Any]]) -> None:
    """Store rows given in column order.

    Many go in each statement: sqlite3 gives up the GIL once a statement, and beside a busy thread
    it takes 5 ms to get it back.
    """
    done = 0
    for size in _BATCH_ROWS:
        while len(rows) - done >= size:
            values = tuple(chain.from_iterable(rows[done : done + size]))
            connection.execute(_statement(table, size), values)
            done += size


@cache
def _statement(table: str, rows: int) -> str:
    single = str(SQLModel.metadata.tables[table].insert().compile(dialect=dialect()))
    return single + f", {single.rpartition('VALUES ')[2]}" * (rows - 1)
