"""Runs a workload on engines whose clocks jump from one event to the next."""

import heapq
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import Event
from engine_bridge.scheduling.routing import Router
from engine_bridge.step.request import NewRequest, StepOutput, Token
from engine_bridge.support.clocks import VirtualClock
from recipes.results.metrics import CallEnding
from recipes.workloads.calls import Action, Call, Cancel, OnFraction, Workload
from recipes.workloads.limits import OpenPrompts
from recipes.workloads.prompts import Renderer

# At one moment, a step's tokens arrive, then clients act on them, then the next step is planned.
_TOKENS, _CLIENTS, _PLAN = range(3)
_STEPS_PER_TURN, _TURNS_PER_REPORT = 32, 64
_APART_S = 1e-9
_TOKEN_BYTES = 8

_ENDINGS: dict[str, CallEnding] = {"stop": "completed", "length": "completed", "oom": "oom"}


@dataclass(slots=True, eq=False)
class VirtualReplica:
    engine: Engine
    clock: VirtualClock
    stepping: bool = False
    open_requests: int = 0


class VirtualTarget:
    """Runs one trial as a discrete-event simulation, around the real engine."""

    def __init__(
        self,
        replicas: Sequence[VirtualReplica],
        workload: Workload,
        timeout_s: float | None,
        transit_s: float = 0.0,
    ) -> None:
        self._replicas = replicas
        self._workload = workload
        self._timeout_s = timeout_s
        self._transit_s = transit_s
        info = replicas[0].engine.executor.info
        self._drafts = info.draft_tokens > 0
        self._renderer = Renderer(info.vocab_size)
        self._router = Router(info.blocks * info.layout.page_tokens)
        self._origin = max(replica.clock.now for replica in replicas)
        self._now = 0.0
        self._agenda: list[tuple[float, int, int, Callable[[Any], None], object]] = []
        self._order = count()
        self._open: dict[str, Call] = {}
        self._open_prompts = OpenPrompts()
        self._homes: dict[Call, VirtualReplica] = {}
        self._awaiting_milestone: list[Call] = []
        # Consecutive steps mostly serve the same requests, so their tokens are buffered here.
        self._served: list[str] = []
        self._times = array("d")
        self._tokens: list[Token] = []
        self._act(workload.start())

    def run(self, on_fraction: OnFraction, until: float = math.inf) -> list[Event]:
        """Fills in the workload's calls, and returns the engines' events. It can go on later."""
        agenda, turns = self._agenda, 0
        if until < math.inf:  # so that no replica runs its steps beyond it
            self._at(until, _CLIENTS, lambda _: None, None)
        while agenda and agenda[0][0] <= until:
            self._now, _, _, handler, argument = heapq.heappop(agenda)
            handler(argument)
            turns += 1
            if not turns % _TURNS_PER_REPORT:
                on_fraction(self._workload.progress())
        each = [replica.engine.take_events() for replica in self._replicas]
        return each[0] if len(each) == 1 else list(heapq.merge(*each, key=attrgetter("time")))

    def _at(
        self, moment: float, rank: int, handler: Callable[[Any], None], argument: object
    ) -> None:
        heapq.heappush(self._agenda, (moment, rank, next(self._order), handler, argument))

    def _act(self, actions: list[Action]) -> None:
        for place, action in enumerate(actions):
            if isinstance(action, Cancel):
                self._at(self._now, _CLIENTS, self._give_up, (action.call, "cancelled", None))
            else:
                # Over a wire no two arrive together: the first of a burst starts a step alone.
                delay = self._transit_s and self._transit_s + place * _APART_S
                self._at(action.send_at + delay, _CLIENTS, self._send, action)

    def _send(self, call: Call) -> None:
        prompt = self._renderer.tokens(call.spec)
        replica = self._route(prompt)
        arrived_at = self._origin + self._now
        if not replica.stepping:
            replica.clock.wait_until(arrived_at)
        spec, call.sent = call.spec, self._now - self._transit_s
        stop_after = spec.output_tokens or spec.likely_tokens
        request = NewRequest(
            call.name,
            prompt,
            spec.max_tokens,
            ignore_eos=spec.output_tokens == spec.max_tokens,
            client_id=call.name,
            priority=spec.priority,
            arrived_at=arrived_at,
            stop_after=stop_after if stop_after and stop_after < spec.max_tokens else None,
        )
        call.prompt_tokens = len(prompt)
        self._open_prompts.add(len(prompt) * _TOKEN_BYTES)
        self._open[call.name], self._homes[call] = call, replica
        replica.open_requests += 1
        try:
            replica.engine.add(request)
        except BadInput as refusal:
            self._end(call, "unsupported", str(refusal))
            return
        if call.milestone:
            self._awaiting_milestone.append(call)
        if self._timeout_s:
            expiry = call, "timeout", f"no end within {self._timeout_s:g} s"
            self._at(self._now + self._timeout_s, _CLIENTS, self._give_up, expiry)
        if not replica.stepping:
            replica.stepping = True
            self._at(self._now, _PLAN, self._step, replica)

    def _route(self, prompt: list[int]) -> VirtualReplica:
        replicas = self._replicas
        if len(replicas) == 1:
            return replicas[0]
        loads = {number: replica.open_requests for number, replica in enumerate(replicas)}
        return replicas[self._router.choose(loads, prompt, replicas[0].engine.policy.max_num_seqs)]

    def _give_up(self, order: tuple[Call, CallEnding, str | None]) -> None:
        call = order[0]
        if call.ending is None:
            self._homes[call].engine.cancel(call.name)
            self._end(*order)

    def _step(self, replica: VirtualReplica) -> None:
        """Run the replica's steps back to back, until something on the agenda is due first."""
        agenda, engine = self._agenda, replica.engine
        for _ in range(_STEPS_PER_TURN):
            if engine.idle:
                replica.stepping = False
                return
            output = engine.step()
            ends = max(self._now, replica.clock.now - self._origin)
            if output.endings or self._awaiting_milestone or (agenda and agenda[0][0] <= ends):
                self._at(ends, _TOKENS, self._deliver, output)
                break
            self._now = ends
            self._deliver(output)
        self._at(ends, _PLAN, self._step, replica)

    def _deliver(self, output: StepOutput) -> None:
        # With drafts a request may have several tokens in a step, which must stay in order.
        if output.request_ids != self._served or self._drafts:
            self._flush_tokens()
            self._served = output.request_ids
        self._times.append(self._now)
        self._tokens += output.tokens
        if self._awaiting_milestone:
            self._flush_tokens()
            for call in [
                c for c in self._awaiting_milestone if len(c.tokens) >= c.milestone or c.ending
            ]:
                self._awaiting_milestone.remove(call)
                self._act(self._workload.reached(call, self._now))
        for ending in output.endings:
            if ended := self._open.get(ending.request_id):
                self._end(ended, _ENDINGS.get(ending.outcome, "failed"), ending.error)

    def _flush_tokens(self) -> None:
        for place, name in enumerate(self._served if self._times else ()):
            if call := self._open.get(name):
                call.chunk_times += self._times
                call.tokens += [token.id for token in self._tokens[place :: len(self._served)]]
        del self._times[:], self._tokens[:]

    def _end(self, call: Call, ending: CallEnding, error: str | None) -> None:
        self._flush_tokens()
        del self._open[call.name]
        self._open_prompts.remove((call.prompt_tokens or 0) * _TOKEN_BYTES)
        self._homes.pop(call).open_requests -= 1
        call.output_tokens = len(call.tokens)
        call.end(self._now, ending, error)
        self._act(self._workload.ended(call, self._now))
