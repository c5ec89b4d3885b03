"""A run's servers, as the `servers` view describes them."""

import msgspec

from storage.db.records import Run
from storage.history import History


class StoredServer(msgspec.Struct):
    server: str
    url: str | None
    state: str | None  # the recorder's last word, and None where no recorder had one
    problem: str | None
    first_seen_unix: float | None
    last_seen_unix: float | None


def is_of_fleet(history: History, run: Run) -> bool:
    """Whether the run has several servers side by side. A recipe's engines take turns."""
    return run.kind in ("recording", "switchback") and len(history.events.servers(run.run_id)) > 1


def servers_of(history: History, run_id: int) -> list[StoredServer]:
    """In order of name, with those that were idle or never answered."""
    rows = history.database.rows(
        "SELECT server, v.url, v.state, v.problem, first_seen_unix, last_seen_unix FROM servers v"
        " LEFT JOIN server_records USING (run_id, server) WHERE run_id = ? ORDER BY server",
        run_id,
    )
    return [StoredServer(*row) for row in rows]
