"""The switchback itself, on any clock: the arms take turns, and each slice becomes a trial."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from recipes.analysis.slices import Slice, Slicer
from recipes.results.runs import Check
from recipes.results.switchback import SETTLING, Switchback
from recipes.switchback.limits import LimitWatch

_LAG_S = 0.3  # the events of different replicas may be out of order by this much


class Glance(NamedTuple):
    now: float  # on the engine's clock
    events: Sequence[AnyEvent]  # since the reading before
    idle: bool
    missed: int = 0  # events that left the ring unread


class BusyEngine(Protocol):
    """An engine under traffic that is not ours."""

    def switch(self, policy: Policy) -> None: ...

    def read(self, until: float) -> Glance:
        """Let a little time pass, but not beyond `until`."""


class Turns:
    """`on_slice` gets each slice once its requests have their first tokens."""

    def __init__(
        self, plan: Switchback, found: Policy, engine: BusyEngine, on_slice: Callable[[Slice], None]
    ) -> None:
        self._plan = plan
        self._policies = dict(zip(plan.arms, (found, found.merged(plan.change)), strict=True))
        self._engine = engine
        self._on_slice = on_slice
        self._watch = LimitWatch(plan.limits, plan.arms)
        self._slicer = Slicer(self._watch.count if plan.limits else None)
        self._now = self._known_until = 0.0
        self._in_force, self._taken = plan.arms[0], 0

    def take(self, on_reading: Callable[[Slice, float], None] = lambda *_: None) -> list[Check]:
        """Run the slices left, or stop at a broken limit and give only the checks that failed.

        `on_reading` gets the slice in force, and how many slices' time has passed.
        """
        plan = self._plan
        for place, (pair, arm) in islice(enumerate(plan.order()), self._taken, None):
            self._switch_to(arm)
            self._taken += 1
            start = self._read(0.0)
            since, end = start + SETTLING * plan.slice_s, start + plan.slice_s
            turn = Slice(arm, pair, start, since, end, self._policies[arm].model_dump())
            self._slicer.slices.append(turn)
            while self._now < end:
                self._read(end)
                if broken := [check for check in self._checks() if check.verdict == "fail"]:
                    return broken
                self._hand_over(self._slicer.slices[:-1])
                on_reading(turn, place + (self._now - start) / plan.slice_s)
        return self._checks()

    def end_round(self) -> None:
        """Hand over every slice, under the current policy, so that all can be judged."""
        self._switch_to(self._plan.arms[0])
        self.await_first_tokens()
        self.close()

    def _switch_to(self, arm: str) -> None:
        if arm != self._in_force:
            self._engine.switch(self._policies[arm])
            self._in_force = arm

    def await_first_tokens(self) -> None:
        """Read on after the turns: for up to a slice's time, or just once if they were stopped."""
        deadline = self._now + (0 if self._cut_short() else self._plan.slice_s)
        while self._read(deadline) < deadline and self._slicer.slices:
            self._hand_over(list(self._slicer.slices))

    def close(self) -> None:
        """Hand over the slices that are still open, as they stand."""
        self._cut_short()
        waiting = self._slicer.waiting()
        for each in self._slicer.slices:
            if arrivals := [at for home, at in waiting if home is each and each.measures(at)]:
                each.latencies["ttft"] += [((self._now - at) * 1000, 1) for at in arrivals]
                each.problems.append("unanswered: requests with no token yet count with their wait")
            self._on_slice(each)
        self._slicer.slices = []

    def _cut_short(self) -> bool:
        """End the last slice now, if it has not ended."""
        for each in self._slicer.slices[-1:]:
            if self._now < each.end:
                each.end, each.whole = self._now, False
                each.problems.append("cut short: the test stopped during this slice")
                return True
        return False

    def _read(self, until: float) -> float:
        reading = self._engine.read(until)
        if reading.missed:
            self._slicer.lives.lose_track(reading.now)
            for each in self._slicer.slices:
                if each.valid and each.end > self._known_until:
                    each.valid = False
                    each.problems.append("telemetry gap: events left the engine's ring unread")
        self._slicer.feed(reading.events)
        self._now = reading.now
        # An engine tells of an arrival only with the step that it plans next.
        steps = (each.started_at for each in reversed(reading.events) if type(each) is StepEvent)
        self._known_until = reading.now if reading.idle else next(steps, self._known_until)
        return reading.now

    def _checks(self) -> list[Check]:
        waiting = self._slicer.waiting() if self._plan.limits else []
        return self._watch.checks([(home.arm, (self._now - at) * 1000) for home, at in waiting])

    def _hand_over(self, slices: list[Slice]) -> None:
        """In order, so that a late event can find no earlier slice than its own."""
        for each in slices:
            if each.end + _LAG_S > self._known_until:
                return
            if any(home is each for home, _ in self._slicer.waiting()):
                return
            self._slicer.slices.remove(each)
            self._on_slice(each)
