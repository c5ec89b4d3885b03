"""A stored run, played back at any speed. A seek reads only what the screen will show."""

import threading
import time
from collections import deque
from itertools import takewhile
from typing import TYPE_CHECKING

import msgspec

from console.session.feed import PAGE_EVENTS, Feed
from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.status import StepInProgress
from recipes.monitor.timeline import RunTimeline, Segment
from recipes.monitor.updates import Begin, Link, Mark, Page, Rewind, Skipped, Tick
from storage.history import History

if TYPE_CHECKING:
    from recipes.monitor.places import Place

SPEEDS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
OPENING_S = 10.0  # a replay opens this far in at most, so that its first screen is not empty
_LEAST_LEAD_S = 30.0  # loaded before the play head: the figures' longest window
_MOST_LEAD_EVENTS = 300_000
_FRAME_S = 0.1


class ReplayFeed(Feed):
    """Feeds a stored run. The screens move `position`, and the feed's thread reads up to it."""

    def __init__(self, history: History, timeline: RunTimeline) -> None:
        """The feed closes `history` when it stops."""
        super().__init__()
        self.timeline = timeline
        self.position = min(OPENING_S, timeline.length / 10)
        self.opening_at: Place | None = None  # where the operator asked to begin
        self.speed: float = 1
        self.playing = True
        self.seeks = 1  # how many were asked for; the opening counts as one
        self._seeks_done = 0
        self._history = history
        self._lead = _LEAST_LEAD_S
        self._moved = threading.Lock()
        self._wake = threading.Event()
        # The reducer has been given the timeline from `_first` to `_last`.
        self._first, self._last = 0.0, -1.0
        self._shown = -1.0  # the last position whose events have all been given
        self._segment_index = self._after = 0  # where reading has got to; `_after` is a seq
        self._unread: deque[AnyEvent] = deque()
        self._unmarked: deque[Mark] = deque()  # the trials still to come

    def seek(self, position: float) -> None:
        with self._moved:
            self.position = min(max(position, 0), self.timeline.length)
            self.seeks += 1
        self._wake.set()

    def play(self) -> None:
        if self.position >= self.timeline.length:
            self.seek(0)
        self.playing = True

    def change_speed(self, notches: int) -> None:
        self.speed = SPEEDS[min(max(SPEEDS.index(self.speed) + notches, 0), len(SPEEDS) - 1)]

    def show_seconds(self, seconds: float) -> None:
        """Keep this much of the time before the play head loaded, within _MOST_LEAD_EVENTS."""
        self._lead = min(
            max(seconds, _LEAST_LEAD_S), _MOST_LEAD_EVENTS / self.timeline.events_per_s
        )

    def segments(self, history: History) -> list[Segment]:
        return self.timeline.segments

    def unix_at(self, moment: float) -> float:
        return self.timeline.unix_at(moment)

    def _run(self) -> None:
        with self._history:
            self._post(Link("up"))
            while not self._stopping.is_set():
                began = time.monotonic()
                if self._read_some():
                    continue
                self._wake.wait(_FRAME_S)
                self._wake.clear()
                if self.playing:
                    with self._moved:
                        ahead = self.position + (time.monotonic() - began) * self.speed
                        self.position = min(ahead, self.timeline.length)
                        self.playing = self.playing and ahead < self.timeline.length

    def _read_some(self) -> bool:
        """Post one page of the events before `position`. False once none is left."""
        seeks, position = self.seeks, self.position
        wanted = max(position - self._lead, 0)
        if self._last < 0 or position < self._last or not self._first <= wanted <= self._last:
            self._rewind(wanted)
        if (position, seeks) == (self._shown, self._seeks_done):
            return False
        segment = self.timeline.segments[self._segment_index]
        if not self._unread:
            self._unread.extend(self._history.events.read(segment.span, self._after, PAGE_EVENTS))
        due = list(takewhile(lambda e: segment.origin + e.time <= position + 1e-9, self._unread))
        if due:
            for _ in due:
                self._unread.popleft()
            missed = due[0].seq - self._after - 1
            self._after = due[-1].seq
            self._last = min(max(self._last, segment.origin + due[-1].time), position)
            self._post(Page(due, missed))
            if not self._unread:
                return True
        elif not self._unread and self.timeline.index_at(position) > self._segment_index:
            self._enter(self._segment_index + 1, None)
            return True
        self._last = self._shown = position
        self._seeks_done = seeks
        while self._unmarked and self._unmarked[0].time <= position:
            self._post(self._unmarked.popleft())
        self._post(Tick(position, seeks, self._unfinished(position - segment.origin)))
        return False

    def _unfinished(self, now: float) -> list[StepInProgress]:
        steps = (event for event in self._unread if isinstance(event, StepEvent))
        return [StepInProgress.of(step) for step in steps if step.started_at < now]

    def _rewind(self, start: float) -> None:
        self._post(Rewind())
        self._post(Tick(self.position))
        self._first = self._last = start
        self._shown = -1.0
        self._unmarked = deque(
            Mark(at, "start", name) for at, name in self.timeline.trials if at >= start
        )
        self._enter(self.timeline.index_at(start), start)

    def _enter(self, index: int, start: float | None) -> None:
        segment, events = self.timeline.segments[index], self._history.events
        self._segment_index, self._after = index, segment.span.first_seq - 1
        self._unread.clear()
        if start is not None and start > segment.start:
            self._after = events.seek_time(segment.span, start - segment.origin)
        boot = events.boot(segment.span.boot_id)
        policy = events.policy_at(boot.boot_id, self._after)
        self._post(Begin(msgspec.structs.replace(boot, policy=policy), segment.origin))
        if opened := events.open_requests(segment.span, self._after):
            self._post(Skipped(opened, self._steps_before(segment)))

    def _steps_before(self, segment: Segment) -> dict[int, int]:
        coming = self._history.events.read(segment.span, self._after, PAGE_EVENTS, [StepEvent])
        return {e.replica: e.step for e in reversed(coming) if isinstance(e, StepEvent)}
