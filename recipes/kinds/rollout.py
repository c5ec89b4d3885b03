"""The time before and after a switch, where each server switched at a moment of its own."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from recipes.stored import StoredRun
from storage.db.records import Range
from storage.inspect.switches import PolicySwitch
from storage.inspect.timed_ranges import TimedRange, timed_ranges


class Sides(NamedTuple):
    before: list[TimedRange]
    after: list[TimedRange]
    unswitched: list[str]  # the servers that outlasted the rollout and never had its policy


def sides_of(run: StoredRun, rollout: Sequence[PolicySwitch], start: float, end: float) -> Sides:
    """Each server's time between two Unix times, under the policy that it then had.

    A boot that switched gives its earlier time under the old policy and its later time under the
    new. Any other boot, as after a restart, gives its time under either. A server that the rollout
    never reached is on neither side, where it would set unlike servers against each other.
    """
    switched = {switch.boot_id: switch for switch in rollout}
    olds, news = [s.before for s in rollout], [s.after for s in rollout]
    before: list[TimedRange] = []
    after: list[TimedRange] = []
    whole = run.at_any_time()
    for span in whole.spans:
        own = switched.get(span.boot_id)
        for since, until, policy in _periods(whole, span):
            if own is None:
                side = after if policy in news else before if policy in olds else None
            elif until <= own.unix_time:
                side = before if policy == own.before else None
            else:
                side = after if policy == own.after else None
            if side is not None and (since := max(since, start)) < (until := min(until, end)):
                side += timed_ranges(run.history, [span], since, until)
    reached = {s.server for s in rollout} | {whole.boots[p.span.boot_id].server for p in after}
    unswitched = [
        name
        for name, own_run in run.by_server.items()
        if run.is_fleet and name not in reached and own_run.has_steps
        if own_run.unix_times[1] > _settled(rollout, after)
    ]
    before = [each for each in before if whole.boots[each.span.boot_id].server not in unswitched]
    return Sides(before, after, unswitched)


def _settled(rollout: Sequence[PolicySwitch], after: Sequence[TimedRange]) -> float:
    """When the last server came under the new policy. One that had gone by then was replaced."""
    return max([rollout[-1].unix_time, *(each.unix_times[0] for each in after)])


def _periods(run: StoredRun, span: Range) -> Iterator[tuple[float, float, dict[str, Any] | None]]:
    """The Unix times between a boot's switches, each with its policy."""
    switches = [switch for switch in run.switches if switch.boot_id == span.boot_id]
    policies: list[dict[str, Any] | None] = [switch.before for switch in switches]
    policies.append(
        switches[-1].after
        if switches
        else run.history.events.policy_at(span.boot_id, span.last_seq)
    )
    times = pairwise([-math.inf, *(switch.unix_time for switch in switches), math.inf])
    for (since, until), policy in zip(times, policies, strict=True):
        yield since, until, policy
