"""A run's policy switches."""

from typing import Any, NamedTuple

import msgspec

from engine_bridge.protocol.events import policy_changes
from storage.history import History
from storage.inspect.stretches import Part, view_of


class PolicySwitch(NamedTuple):
    unix_time: float
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def change(self) -> dict[str, Any]:
        return policy_changes(self.before, self.after)


def policy_switches(history: History, run_id: int, part: Part = None) -> list[PolicySwitch]:
    """The run's switches that changed something, in order."""
    rows = history.database.rows(
        'SELECT unix_time, "before", "after"'
        f" FROM {view_of(history, 'policy_changes', run_id, part)}"
        ' WHERE "before" != "after" ORDER BY unix_time'
    )
    return [PolicySwitch(at, *map(msgspec.json.decode, policies)) for at, *policies in rows]
