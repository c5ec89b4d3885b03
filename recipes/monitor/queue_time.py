"""Who caused and who suffered the recent queue time, for findings and alerts."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.lives import RequestLife
from engine_bridge.telemetry.queueing import OnCaused, OnSuffered, QueueBlame, QueueCause

FLOOD_SHARE = 0.6  # of the queue time
FLOOD_WAIT_MS = 1000  # of another tenant's request
_TENANTS_KEPT = 8  # of each second

_ByTenant = dict[str | None, float]
_Times = list[tuple[str | None, float]]


class _Second(NamedTuple):
    end: float
    replica: int
    caused_ms: float
    caused: _Times
    suffered: _Times


class Flood(NamedTuple):
    tenant: str | None
    share: float  # of the queue time, that it caused
    victim: RequestLife  # of another tenant, which waited longest
    waited_ms: float


class QueueTimes:
    """One server's queue time by tenant, second by second. The callbacks hear of it at once."""

    def __init__(self, seconds_kept: int) -> None:
        self.on_caused: OnCaused | None = None
        self.on_suffered: OnSuffered | None = None
        self._seconds_kept = seconds_kept
        self._seconds: deque[_Second] = deque()
        self._caused: defaultdict[int, _ByTenant] = defaultdict(dict)  # by replica
        self._suffered: defaultdict[int, _ByTenant] = defaultdict(dict)
        self.start_afresh(0.0)

    def start_afresh(self, origin: float) -> None:
        """No open request is known any longer. `origin` is added to the events' times."""
        self._blame = QueueBlame(self._add_caused, self._add_suffered)
        self._origin, self._due = origin, -math.inf
        self._policy: Mapping[str, Any] | None = None

    def add(self, event: StepEvent | RequestEvent, policy: Mapping[str, Any]) -> None:
        if policy is not self._policy:
            self._policy = policy
            self._blame.use_policy(policy)
        if isinstance(event, RequestEvent):
            self._blame.on_event(event)
            return
        if event.prefill_tokens:
            self._blame.on_step(event)
        # The events of requests that were admitted as this step began have all come by now.
        if event.started_at >= self._due:
            self._close_second(event.started_at)

    def catch_up(self, events: Sequence[RequestEvent], policy: Mapping[str, Any]) -> None:
        """Take in the requests that are open after a skip. Their waits so far are left out."""
        since = max((event.time for event in events), default=-math.inf)
        self._blame = QueueBlame(self._add_caused, self._add_suffered, since=since)
        self._blame.use_policy(policy)
        for event in events:
            self._blame.on_event(event, earlier=True)
        self._due = -math.inf

    def flood(
        self, lives: Iterable[RequestLife], moment: float, seconds: float, replica: int | None
    ) -> Flood | None:
        """The tenant that both holds the server and fills its queue, if another waits for that."""
        caused: _ByTenant = defaultdict(float)
        suffered: _ByTenant = defaultdict(float)
        total_ms = 0.0
        for second in self._seconds:
            if moment - seconds < second.end <= moment and replica in (None, second.replica):
                total_ms += second.caused_ms
                for tenant, ms in second.caused:
                    caused[tenant] += ms
                for tenant, ms in second.suffered:
                    suffered[tenant] += ms
        if not (total_ms and suffered):
            return None
        tenant, ms = _largest(caused)[0]
        if ms < FLOOD_SHARE * total_ms or _largest(suffered)[0][0] != tenant:
            return None
        waits = (
            (min(left, moment) - life.first_seen, life)
            for life in lives
            if life.user != tenant and replica in (None, life.replica)
            for left in [life.admitted or life.ended or moment]
            if left > moment - seconds
        )
        waited_s, victim = max(waits, key=lambda each: each[0], default=(0.0, None))
        if victim and waited_s * 1000 >= FLOOD_WAIT_MS:
            return Flood(tenant, ms / total_ms, victim, waited_s * 1000)
        return None

    def _close_second(self, time: float) -> None:
        self._blame.settle(time)
        self._due = time + 1
        for replica, caused in self._caused.items():
            most = _largest(caused), _largest(self._suffered[replica])
            self._seconds.append(_Second(self._origin + time, replica, sum(caused.values()), *most))
        self._caused.clear()
        self._suffered.clear()
        while self._seconds and self._seconds[0].end < self._origin + time - self._seconds_kept:
            self._seconds.popleft()

    def _add_caused(self, holder: RequestEvent, cause: QueueCause, ms: float) -> None:
        by_tenant = self._caused[holder.replica]
        by_tenant[holder.user] = by_tenant.get(holder.user, 0) + ms
        if self.on_caused:
            self.on_caused(holder, cause, ms)

    def _add_suffered(self, waiter: RequestEvent, ms: float) -> None:
        by_tenant = self._suffered[waiter.replica]
        by_tenant[waiter.user] = by_tenant.get(waiter.user, 0) + ms
        if self.on_suffered:
            self.on_suffered(waiter, ms)


def _largest(by_tenant: _ByTenant) -> _Times:
    return sorted(by_tenant.items(), key=itemgetter(1), reverse=True)[:_TENANTS_KEPT]
