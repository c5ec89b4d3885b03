"""A run's requests in bulk."""

from collections.abc import Sequence
from typing import Any

from engine_bridge.protocol.events import RequestEvent
from storage.db.records import StoredTrial
from storage.history import History
from storage.inspect.timed_ranges import Part, view_of


def request_rows(
    history: History, run_id: int, columns: Sequence[str], part: Part = None
) -> list[Any]:
    """These columns of the `requests` view, trial by trial in order of arrival."""
    return history.database.rows(
        f"SELECT {', '.join(columns)} FROM {view_of(history, 'requests', run_id, part)}"
        " ORDER BY trial_id, unix_time, due_s"
    )


def injected_events(history: History, trial: StoredTrial) -> list[RequestEvent]:
    """The events of the requests that a trial injected, in order."""
    select = "SELECT client_id FROM client_requests WHERE trial_id = ? AND role = 'injected'"
    injected = {name for (name,) in history.database.rows(select, trial.trial_id)}
    events = (e for span in trial.ranges for e in history.events.scan(span, kinds=[RequestEvent]))
    return [e for e in events if isinstance(e, RequestEvent) and e.client_id in injected]


def transit_times_ms(history: History, run_id: int, limit: int, part: Part = None) -> list[float]:
    """Each request's client-side TTFT minus its engine-side TTFT."""
    rows = history.database.rows(
        "SELECT ttft_ms - send_delay_ms - 1000 * (first_token_at - arrived_at) AS transit"
        f" FROM {view_of(history, 'requests', run_id, part)} WHERE transit NOT NULL LIMIT ?",
        limit,
    )
    return [row[0] for row in rows]
