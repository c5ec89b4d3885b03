"""The policies worth trying. Each is a change to another policy."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import policy_changes
from engine_bridge.protocol.policy import PACING_OFF, Ceilings, Policy

Change = dict[str, Any]

_CHUNKS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_SEATS = (2, 4, 8, 16, 32, 64, 128, 256)
_GAP_PARTS = (0.9, 0.7)
_SHORT_FIRST = (0, 3)
_RULES: tuple[Change, ...] = (
    {"step_ms": "auto"},
    {"decode_priority": "paced", "stretch": 1.25},
    {"decode_priority": "paced", "stretch": 2.0},
    {"decode_priority": "auto"},
    {"prefill_compute_share": 0.3},
    {"prefill_compute_share": 0.6},
    {"prefill_compute_share": "auto"},
    {"prefill_schedule_interval": 2},
    {"prefill_schedule_interval": 4},
    {"prefill_schedule_interval": 8},
)
_BUILT_IN = ("off", "auto", "paced")


@dataclass(frozen=True)
class Space:
    ceilings: Ceilings
    try_overlap: bool  # true if the cost model has host time for overlap to hide
    fixed_keys: Collection[str] = ()
    gap_limit_ms: float | None = None  # of the goal, which gives `step_ms` its numbers

    def neighbours(self, policy: Policy) -> list[list[Policy]]:
        """For each part of the policy, the policies that differ from it in that part alone."""
        return [
            [other for change in changes if (other := self._allowed(policy, change))]
            for changes in self._axes(policy)
        ]

    def _axes(self, policy: Policy) -> Iterator[list[Change]]:
        between = (policy.chunk * 3 // 4, policy.chunk * 3 // 2) if policy.chunk in _CHUNKS else ()
        yield [{"chunk": chunk} for chunk in (*_CHUNKS, *between)]
        yield [{"max_num_seqs": seats} for seats in _SEATS]
        plug_ins = [name for name in self.ceilings.decode_priorities if name not in _BUILT_IN]
        limit = self.gap_limit_ms
        timed = [{"step_ms": f"{part * limit:.2g}"} for part in _GAP_PARTS] if limit else []
        yield [dict(PACING_OFF), *timed, *_RULES, *({"decode_priority": name} for name in plug_ins)]
        yield [{"short_first": weight} for weight in _SHORT_FIRST]
        yield [
            {"admission": "estimate" if policy.admission == "reserve" else "reserve"},
            {"prefix_caching": True},
            *([{"overlap": not policy.overlap}] if self.try_overlap else []),
        ]

    def _allowed(self, policy: Policy, change: Change) -> Policy | None:
        other = policy.merged(change)
        try:
            self.ceilings.check(other)
        except BadInput:
            return None
        changed = policy_changes(dict(policy), dict(other))
        return other if changed and changed.keys().isdisjoint(self.fixed_keys) else None


def change_between(before: Policy, after: Policy) -> Change:
    """The shortest change that makes `after` of `before`."""
    change = policy_changes(dict(before), dict(after))
    if after.pacing_keys:  # naming one pacing key turns the others off
        change = {k: v for k, v in change.items() if k not in PACING_OFF or k in after.pacing_keys}
    return change
