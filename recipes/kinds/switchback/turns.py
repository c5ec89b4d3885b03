"""The switchback itself, on any clock: the arms take turns, and each slice becomes a trial."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from recipes.judge.criteria import limit_check
from recipes.judge.slices import Slice, Slicer
from recipes.results.notes import Gate, Problem
from recipes.results.runs import Check
from recipes.results.switchback import CELL, SETTLING, Switchback

_LAG_S = 0.3  # the events of different replicas may be out of order by this much
_MISSED = Problem.of(Gate.TELEMETRY_GAP, "events left the engine's ring unread", invalidates=True)
_UNANSWERED = Problem.of(Gate.UNANSWERED, "requests with no token yet count with their wait")


class Reading(NamedTuple):
    now: float  # on the engine's clock
    events: Sequence[AnyEvent]  # since the reading before
    idle: bool
    missed: int = 0  # events that left the ring unread


class BusyEngine(Protocol):
    """An engine under traffic that is not ours."""

    def switch(self, policy: Policy) -> None: ...

    def read(self, until: float) -> Reading:
        """Let a little time pass, but not beyond `until`."""


class PolicyAlternator:
    """Alternates the two policies, and passes each slice to `on_slice` once all of the slice's
    requests have their first tokens."""

    def __init__(
        self, plan: Switchback, found: Policy, engine: BusyEngine, on_slice: Callable[[Slice], None]
    ) -> None:
        self._plan = plan
        self._policies = dict(zip(plan.arms, (found, found.merged(plan.change)), strict=True))
        self._engine = engine
        self._on_slice = on_slice
        self._slicer = Slicer(by_arm=bool(plan.limits))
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
        """Wait for outstanding first tokens: up to one slice's time, or one reading if the test was
        stopped early."""
        deadline = self._now + (0 if self._cut_short() else self._plan.slice_s)
        while self._read(deadline) < deadline and self._slicer.slices:
            self._hand_over(list(self._slicer.slices))

    def close(self) -> None:
        """Hand over the slices that are still open, as they stand."""
        self._cut_short()
        for each in self._slicer.slices:
            if waiting := [r for r in self._slicer.waiting(each) if each.measures(r.first_seen)]:
                each.window.add_open(waiting, self._slicer.lives, self._now)
                each.problems.append(_UNANSWERED)
            self._on_slice(each)
        self._slicer.slices = []

    def _cut_short(self) -> bool:
        """End the last slice now, if it has not ended."""
        for each in self._slicer.slices[-1:]:
            if self._now < each.end:
                each.end, each.whole = self._now, False
                each.problems.append(
                    Problem.of(Gate.CUT_SHORT, "the test stopped during this slice")
                )
                return True
        return False

    def _read(self, until: float) -> float:
        reading = self._engine.read(until)
        if reading.missed:
            self._slicer.lives.lose_track(reading.now)
            for each in self._slicer.slices:
                if _MISSED not in each.problems and each.end > self._known_until:
                    each.problems.append(_MISSED)
        self._slicer.feed(reading.events)
        self._now = reading.now
        # An engine tells of an arrival only with the step that it plans next.
        steps = (each.started_at for each in reversed(reading.events) if type(each) is StepEvent)
        self._known_until = reading.now if reading.idle else next(steps, self._known_until)
        return reading.now

    def _checks(self) -> list[Check]:
        """Each arm is held to the limits over all of its time so far."""
        return [
            limit_check(CELL, arm, limit.standing(window))
            for arm in (self._plan.arms if self._plan.limits else ())
            for window in [self._slicer.window_of(arm, self._now)]
            for limit in self._plan.limits
        ]

    def _hand_over(self, slices: list[Slice]) -> None:
        """Pass the complete slices to `on_slice`, in order, so that a late event is never assigned
        to an earlier slice than its own."""
        for each in slices:
            if each.end + _LAG_S > self._known_until:
                return
            if self._slicer.waiting(each):
                return
            self._slicer.slices.remove(each)
            self._on_slice(each)
