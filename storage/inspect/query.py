"""A user's own SQL: it can read the history and do nothing else, and it cannot run for ever."""

import sqlite3
import threading
from array import array
from contextlib import closing
from typing import Any

from msgspec import Struct

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.telemetry.percentiles import percentile
from storage.history import History

TIME_LIMIT_S = 60.0
MAX_ROWS = 1_000_000
VIEWS = (
    *("runs", "trials", "steps", "requests", "policy_changes", "gaps", "samples", "alerts"),
    *("servers", "thinned"),
)
_MAX_VALUE_BYTES = 64 * 2**20
_MAX_RESULT_BYTES = 2**30

_LAST = "run_id = (SELECT max(run_id) FROM runs)"
EXAMPLES = {
    "Step time by class": (
        "SELECT step_class, count(*) AS steps, round(avg(work_ms), 2) AS mean_ms,"
        f" round(max(work_ms), 2) AS max_ms FROM steps WHERE {_LAST} GROUP BY 1"
    ),
    "Why prompts got their budget": (
        "SELECT reason, count(*) AS steps, sum(prefill_tokens) AS tokens FROM steps"
        f" WHERE {_LAST} AND contended GROUP BY 1 ORDER BY 2 DESC"
    ),
    "Slowest first tokens": (
        "SELECT name, prompt_tokens, queue_ms, ttft_ms FROM requests"
        f" WHERE {_LAST} ORDER BY ttft_ms DESC LIMIT 10"
    ),
    "How requests ended": (
        "SELECT outcome, count(*) AS requests, sum(output_tokens) AS tokens FROM requests"
        f" WHERE {_LAST} GROUP BY 1"
    ),
    "Arms side by side": (
        "SELECT cell, arm, avg(output_tokens_per_s) AS tok_s, avg(itl_p99_ms) AS itl_p99_ms"
        " FROM trials WHERE run_id = (SELECT max(run_id) FROM trials) AND valid GROUP BY 1, 2"
    ),
    "Policy switches": (
        "SELECT run_id, datetime(unix_time, 'unixepoch') AS utc, after FROM policy_changes"
        " ORDER BY unix_time DESC LIMIT 20"
    ),
    "What was not recorded": "SELECT * FROM gaps",
    "Latency by user": (
        "SELECT user, count(*) AS requests, percentile(ttft_ms, 50) AS ttft_p50_ms,"
        f" percentile(ttft_ms, 99) AS ttft_p99_ms FROM requests WHERE {_LAST} GROUP BY 1"
    ),
}

_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_REPORTING_PRAGMAS = {"table_info", "table_xinfo", "index_list", "integrity_check", "quick_check"}
_READABLE_SETTINGS = {"user_version", "journal_mode", "page_count", "page_size", "table_list"}


class QueryResult(Struct):
    columns: list[str]  # a name that comes twice gets a number
    rows: list[tuple[Any, ...]]
    truncated: bool  # there were more than `max_rows`

    def objects(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


class _Percentile:
    """The aggregate `percentile(x, 99)`. Like `avg`, it passes over NULL."""

    def __init__(self) -> None:
        self._values = array("d")
        self._percent: float | None = None

    def step(self, value: float | None, percent: float) -> None:
        if percent != self._percent or percent is None:
            if self._percent is not None or not 0 <= percent <= 100:
                raise ValueError(percent)
            self._percent = percent
        if value is not None:
            self._values.append(value)

    def finalize(self) -> float | None:
        import numpy as np  # slow to import, and it sorts millions of values in place

        if not self._values or self._percent is None:
            return None
        (values := np.frombuffer(self._values)).sort()
        return percentile(values, self._percent / 100)


def run_query(
    history: History, sql: str, time_limit_s: float = TIME_LIMIT_S, max_rows: int = MAX_ROWS
) -> QueryResult:
    history.runs.notice_dead_owners()
    with history.database.explained(), closing(_guarded_connection(history)) as connection:
        timer = threading.Timer(time_limit_s, connection.interrupt)
        timer.start()
        try:
            return _fetch(connection.execute(sql), max_rows)
        except (sqlite3.Error, ValueError, MemoryError) as error:
            if timer.finished.is_set() or str(error) == "interrupted":
                raise BadInput(
                    f"the query ran past its limit of {time_limit_s:g} s; "
                    "narrow it, for example with `WHERE run_id = ...`, or raise --timeout"
                ) from None
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_CORRUPT")):
                raise
            raise BadInput(
                _explain_error(history, str(error) or "it needs too much memory")
            ) from None
        finally:
            timer.cancel()
            timer.join()


def columns_of(history: History, view: str) -> list[str]:
    return [row[0] for row in history.database.rows("SELECT name FROM pragma_table_info(?)", view)]


def _guarded_connection(history: History) -> sqlite3.Connection:
    connection = history.database.connect(read_only=True)
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.create_aggregate("percentile", 2, _Percentile)  # type: ignore[arg-type]
    # Their first use registers them, which the authorizer would take for a write.
    connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]'), pragma_table_info('runs')")
    connection.execute("PRAGMA query_only = ON")
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
    connection.set_authorizer(_authorize)
    # Ctrl-C is noticed only when Python code runs.
    connection.set_progress_handler(lambda: False, 1_000_000)
    return connection


def _authorize(action: int, name: str | None, argument: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        pragma = (name or "").lower()
        allowed = pragma in _REPORTING_PRAGMAS or (pragma in _READABLE_SETTINGS and not argument)
    else:
        allowed = action in _READS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _fetch(cursor: sqlite3.Cursor, max_rows: int) -> QueryResult:
    if cursor.description is None:
        raise ValueError("there is no query in it")
    columns: list[str] = []
    for name, *_ in cursor.description:
        numbered = (f"{name}_{count}" for count in range(2, len(cursor.description) + 2))
        columns.append(next(one for one in (name, *numbered) if one not in columns))
    rows: list[tuple[Any, ...]] = []
    size = 0
    for row in cursor:
        if len(rows) == max_rows:
            return QueryResult(columns, rows, truncated=True)
        size += sum(32 + len(v) if isinstance(v, str | bytes) else 16 for v in row)
        if size > _MAX_RESULT_BYTES:
            raise ValueError("its result is over 1 GiB; narrow it, or use `stepdeck export`")
        rows.append(row)
    return QueryResult(columns, rows, truncated=False)


def _explain_error(history: History, message: str) -> str:
    refusals = ("not authorized", "authorization denied", "readonly", "cannot modify", "attached")
    if any(words in message for words in refusals):
        return "a query can only read: it cannot write, attach files or change settings"
    if "user-defined aggregate" in message or "function percentile()" in message:
        return "percentile takes numbers and one level from 0 to 100, as in percentile(gap_ms, 99)"
    kind, _, name = message.removeprefix("no such ").partition(": ")
    if kind == "table":
        return unknown("table", name, VIEWS)
    if kind == "column":
        known = {column for view in VIEWS for column in columns_of(history, view)}
        if name.rpartition(".")[2] not in known and "did you" in (
            hint := unknown(kind, name, known)
        ):
            return hint
        return f"{message}; `SELECT name FROM pragma_table_info('steps')` lists a view's columns"
    return f"the query cannot run: {message}"
