"""A run's alerts."""

import msgspec

from storage.db.database import with_json
from storage.db.records import Alert
from storage.history import History
from storage.inspect.timed_ranges import Part, view_of

_COLUMNS = Alert.__struct_fields__


def alerts_of(history: History, run_id: int, part: Part = None) -> list[Alert]:
    rows = history.database.rows(
        f"SELECT {', '.join(_COLUMNS)} FROM {view_of(history, 'alerts', run_id, part)}"
        " ORDER BY unix_time, title"
    )
    return msgspec.convert([with_json(_COLUMNS, row, "remedy") for row in rows], list[Alert])
