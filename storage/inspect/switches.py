"""A run's policy switches."""

from typing import Any, NamedTuple

import msgspec

from engine_bridge.protocol.events import policy_changes
from storage.history import History


class PolicySwitch(NamedTuple):
    unix_time: float
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def change(self) -> dict[str, Any]:
        return policy_changes(self.before, self.after)


def policy_switches(history: History, run_id: int) -> list[PolicySwitch]:
    """The run's switches that changed something, in order."""
    rows = history.database.rows(
        'SELECT unix_time, "before", "after" FROM policy_changes'
        ' WHERE run_id = ? AND "before" != "after" ORDER BY unix_time',
        run_id,
    )
    return [PolicySwitch(at, *map(msgspec.json.decode, policies)) for at, *policies in rows]
