"""Runs a workload on simulated engines, in virtual time."""

import heapq
import math
from array import array
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

import numpy as np

from engine_bridge.core.repeating import RepeatingEngine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import Event
from engine_bridge.scheduling.routing import Router, Routing
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.executor import reply_to
from engine_bridge.step.request import NewRequest, StepOutput
from engine_bridge.support.clocks import VirtualClock
from recipes.load.targets.warming import warm_caches
from recipes.load.workloads.calls import Action, Call, CallEnding, Cancel, OnFraction, Workload
from recipes.load.workloads.limits import OpenPrompts
from recipes.load.workloads.prompts import Renderer

# At one moment, a step's tokens arrive, then clients act on them, then the next step is planned.
# These are the tie-breaks in the event queue. That of a step's tokens is its replica's index.
_CLIENTS, _PLAN = 2**30, 2**30 + 1
_EVENTS_PER_REPORT = 1024
_BURST_SPACING_S = 1e-9
_TOKEN_BYTES = 8  # in the prompt as it was given, and in its request

_ENDINGS: dict[str, CallEnding] = {"stop": "completed", "length": "completed", "oom": "oom"}


class Delays(NamedTuple):
    """What a request waits for outside the engine core."""

    transit_s: float = 0.0  # between its client and the API server, there and back
    transit_stream_s: float = 0.0
    intake_s: float = 0.0  # from arrival at the API server to the scheduler
    intake_token_s: float = 0.0

    @classmethod
    def of(cls, cost: CostModel) -> Self:
        times = cost.transit_ms, cost.transit_stream_ms, cost.intake_ms, cost.intake_token_ms
        return cls(*(ms / 1000 for ms in times))

    def intake_of(self, call: Call) -> float:
        if not self.intake_token_s:
            return self.intake_s
        return self.intake_s + self.intake_token_s * (call.spec.prompt_tokens or 0)


_NO_DELAYS = Delays()


@dataclass(slots=True, eq=False)
class VirtualReplica:
    engine: RepeatingEngine
    clock: VirtualClock
    stepping: bool = False
    open_requests: int = 0
    repeats: int = 0  # how many times the started step could repeat unchanged
    wakes_at: float | None = None  # when to finish that step, if it is deferred


class VirtualTarget:
    """Runs one trial as a discrete-event simulation, around the real engine."""

    def __init__(
        self,
        replicas: Sequence[VirtualReplica],
        workload: Workload,
        timeout_s: float | None,
        delays: Delays = _NO_DELAYS,
        routing: Routing = "prefix",
    ) -> None:
        self._replicas = replicas
        self._workload = workload
        self._timeout_s = timeout_s
        self._delays = delays
        info = replicas[0].engine.executor.info
        self._renderer = Renderer(info.vocab_size, reply_to=reply_to)
        self._router = Router(info.blocks * info.layout.page_tokens, routing)
        warm_caches(
            [replica.engine for replica in replicas], workload.warm, self._renderer, self._router
        )
        self._origin = max(replica.clock.now for replica in replicas)
        self._now = 0.0
        self._until = math.inf
        self._agenda: list[tuple[float, int, int, Callable[[Any], None], object]] = []
        self._order = count()
        self._open: dict[str, Call] = {}
        self._open_prompts = OpenPrompts()
        # Each open call's replica, and its token ids there.
        self._placements: dict[Call, tuple[VirtualReplica, MutableSequence[int]]] = {}
        self._late_s: dict[Call, float] = {}  # each call's streaming delay
        self._awaiting_milestone: list[Call] = []
        self._act(workload.start())

    def run(self, on_fraction: OnFraction, until: float = math.inf) -> list[Event]:
        """Simulate up to `until`, fill in the workload's calls, and return the engines' events.

        Call it again to continue.
        """
        agenda, handled = self._agenda, 0
        self._until = until
        while agenda and agenda[0][0] <= until:
            self._now, _, _, handler, argument = heapq.heappop(agenda)
            handler(argument)
            handled += 1
            if not handled % _EVENTS_PER_REPORT:
                on_fraction(self._workload.progress())
        each = [replica.engine.take_events() for replica in self._replicas]
        return each[0] if len(each) == 1 else list(heapq.merge(*each, key=attrgetter("time")))

    def _at(
        self, moment: float, tie_break: int, handler: Callable[[Any], None], argument: object
    ) -> None:
        heapq.heappush(self._agenda, (moment, tie_break, next(self._order), handler, argument))

    def _act(self, actions: list[Action]) -> None:
        for place, action in enumerate(actions):
            if isinstance(action, Cancel):
                self._at(self._now, _CLIENTS, self._abort, (action.call, "cancelled", None))
            else:
                # Over a wire no two arrive together: the first of a burst starts a step alone.
                delay = self._delays.transit_s + self._delays.intake_of(action)
                delay = delay and delay + place * _BURST_SPACING_S
                self._at(action.send_at + delay, _CLIENTS, self._send, action)

    def _send(self, call: Call) -> None:
        prompt = self._renderer.tokens(call.spec)
        replica = (
            self._route(prompt) if call.spec.replica is None else self._replicas[call.spec.replica]
        )
        self._interrupt(replica)
        if not replica.stepping:
            replica.clock.wait_until(self._origin + self._now)
        at_api_server = self._now - self._delays.intake_of(call)
        spec, name, call.sent = call.spec, call.name, at_api_server - self._delays.transit_s
        stop_after = spec.output_tokens or spec.likely_tokens
        request = NewRequest(
            name,
            cast("list[int]", prompt),
            spec.max_tokens,
            ignore_eos=spec.output_tokens == spec.max_tokens,
            client_id=name,
            user=spec.user,
            priority=spec.priority,
            arrived_at=self._origin + at_api_server,
            stop_after=stop_after if stop_after and stop_after < spec.max_tokens else None,
        )
        call.prompt_tokens = len(prompt)
        self._open_prompts.add(len(prompt) * _TOKEN_BYTES)
        self._open[name], self._placements[call] = call, (replica, [])
        if late_s := self._delays.transit_stream_s * replica.open_requests:
            self._late_s[call] = late_s
        replica.open_requests += 1
        try:
            replica.engine.add(request)
        except BadInput as refusal:
            self._end(call, "unsupported", str(refusal))
            return
        self._placements[call] = replica, replica.engine.tokens_of(name)
        if call.milestone:
            self._awaiting_milestone.append(call)
        if self._timeout_s:
            expiry = call, "timeout", f"no end within {self._timeout_s:g} s"
            self._at(self._now + self._timeout_s, _CLIENTS, self._abort, expiry)
        if not replica.stepping:
            replica.stepping = True
            self._at(self._now, _PLAN, self._step, replica)

    def _route(self, prompt: Sequence[int]) -> VirtualReplica:
        replicas = self._replicas
        if len(replicas) == 1:
            return replicas[0]
        loads = {number: replica.open_requests for number, replica in enumerate(replicas)}
        return replicas[self._router.choose(loads, prompt, replicas[0].engine.policy.max_num_seqs)]

    def _abort(self, order: tuple[Call, CallEnding, str | None]) -> None:
        call = order[0]
        if call.ending is None:
            replica, _ = self._placements[call]
            self._interrupt(replica)
            replica.engine.cancel(call.name)
            self._end(*order)

    def _step(self, replica: VirtualReplica) -> None:
        """Start a step. Its identical repeats are run in bulk, up to the next client event."""
        engine = replica.engine
        if engine.idle:
            replica.stepping = False
            return
        repeats = engine.start()
        replica.repeats = 0 if self._awaiting_milestone else repeats
        if replica.repeats:
            wakes_at = min(self._now + engine.executor.least_s(repeats), self._until)
            if self._next_event_at() < wakes_at:
                replica.wakes_at = wakes_at
                self._at(wakes_at, _PLAN, self._wake, replica)
                return
        self._finish(replica, self._next_event_at())

    def _next_event_at(self) -> float:
        return min(self._agenda[0][0], self._until) if self._agenda else self._until

    def _wake(self, replica: VirtualReplica) -> None:
        if replica.wakes_at == self._now:
            self._finish(replica, self._next_event_at())

    def _interrupt(self, replica: VirtualReplica) -> None:
        """Bring the replica's engine up to now, before a client deals with it."""
        if replica.wakes_at is not None:
            self._finish(replica, self._now)

    def _finish(self, replica: VirtualReplica, before: float) -> None:
        """Run the step's repeats that end before `before`, and then one more step to its end."""
        replica.wakes_at, origin = None, self._origin
        if replica.repeats:
            served, ends = replica.engine.repeat(replica.repeats, lambda at: at - origin < before)
            times = array("d", [end - origin for end in ends])
            for call in filter(None, map(self._open.get, served)):
                call.chunk_times += times
        output = replica.engine.finish()
        if (end := replica.clock.now - origin) > self._now:
            self._at(end, replica.engine.replica, self._deliver, output)
        else:
            self._deliver(output)
        self._at(max(end, self._now), _PLAN, self._step, replica)

    def _deliver(self, output: StepOutput) -> None:
        now = self._now
        for call in filter(None, map(self._open.get, output.request_ids)):
            call.chunk_times.append(now)
        if self._awaiting_milestone:
            for call in [
                c for c in self._awaiting_milestone if len(c.chunk_times) >= c.milestone or c.ending
            ]:
                self._awaiting_milestone.remove(call)
                self._act(self._workload.reached(call, now))
        for ending in output.endings:
            if ended := self._open.get(ending.request_id):
                self._end(ended, _ENDINGS.get(ending.outcome, "failed"), ending.error)

    def _end(self, call: Call, ending: CallEnding, error: str | None) -> None:
        del self._open[call.name]
        prompt, (replica, tokens) = call.prompt_tokens or 0, self._placements.pop(call)
        self._open_prompts.remove(prompt * _TOKEN_BYTES)
        replica.open_requests -= 1
        call.output_tokens = len(call.chunk_times)
        call.tokens = tokens[prompt : prompt + call.output_tokens]
        if late_s := self._late_s.pop(call, 0.0):
            np.asarray(call.chunk_times)[:] += late_s
        call.end(self._now + late_s, ending, error)
        self._act(self._workload.ended(call, self._now + late_s))
