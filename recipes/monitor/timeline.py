"""A stored run laid out on one time axis: its ranges of events, end to end."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from storage.db.records import Range, Run
from storage.history import History
from storage.inspect.gaps import next_hold_up

_PAUSE_S = 0.5  # between two ranges, so that the eye can tell them apart


@dataclass(frozen=True)
class Segment:
    """A range of stored events, placed on a `State`'s time axis."""

    run_id: int
    span: Range
    start: float
    end: float
    origin: float  # where its boot's clock starts on the axis
    boot: Boot

    def unix_at(self, time: float) -> float:
        return self.boot.unix_time(time - self.origin)


def segment_at(segments: Sequence[Segment], time: float) -> Segment:
    if not segments:
        raise BadInput("nothing is recorded here yet")
    return segments[max(bisect_right(segments, time, key=lambda segment: segment.start) - 1, 0)]


def time_on(segments: Sequence[Segment], boot_id: str, time: float) -> float:
    """Where a moment on a boot's clock lies on the segments' axis."""

    def distance(segment: Segment) -> float:
        return max(segment.start - segment.origin - time, segment.origin + time - segment.end, 0)

    own = (segment for segment in segments if segment.span.boot_id == boot_id)
    return min(own, key=distance).origin + time


def is_of_fleet(history: History, run: Run) -> bool:
    """Whether the run has servers that ran side by side. A recipe's engines take turns."""
    return run.kind in ("recording", "switchback") and len(history.events.servers(run.run_id)) > 1


class RunTimeline:
    def __init__(self, history: History, run: int | str, server: str | None = None) -> None:
        self.run = history.runs.get(run)
        self.server = server if server and is_of_fleet(history, self.run) else None
        self.segments: list[Segment] = []
        self.length = 0.0
        for span in history.events.ranges(self.run.run_id, server):
            if times := history.events.time_span(span):
                start = self.length + (_PAUSE_S if self.segments else 0.0)
                self.length = start + times[1] - times[0]
                origin, boot = start - times[0], history.events.boot(span.boot_id)
                self.segments.append(
                    Segment(self.run.run_id, span, start, self.length, origin, boot)
                )
        if not self.segments:
            raise BadInput(
                f"run {self.run.run_id} holds no steps or samples to replay; "
                f"`stepdeck show {self.run.run_id}` has what it measured"
            )
        boot_ids = {segment.span.boot_id for segment in self.segments}
        self.trials = sorted(  # when each began, and its name
            (time_on(self.segments, span.boot_id, times[0]), f"{t.cell} · {t.arm} · {t.repeat + 1}")
            for t in history.trials.of(self.run.run_id)
            for span in [each for each in t.ranges if each.boot_id in boot_ids][:1]
            if (times := history.events.time_span(span))
        )

    @property
    def by_the_clock(self) -> bool:
        """Whether times are shown as the time of day, and not as time since the run's start."""
        return self.run.kind == "recording"

    def unix_at(self, time: float) -> float:
        return segment_at(self.segments, time).unix_at(time)

    @property
    def events_per_s(self) -> float:
        events = sum(
            segment.span.last_seq - segment.span.first_seq + 1 for segment in self.segments
        )
        return events / (self.length or 1)

    def index_at(self, time: float) -> int:
        return max(bisect_right(self.segments, time, key=lambda segment: segment.start) - 1, 0)

    def next_stall(self, history: History, time: float, direction: int) -> float | None:
        """When the next series of stall steps begins after `time`, or before it for -1."""
        index, backward = self.index_at(time), direction < 0
        for segment in self.segments[index::-1] if backward else self.segments[index:]:
            after = history.events.seek_time(segment.span, time + direction * 1e-3 - segment.origin)
            if step := next_hold_up(history, segment.span, after + backward, backward=backward):
                return segment.origin + step.time
        return None

    def trial_at(self, time: float) -> str:
        index = bisect_right(self.trials, time, key=lambda trial: trial[0])
        return self.trials[max(index - 1, 0)][1] if self.trials else ""
