"""A stored run as a trace."""

from engine_bridge.protocol.errors import BadInput
from recipes.datasets.rows import Trace
from recipes.datasets.tables import Header
from recipes.datasets.traces import collect_requests
from recipes.datasets.trials import COLUMNS
from storage.history import History
from storage.inspect.requests import request_rows


def read_recording(history: History, run: int | str) -> Trace:
    """The run's requests, with the lengths that they reached and the limits that they asked for."""
    run_id = history.runs.get(run).run_id
    rows = request_rows(history, run_id, COLUMNS)
    if not rows:
        raise BadInput(
            f"run {run_id} has no requests to replay; a recording has them only if traffic reached "
            "a stepdeck engine while it was made"
        )
    return collect_requests(f"run {run_id}", Header(0, ",", list(COLUMNS)), enumerate(rows, 1))
