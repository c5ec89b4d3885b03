"""Running totals for Prometheus. A `State` forgets after a minute, and at each restart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.gaps import is_between_steps
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.lives import RequestLife, RequestLives, Waits
from engine_bridge.telemetry.queueing import QueueCause
from engine_bridge.telemetry.steps import mask_bound
from engine_bridge.telemetry.window import WAITS_FROM_ARRIVAL, Window, waits_of
from recipes.monitor.tenant_labels import TenantLabels

STALL_CAUSES = ("prompt", "preemption", "grammar", "between_steps")


@dataclass(slots=True)
class TenantTotals:
    """On one server, by the rules of `stepdeck clients`."""

    requests: int = 0
    stall_caused_ms: float = 0.0
    stall_suffered_ms: float = 0.0
    queue_caused_ms: float = 0.0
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


class ServerTotals:
    """One server's, across its restarts. Time counts once for each request that it held up."""

    def __init__(self, tenants: Tenants) -> None:
        self.stall_ms = dict.fromkeys(STALL_CAUSES, 0.0)
        self.queue_ms = dict.fromkeys(get_args(QueueCause), 0.0)
        self.by_tenant: defaultdict[str, TenantTotals] = defaultdict(TenantTotals)
        self._tenants = tenants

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

    def add_queue_caused(self, holder: RequestEvent, cause: QueueCause, ms: float) -> None:
        self.queue_ms[cause] += ms
        self._of(holder.user).queue_caused_ms += ms

    def add_queue_suffered(self, waiter: RequestEvent, ms: float) -> None:
        self._of(waiter.user).queue_suffered_ms += ms

    def add_request(self, event: RequestEvent, life: RequestLife) -> None:
        if event.phase == "arrival":
            self._tenants.labels.weigh(life.user, life.prompt_tokens)
            self._of(life.user).requests += 1
        elif event.phase == "end":
            self._tenants.labels.weigh(life.user, life.output_tokens)
            self._of(life.user).stall_suffered_ms += life.stalled_ms
            self._tenants.add_ended(life, event.time)

    def _of(self, user: str | None) -> TenantTotals:
        return self.by_tenant[self._tenants.labels.of(user)]

    def _blame_prompts(self, step: StepEvent, ms: float, lives: RequestLives) -> None:
        if not (step.prefill_tokens and step.decode_reqs):
            return
        self.stall_ms["prompt"] += (held_ms := ms * step.decode_reqs)
        for span in step.prefills:
            life = lives.find(span.request_id)
            tenant = self._of(life.user if life else None)
            tenant.stall_caused_ms += held_ms * span.tokens / step.prefill_tokens
