"""Running totals for Prometheus. A `State` forgets after a minute, and at each restart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.gaps import is_between_steps
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.lives import RequestLife, RequestLives, Waits
from engine_bridge.telemetry.steps import mask_bound
from engine_bridge.telemetry.window import WAITS_FROM_ARRIVAL, Window, waits_of
from recipes.monitor.buckets import FULL_POOL
from recipes.monitor.tenant_labels import TenantLabels

STALL_CAUSES = ("prompt", "preemption", "grammar", "between_steps")
QUEUE_CAUSES = ("batch_slots", "kv_pool", "prompt", "pacing", "other")


class Capacity(NamedTuple):
    """A replica's."""

    slots: int | None
    kv_blocks: int


@dataclass(slots=True)
class TenantTotals:
    """On one server, by the rules of `stepdeck clients`."""

    requests: int = 0
    stall_caused_ms: float = 0.0
    stall_suffered_ms: float = 0.0
    queue_suffered_ms: float = 0.0


class Tenants:
    """What the servers' totals share: the tenants' labels, and their ended requests."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self.labels = TenantLabels()
        of_requests = (*WAITS_FROM_ARRIVAL, "tpot")
        self.limits = [each for each in limits if each.definition.family in of_requests]
        self.ended: defaultdict[str, Window] = defaultdict(Window)
        self._latencies = {each.definition.family for each in self.limits}

    def add_ended(self, life: RequestLife, now: float) -> None:
        if self.limits:
            window = self.ended[self.labels.of(life.user)]
            window.add_outcome(life.state)
            for wait in waits_of(life, now):
                if wait.latency in self._latencies:
                    window.add_wait(wait)

    def review(self, servers: Iterable["ServerTotals"]) -> None:
        """Let heavier tenants take the labels of lighter ones, whose totals are dropped."""
        self.labels.review()
        in_use = self.labels.in_use
        tables: list[dict[str, Any]] = [self.ended, *(server.by_tenant for server in servers)]
        for table in tables:
            for label in table.keys() - in_use:
                del table[label]


@dataclass(slots=True)
class _Queue:
    """A replica's requests that await their first admission."""

    ids: set[str] = field(default_factory=set)
    waited_ms: float = 0.0  # by all of them, since the last step
    until: float = 0.0

    def advance(self, time: float) -> None:
        self.waited_ms += 1000 * max(time - self.until, 0) * len(self.ids)
        self.until = max(time, self.until)

    def join(self, request_id: str, time: float) -> None:
        self.advance(time)
        self.ids.add(request_id)
        self.waited_ms += 1000 * (self.until - time)

    def leave(self, request_id: str, time: float) -> None:
        self.advance(time)
        self.ids.remove(request_id)
        self.waited_ms -= 1000 * (self.until - time)


class ServerTotals:
    """One server's, across its restarts. Time counts once for each request that it held up."""

    def __init__(self, tenants: Tenants) -> None:
        self.stall_ms = dict.fromkeys(STALL_CAUSES, 0.0)
        self.queue_ms = dict.fromkeys(QUEUE_CAUSES, 0.0)
        self.by_tenant: defaultdict[str, TenantTotals] = defaultdict(TenantTotals)
        self._tenants = tenants
        self._queues: defaultdict[int, _Queue] = defaultdict(_Queue)

    def lose_track(self) -> None:
        """Events were missed, or the server has restarted."""
        self._queues.clear()

    def add_step(self, step: StepEvent, waits: Waits, lives: RequestLives) -> None:
        if step.prefill_tokens:
            self._blame_prompts(step, step.work_ms, lives)
            if shortened := waits.shortened:
                self._blame_prompts(shortened, -(shortened.lent_ms or 0), lives)
            self.stall_ms["preemption"] += sum(ms for _, ms in waits.resumed)
        elif step.mask_ms and mask_bound(step):
            self.stall_ms["grammar"] += step.mask_ms * step.decode_reqs
        if (gap_ms := waits.decodes_ms) and is_between_steps(step, gap_ms):
            self.stall_ms["between_steps"] += (gap_ms - step.duration_ms) * step.decode_reqs

    def has_queue(self, replica: int) -> bool:
        queue = self._queues[replica]
        return bool(queue.ids or queue.waited_ms)

    def add_queue_time(self, step: StepEvent, capacity: Capacity) -> None:
        """Charge the waiting since the last step to whatever limited this one."""
        queue = self._queues[step.replica]
        queue.advance(step.time)
        self.queue_ms[_queue_cause(step, capacity)] += queue.waited_ms
        queue.waited_ms = 0.0

    def add_request(self, event: RequestEvent, life: RequestLife, capacity: Capacity) -> None:
        if event.phase == "arrival":
            self._tenants.labels.weigh(life.user, life.prompt_tokens)
            self._of(life).requests += 1
            # An engine tells of an arrival only after the step during which it came.
            since, last = event.time, life.counters.launches.last
            if last and last.time > since:
                self.queue_ms[_queue_cause(last, capacity)] += 1000 * (last.time - since)
                since = last.time
            self._queues[event.replica].join(life.id, since)
            return
        for queue in self._queues.values():  # a request may be moved to another replica
            if life.id in queue.ids:
                queue.leave(life.id, event.time)
                self._of(life).queue_suffered_ms += life.queued_ms(event.time) or 0
        if event.phase == "end":
            self._tenants.labels.weigh(life.user, life.output_tokens)
            self._of(life).stall_suffered_ms += life.stalled_ms
            self._tenants.add_ended(life, event.time)

    def _of(self, life: RequestLife | None) -> TenantTotals:
        return self.by_tenant[self._tenants.labels.of(life.user if life else None)]

    def _blame_prompts(self, step: StepEvent, ms: float, lives: RequestLives) -> None:
        if not (step.prefill_tokens and step.decode_reqs):
            return
        self.stall_ms["prompt"] += (held_ms := ms * step.decode_reqs)
        for span in step.prefills:
            tenant = self._of(lives.find(span.request_id))
            tenant.stall_caused_ms += held_ms * span.tokens / step.prefill_tokens


def _queue_cause(step: StepEvent, capacity: Capacity) -> str:
    if capacity.slots and step.running >= capacity.slots:
        return "batch_slots"
    if step.waiting and 0 < FULL_POOL * capacity.kv_blocks <= step.kv_used_blocks:
        return "kv_pool"
    if step.prefill_tokens:
        return "prompt"
    return "pacing" if step.contended else "other"
