"""A run's policy switches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from engine_bridge.protocol.events import policy_changes
from storage.db.records import Range
from storage.history import History


class PolicySwitch(NamedTuple):
    number: int  # in its whole run, from 1
    unix_time: float
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def change(self) -> dict[str, Any]:
        return policy_changes(self.before, self.after)


def policy_switches(history: History, run_id: int, spans: Sequence[Range]) -> list[PolicySwitch]:
    """The switches in these spans of the run that changed something, in order."""
    rows = history.database.rows(
        'SELECT boot_id, seq, unix_time, "before", "after" FROM policy_changes'
        ' WHERE run_id = ? AND "before" != "after" ORDER BY unix_time',
        run_id,
    )
    return [
        PolicySwitch(number, unix_time, *map(msgspec.json.decode, policies))
        for number, (boot_id, seq, unix_time, *policies) in enumerate(rows, 1)
        if any(s.boot_id == boot_id and s.first_seq <= seq <= s.last_seq for s in spans)
    ]
