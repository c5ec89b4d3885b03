"""A stored run laid out on one time axis: its ranges of events, end to end."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from engine_bridge.protocol.errors import BadInput
from storage.db.records import Range
from storage.history import History
from storage.inspect.gaps import next_hold_up

_PAUSE_S = 0.5  # between two ranges, so that the eye can tell them apart


@dataclass(frozen=True)
class Segment:
    span: Range
    start: float  # on the console's time axis
    end: float
    origin: float  # where its boot's clock starts on that axis


def time_on(reels: Sequence[Segment], boot_id: str, time: float) -> float:
    """Where a moment on a boot's clock lies on the reels' axis."""

    def distance(reel: Segment) -> float:
        return max(reel.start - reel.origin - time, reel.origin + time - reel.end, 0)

    own = (reel for reel in reels if reel.span.boot_id == boot_id)
    return min(own, key=distance).origin + time


class RunTimeline:
    def __init__(self, history: History, run: int | str) -> None:
        self.run = history.runs.get(run)
        self.reels: list[Segment] = []
        self.length = 0.0
        for span in history.events.ranges(self.run.run_id):
            if times := history.events.time_span(span):
                start = self.length + _PAUSE_S * bool(self.reels)
                self.length = start + times[1] - times[0]
                self.reels.append(Segment(span, start, self.length, start - times[0]))
        if not self.reels:
            raise BadInput(
                f"run {self.run.run_id} holds no steps or samples to replay; "
                f"`stepdeck show {self.run.run_id}` has what it measured"
            )
        self.trials = sorted(  # when each began, and its name
            (time_on(self.reels, span.boot_id, times[0]), f"{t.cell} · {t.arm} · {t.repeat + 1}")
            for t in history.trials.of(self.run.run_id)
            for span in t.ranges[:1]
            if (times := history.events.time_span(span))
        )

    @property
    def events_per_s(self) -> float:
        events = sum(reel.span.last_seq - reel.span.first_seq + 1 for reel in self.reels)
        return events / (self.length or 1)

    def index_at(self, time: float) -> int:
        return max(bisect_right(self.reels, time, key=lambda reel: reel.start) - 1, 0)

    def next_stall(self, history: History, time: float, direction: int) -> float | None:
        """When decodes next began to be held up: after `time`, or before it for direction -1."""
        index, backward = self.index_at(time), direction < 0
        for reel in self.reels[index::-1] if backward else self.reels[index:]:
            after = history.events.seek_time(reel.span, time + direction * 1e-3 - reel.origin)
            if stall := next_hold_up(history, reel.span, after + backward, backward=backward):
                return reel.origin + stall.time
        return None

    def trial_at(self, time: float) -> str:
        index = bisect_right(self.trials, time, key=lambda trial: trial[0])
        return self.trials[max(index - 1, 0)][1] if self.trials else ""
