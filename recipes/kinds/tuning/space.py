"""The search space of `tune` and `capacity`: the neighbours of a policy that are worth trying."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, Literal, get_args

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import policy_changes
from engine_bridge.protocol.policy import PACING_OFF, Ceilings, Policy
from recipes.kinds.tuning.target import plug_in_keys

Change = dict[str, Any]

# `chunk` and pacing are one part, as they are rival cures for stalls.
Part = Literal["slots", "prefill", "switches"]
PARTS: tuple[Part, ...] = get_args(Part)

_CHUNKS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_SLOTS = (2, 4, 8, 16, 32, 64, 128, 256)
_FARTHEST = 16  # a brief search multiplies or divides a size by at most this
_GAP_PARTS = (0.9, 0.7)
_SHORT_FIRST = 3
_PAIRED_RULES: tuple[Change, ...] = (
    {"decode_priority": "paced", "stretch": 2.0},
    {"prefill_schedule_interval": 4},
)
_RULES: tuple[Change, ...] = (
    *_PAIRED_RULES,
    {"decode_priority": "paced", "stretch": 1.25},
    {"decode_priority": "auto"},
    {"prefill_compute_share": 0.3},
    {"prefill_compute_share": 0.6},
    {"prefill_compute_share": "auto"},
    {"prefill_schedule_interval": 2},
    {"prefill_schedule_interval": 8},
)
_BUILT_IN = ("off", "auto", "paced")


@dataclass(frozen=True, kw_only=True)
class Space:
    ceilings: Ceilings
    try_overlap: bool = False  # the cost model has host time for async scheduling to hide
    try_admission: bool = True  # some request asks for more tokens than it uses
    fixed_keys: Collection[str] = ()
    gap_limit_ms: float | None = None  # of the goal, which gives `step_ms` its numbers
    stock_only: bool = False  # only what vLLM's own flags can set
    brief: bool = False  # only the changes that pay most often, for trials that take long

    def singles(self, policy: Policy, part: Part) -> list[Policy]:
        """The policies that differ from this one in a single change to that part."""
        if part == "slots":
            sizes = _SLOTS if not self.brief else _within_strides(_SLOTS, policy.max_num_seqs)
            return self._allowed(policy, ({"max_num_seqs": slots} for slots in sizes))
        if part == "switches":
            return self._allowed(policy, self._switches(policy))
        if self.brief:
            chunks = [{"chunk": chunk} for chunk in _within_strides(_CHUNKS, policy.chunk)]
            rules = [*self._timed()[:2], _PAIRED_RULES[0]]
            return self._allowed(policy, [*chunks, *rules, *self._plug_ins()])
        between = (policy.chunk * 3 // 4, policy.chunk * 3 // 2) if policy.chunk in _CHUNKS else ()
        chunks = [{"chunk": chunk} for chunk in (*_CHUNKS, *between)]
        rules = [PACING_OFF, *self._timed(), *_RULES, *self._plug_ins()]
        return self._allowed(policy, [*chunks, *rules])

    def pairs(self, policy: Policy) -> list[Policy]:
        """The policies that make two large changes at once, since one may pay only with the
        other."""
        if self.brief:
            return []
        slots, chunk, most = policy.max_num_seqs, policy.chunk, self.ceilings
        strides: list[list[Change]] = [
            [{"max_num_seqs": min(slots * 4, most.max_seats)}],
            [{"chunk": n} for n in (max(1, chunk // 4), min(chunk * 4, most.max_chunk))],
            [self._timed()[0], *_PAIRED_RULES],
            *([switch] for switch in self._switches(policy)),
        ]
        moves = [[move for move in each if self._allowed(policy, [move])] for each in strides]
        both = (one | other for two in combinations(moves, 2) for one, other in product(*two))
        return self._allowed(policy, both)

    def simpler(self, policy: Policy, current: Policy) -> list[Policy]:
        """The policies that undo one of this one's changes to `current`."""
        pacing = {key: getattr(current, key) for key in (*PACING_OFF, "stretch")}
        changed = change_between(current, policy)
        undone = (pacing if key in PACING_OFF else {key: getattr(current, key)} for key in changed)
        return self._allowed(policy, undone)

    def _plug_ins(self) -> list[Change]:
        names = self.ceilings.decode_priorities
        return [{"decode_priority": name} for name in names if name not in _BUILT_IN]

    def _timed(self) -> list[Change]:
        limit = self.gap_limit_ms
        timed = [{"step_ms": f"{part * limit:.2g}"} for part in _GAP_PARTS] if limit else []
        return [*timed, {"step_ms": "auto"}]

    def _switches(self, policy: Policy) -> list[Change]:
        other = "estimate" if policy.admission == "reserve" else "reserve"
        return [
            {"short_first": 0 if policy.short_first else _SHORT_FIRST},
            {"prefix_caching": True},
            *([{"admission": other}] if self.try_admission else []),
            *([{"overlap": not policy.overlap}] if self.try_overlap else []),
        ]

    def _allowed(self, policy: Policy, changes: Iterable[Change]) -> list[Policy]:
        found = []
        for change in changes:
            other = policy.merged(change)
            if policy.decode_priority == "paced" != other.decode_priority:
                other = other.merged({"stretch": Policy().stretch} | change)
            if self.stock_only:
                other = other.merged({"max_num_seqs": min(other.max_num_seqs, other.chunk)})
                if plug_in_keys(other):
                    continue
            try:
                self.ceilings.check(other)
            except BadInput:
                continue
            changed = policy_changes(dict(policy), dict(other))
            if changed and changed.keys().isdisjoint(self.fixed_keys):
                found.append(other)
        return list(dict.fromkeys(found))


def _within_strides(sizes: Iterable[int], size: int) -> list[int]:
    return [each for each in sizes if size / _FARTHEST <= each <= size * _FARTHEST]


def change_between(before: Policy, after: Policy) -> Change:
    """The shortest change that makes `after` of `before`."""
    change = policy_changes(dict(before), dict(after))
    if after.pacing_keys:  # naming one pacing key turns the others off
        change = {k: v for k, v in change.items() if k not in PACING_OFF or k in after.pacing_keys}
    return change
