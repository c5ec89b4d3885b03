"""A moment in a stored run: finding one by a time or a request, and the traffic around it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import BootTime, on_server, parse_moment
from recipes.monitor.timeline import RunTimeline, Segment, is_of_fleet, segment_at
from recipes.stored import StoredRun
from storage.history import History
from storage.inspect.gaps import request_ids

BEFORE_S, AFTER_S = 60.0, 15.0  # of a moment, for a replay of its traffic
_SLACK_S = 1.0  # a time is typed in whole seconds


class Place(NamedTuple):
    run_id: int
    boot_id: str
    time: float  # on the boot's clock
    request_id: str | None = None  # the request that arrived then, if it was found by one

    def run_on_its_server(self, history: History) -> str:
        """Its run as a range's text, narrowed to its server if the run is a fleet's."""
        is_narrowed = is_of_fleet(history, history.runs.get(self.run_id))
        server = history.events.boot(self.boot_id).server if is_narrowed else None
        return on_server(str(self.run_id), server)


def place_at(segments: Sequence[Segment], time: float) -> Place:
    """The stored place of a time on the segments' axis."""
    segment = segment_at(segments, time)
    return Place(segment.run_id, segment.span.boot_id, time - segment.origin)


def find_place(history: History, segments: Sequence[Segment], text: str) -> Place:
    """The place that `text` names: the latest request with that id, or else a time."""
    for segment in reversed(segments):
        boot_id = segment.span.boot_id
        ids = request_ids(history, segment.span, text)
        if arrivals := [(history.events.of_request(boot_id, each)[0].time, each) for each in ids]:
            return Place(segment.run_id, boot_id, *max(arrivals))
    run = StoredRun(history, segment_at(segments, math.inf).run_id)
    try:
        moment = parse_moment(text, run.unix_times[1])
    except BadInput as error:
        raise BadInput(f"{run.name} has no request of that id, and {error}") from None
    for segment in reversed(segments):
        time = moment if isinstance(moment, BootTime) else segment.boot.time_at(moment)
        first, last = history.events.time_span(segment.span) or (0, -2 * _SLACK_S)
        if first - _SLACK_S <= time <= last + _SLACK_S:
            return Place(segment.run_id, segment.span.boot_id, min(max(time, first), last))
    raise BadInput(f"{run.name} holds nothing at {text}: it runs from {run.when}")


def server_of_request(history: History, run_id: int, text: str) -> str:
    """Which of a fleet's servers had that request. A time cannot say which server is meant."""
    for span in reversed(history.events.ranges(run_id)):
        if request_ids(history, span, text):
            return history.events.boot(span.boot_id).server
    raise BadInput(
        f"run {run_id} has no request {text}; to open a fleet's run at a time, add --server NAME, "
        f"such as {history.events.servers(run_id)[0]}"
    )


def run_of(history: History, segments: Sequence[Segment], run_id: int) -> str:
    """The run as a range's text, narrowed to the segments' server if they are of one of a fleet."""
    servers = {segment.boot.server for segment in segments}
    is_narrowed = len(servers) == 1 and is_of_fleet(history, history.runs.get(run_id))
    return on_server(str(run_id), servers.pop() if is_narrowed else None)


def find_in_replay(history: History, timeline: RunTimeline, text: str) -> Place:
    """Like `find_place`, but `1:30` is an offset if the run's timeline shows elapsed time."""
    if not timeline.by_the_clock and re.fullmatch(r"\d{1,3}(:\d\d){1,2}", text):
        seconds = sum(int(part) * 60**power for power, part in enumerate(text.split(":")[::-1]))
        if seconds <= timeline.length:
            return place_at(timeline.segments, seconds)
    return find_place(history, timeline.segments, text)


def traffic_around(history: History, place: Place) -> StoredRun:
    """The range around `place` to replay, cut at the nearest policy switches."""
    from recipes.kinds.tuning.recorded import replayable  # slow to import

    boot = history.events.boot(place.boot_id)
    unix, on_its_server = boot.unix_time(place.time), on_server(str(place.run_id), boot.server)
    since, until = unix - BEFORE_S, unix + AFTER_S
    for switch in StoredRun(history, on_its_server).switches:
        if switch.unix_time <= unix:
            since = max(since, switch.unix_time + 1e-4)
        else:
            until = min(until, switch.unix_time - 1e-4)
    run = StoredRun(history, f"{on_its_server}@{since:.6f}..{until:.6f}")
    if run.context.simulate:
        raise BadInput(f"run {run.run_id} is a simulation already; run its recipe with the change")
    return replayable(run)


def range_in(
    history: History, segments: Sequence[Segment], window: tuple[float, float] | None
) -> StoredRun | None:
    """The run at the window's end, cut to the window. None if nothing is stored there."""
    if not segments:
        return None
    if window is None:
        return StoredRun(history, run_of(history, segments, segments[-1].run_id))
    segment = segment_at(segments, window[1])
    since, until = (segment.unix_at(moment) for moment in window)
    run = run_of(history, segments, segment.run_id)
    with suppress(BadInput):
        return StoredRun(history, f"{run}@{since:.6f}..{until:.6f}")
    return None
