"""One server's part in a switchback: the arm that it has, and its events cut into slices."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.telemetry.limits import LimitStatus
from recipes.judge.slices import Slice, Slicer
from recipes.results.notes import Gate, Problem
from recipes.results.switchback import SETTLING, Switchback

_LAG_S = 0.3  # the events of different replicas may be out of order by this much
_MISSED = Problem.of(Gate.TELEMETRY_GAP, "events left the engine's ring unread", invalidates=True)
_UNANSWERED = Problem.of(Gate.UNANSWERED, "requests with no token yet count with their wait")
_CUT_SHORT = Problem.of(Gate.CUT_SHORT, "the test stopped during this slice")


class EventsRead(NamedTuple):
    now: float  # on the server's clock
    events: Sequence[AnyEvent]  # since the reading before
    idle: bool
    switches: int  # how many of those asked for were made before `now`
    missed: int = 0  # events that left the ring unread


class BusyServer(Protocol):
    """A server under traffic that is not ours. No method waits for it."""

    found: Policy  # its own policy, which is its baseline

    @property
    def has_returned(self) -> bool:
        """Whether it is out of the test, and surely has its own policy again."""

    def switch(self, policy: Policy) -> None:
        """Ask for a switch. A later reading tells when it has been made."""

    def read(self) -> EventsRead | None:
        """What is new, if anything. Raises StepdeckError once the server is lost to the test."""


class ScheduledSlice(NamedTuple):
    pair: int
    arm: str
    is_compared: bool  # if not, the server sits this pair out, and only its limits are watched


class Lane:
    def __init__(
        self, plan: Switchback, name: str, server: BusyServer, on_slice: Callable[[Slice], None]
    ) -> None:
        self.name, self.server = name, server
        self._plan = plan
        self._place = list(plan.servers).index(name)
        self._policies = server.found, server.found.merged(plan.change)
        self._on_slice = on_slice
        self._slicer = Slicer(by_arm=bool(plan.limits))
        self._uncompared: set[Slice] = set()
        self._now = self._known_until = 0.0
        self._due: ScheduledSlice | None = None  # until its slice has begun
        self._wants_change = False  # by the last switch asked for
        self._switches_asked = self._switches_made = 0

    @property
    def may_carry_change(self) -> bool:
        return self._has_change_or_is_switching and not self.server.has_returned

    @property
    def _has_change_or_is_switching(self) -> bool:
        return self._wants_change or self._switches_made < self._switches_asked

    @property
    def awaits_change(self) -> bool:
        return bool(self._due and self._due.arm == self._plan.arms[1] and not self._wants_change)

    @property
    def is_between_slices(self) -> bool:
        return self._due is not None

    @property
    def left_s(self) -> float:
        """The time left of this turn's slice."""
        if self._due:
            return self._plan.slice_s
        return self._slicer.slices[-1].end - self._now if self._slicer.slices else 0.0

    @property
    def turns_open(self) -> int:
        return len(self._slicer.slices) + bool(self._due)

    def begin_turn(self, turn: ScheduledSlice) -> None:
        self._due = turn
        if turn.arm == self._plan.arms[0]:
            self.switch_off()

    def end_turn(self) -> None:
        """A slice that is not over by now began too late to be compared with the others."""
        if not self._due and self.left_s > 0:
            late = self._slicer.slices[-1]
            late.end = self._now
            self._uncompared.add(late)
        self._due = None

    def switch_on(self) -> None:
        self._switch(to_change=True)

    def switch_off(self) -> None:
        self._switch(to_change=False)

    def _switch(self, *, to_change: bool) -> None:
        if to_change != self._wants_change:
            self._wants_change = to_change
            self._switches_asked += 1
            self.server.switch(self._policies[to_change])

    def take_in(self, reading: EventsRead) -> None:
        slicer = self._slicer
        if reading.missed:
            slicer.lives.lose_track(reading.now)
            for each in slicer.slices:
                if _MISSED not in each.problems and each.end > self._known_until:
                    each.problems.append(_MISSED)
        self._now, self._switches_made = reading.now, reading.switches
        if self._due and self._switches_made == self._switches_asked and not self.awaits_change:
            self._begin_slice(self._due)
        slicer.feed(reading.events)
        # An engine tells of an arrival only with the step that it plans next.
        steps = (each.started_at for each in reversed(reading.events) if type(each) is StepEvent)
        self._known_until = reading.now if reading.idle else next(steps, self._known_until)

    def standings(self) -> Iterator[tuple[str, LimitStatus]]:
        """Each arm against each limit, over all of the arm's time on this server so far."""
        for arm in self._plan.arms if self._plan.limits else ():
            window = self._slicer.window_of(arm, self._now)
            yield from ((arm, limit.standing(window)) for limit in self._plan.limits)

    def drop_out(self, why: str) -> None:
        """Give up the open slices, whose last events will never be known."""
        own = self._plan.servers[self.name]
        own.left, own.left_with_change = why, self._has_change_or_is_switching
        self._slicer.slices, self._due = [], None

    def cut_short(self) -> bool:
        """End the last slice now. False if its turn was over already."""
        was_due, self._due = bool(self._due), None
        for each in self._slicer.slices[-1:]:
            if self._now < each.end:
                each.end, each.whole = self._now, False
                each.problems.append(_CUT_SHORT)
                return True
        return was_due

    def close(self) -> None:
        self.cut_short()
        slicer = self._slicer
        for each in slicer.slices:
            if waiting := [r for r in slicer.waiting(each) if each.measures(r.first_seen)]:
                each.window.add_open(waiting, slicer.lives, self._now)
                each.problems.append(_UNANSWERED)
            self._hand_over(each)
        slicer.slices = []

    def _begin_slice(self, turn: ScheduledSlice) -> None:
        plan, start = self._plan, self._now
        since, end = start + SETTLING * plan.slice_s, start + plan.slice_s
        repeat = turn.pair * len(plan.servers) + self._place
        policy = self._policies[self._wants_change].model_dump()
        begun = Slice(turn.arm, repeat, start, since, end, policy, self.name, turn.pair)
        self._slicer.slices.append(begun)
        if not turn.is_compared:
            self._uncompared.add(begun)
        self._due = None

    def hand_over_complete(self, *, turns_over: bool) -> None:
        """Pass on the complete slices, in order, so that a late event is never assigned to an
        earlier slice than its own. While turns go on the last stays, as its arm is in force."""
        for each in self._slicer.slices[: None if turns_over else -1]:
            if each.end + _LAG_S > self._known_until or self._slicer.waiting(each):
                return
            self._slicer.slices.remove(each)
            self._hand_over(each)

    def _hand_over(self, closed: Slice) -> None:
        if closed in self._uncompared:
            self._uncompared.remove(closed)
        else:
            self._on_slice(closed)
