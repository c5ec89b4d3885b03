"""Data-parallel replicas in lockstep: each step ends in one all-gather among them."""

import hmac
from collections.abc import Callable, Sequence

from engine_bridge.core.engine import Engine
from engine_bridge.native.engine_core.wire import EngineCoreConfig
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.step.request import StepOutput

# Sends one row of integers, and returns every replica's in order.
Gather = Callable[[Sequence[int]], list[list[int]]]


class Lockstep:
    """Steps a replica together with the others. While any is busy, idle ones join each exchange.

    With each request the API server sends every replica a new wave number. The replicas rest only
    when none is busy and all have the same number, so a replica that wakes never waits alone.
    """

    def __init__(
        self, engine: Engine, gather: Gather, config: EngineCoreConfig, share_timings: bool
    ) -> None:
        self._engine = engine
        self._gather = gather
        self._replica = config.replica
        self._key = config.group_key
        self._counter = engine.step_counter
        self._exchanges = 0
        self._wave = 0
        self._stepping = False
        self._exchanged = False
        self._failure: Unavailable | None = None
        if share_timings:
            engine.share_timing = self._slowest

    @property
    def resting(self) -> bool:
        return self._engine.idle and not self._stepping

    def wake(self, wave: int) -> None:
        self._wave = wave
        self._stepping = True

    def step(self) -> StepOutput:
        self._exchanged = False
        # Under async scheduling the engine has already planned this step, and so counted it.
        self._engine.step_counter = max(self._engine.step_counter, self._counter)
        output = StepOutput()
        if busy := not self._engine.idle:
            output = self._engine.step()
        if not self._exchanged:
            self._exchange(busy, 0.0)
        if self._failure:
            raise self._failure
        return output

    def _slowest(self, step_ms: float) -> float:
        return step_ms if self._exchanged else self._exchange(True, step_ms)

    def _exchange(self, busy: bool, step_ms: float) -> float:
        """Gather every replica's state. Returns the longest of their step times."""
        self._exchanged = True
        self._exchanges += 1
        row = [int(busy), self._wave, round(step_ms * 1e6)]
        try:
            rows = self._gather([*row, self._tag(self._replica, row)])
            for replica, (*values, tag) in enumerate(rows):
                if tag != self._tag(replica, values):
                    raise Unavailable(f"replica {replica}'s lockstep message failed authentication")
        except Unavailable as error:
            self._failure = error  # raised inside a step, it would fail only that step's requests
            return step_ms
        busies, waves, times, _ = zip(*rows, strict=True)
        self._stepping = any(busies) or len(set(waves)) > 1
        self._counter += any(busies)
        return float(max(times) / 1e6)

    def _tag(self, replica: int, values: Sequence[int]) -> int:
        message = repr([self._exchanges, replica, *values]).encode()
        return int.from_bytes(hmac.digest(self._key, message, "sha256")[:8], signed=True)
