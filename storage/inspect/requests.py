"""A run's requests in bulk."""

from collections.abc import Sequence
from typing import Any

from engine_bridge.telemetry.lives import RequestLife
from storage.db.records import Range
from storage.history import History
from storage.inspect.stretches import Part, view_of


def latest_completed(history: History, spans: Sequence[Range], limit: int) -> list[RequestLife]:
    """The last requests to complete, with their times on the engine's clock but no phases.

    The `requests` view has the same, but cannot be read from its end.
    """
    moments = ", ".join(
        "(SELECT min(time) FROM request_events o INDEXED BY request_events_by_request"
        f" WHERE o.request_id = e.request_id AND o.boot = e.boot AND phase = '{phase}')"
        for phase in ("arrival", "admission", "first_token")
    )
    lives: list[RequestLife] = []
    for span in reversed(spans):
        rows = history.database.rows(
            "SELECT request_id, client_id, replica, prompt_tokens, max_tokens,"
            f" time, outcome, output_tokens, {moments} FROM request_events e"
            " WHERE boot = ? AND seq BETWEEN ? AND ? AND outcome IN ('stop', 'length')"
            " ORDER BY seq DESC LIMIT ?",
            *(*history.events.place(span), limit - len(lives)),
        )
        for row in rows:
            lives.append(life := RequestLife(*row[:6]))
            life.finish(row[6], row[5], row[7])
            life.arrived, life.admitted, life.first_token = row[8:]
    return lives


def request_rows(
    history: History, run_id: int, columns: Sequence[str], part: Part = None
) -> list[Any]:
    """These columns of the `requests` view, trial by trial in order of arrival."""
    return history.database.rows(
        f"SELECT {', '.join(columns)} FROM {view_of(history, 'requests', run_id, part)}"
        " ORDER BY trial_id, unix_time, due_s"
    )


def transit_times_ms(history: History, run_id: int, limit: int, part: Part = None) -> list[float]:
    """What clients waited for a first token beyond the engine's own time to it."""
    rows = history.database.rows(
        "SELECT ttft_ms - send_delay_ms - 1000 * (first_token_at - arrived_at) AS transit"
        f" FROM {view_of(history, 'requests', run_id, part)} WHERE transit NOT NULL LIMIT ?",
        limit,
    )
    return [row[0] for row in rows]
