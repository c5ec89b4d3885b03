"""A run's policy switches."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.json import decode

from engine_bridge.protocol.events import policy_changes
from storage.db.records import Range
from storage.history import History


class PolicySwitch(NamedTuple):
    number: int  # in its whole run, from 1. The switches of a rollout share one
    unix_time: float
    before: dict[str, Any]
    after: dict[str, Any]
    server: str = ""
    boot_id: str = ""

    @property
    def change(self) -> dict[str, Any]:
        return policy_changes(self.before, self.after)


def policy_switches(
    history: History, run_id: int, spans: Sequence[Range], *, of_fleet: bool = False
) -> list[PolicySwitch]:
    """The switches in these spans of the run that changed something, in order of time."""
    rows = history.database.rows(
        'SELECT server, boot_id, seq, unix_time, "before", "after" FROM policy_changes'
        ' WHERE run_id = ? AND "before" != "after" ORDER BY unix_time',
        run_id,
    )
    switches = [
        PolicySwitch(number, unix_time, decode(old), decode(new), server, boot_id)
        for number, (server, boot_id, _, unix_time, old, new) in enumerate(rows, 1)
    ]
    if of_fleet:
        switches = _numbered_by_rollout(switches)
    return [
        switch
        for switch, (_, boot_id, seq, *_) in zip(switches, rows, strict=True)
        if any(s.boot_id == boot_id and s.first_seq <= seq <= s.last_seq for s in spans)
    ]


def rollouts(switches: Iterable[PolicySwitch]) -> dict[int, list[PolicySwitch]]:
    """The switches by their number, in rising order."""
    found: dict[int, list[PolicySwitch]] = {}
    for switch in switches:
        found.setdefault(switch.number, []).append(switch)
    return dict(sorted(found.items()))


def change_of(rollout: Sequence[PolicySwitch]) -> dict[str, Any]:
    return {key: value for switch in rollout for key, value in switch.change.items()}


def _numbered_by_rollout(switches: Sequence[PolicySwitch]) -> list[PolicySwitch]:
    """A rollout is one change on several servers. It takes in each server that gets that change,
    as a restarted one may much later, until one of its servers switches again."""
    numbered, count = [], 0
    under_way: dict[int, list[PolicySwitch]] = {}
    for switch in switches:
        under_way = {
            number: rollout
            for number, rollout in under_way.items()
            if all(earlier.boot_id != switch.boot_id for earlier in rollout)
        }
        alike = (number for number, rollout in under_way.items() if _is_alike(rollout[0], switch))
        number = max(alike, default=count + 1)
        count = max(count, number)
        under_way.setdefault(number, []).append(switch)
        numbered.append(switch._replace(number=number))
    return numbered


def _is_alike(first: PolicySwitch, second: PolicySwitch) -> bool:
    """Whether one command made both. A server may have had some of its values already."""
    keys = first.change.keys() | second.change.keys()
    overlap = first.change.keys() & second.change.keys()
    return bool(overlap) and all(first.after.get(key) == second.after.get(key) for key in keys)
