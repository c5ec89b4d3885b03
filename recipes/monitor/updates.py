"""The messages that a live or replayed feed passes to `State.apply`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from engine_bridge.protocol.boot import AnyEvent, Boot
from engine_bridge.protocol.events import RequestEvent
from engine_bridge.protocol.status import Status, StepInProgress


class Link(NamedTuple):
    """The state of the feed's connection to its server."""

    state: Literal["connecting", "loading", "up", "lost"]
    detail: str = ""
    fraction: float | None = None  # how much of the model has loaded


class Begin(NamedTuple):
    """Announces the engine boot whose events follow. `origin` is its time zero on our axis."""

    boot: Boot
    origin: float


class Page(NamedTuple):
    events: Sequence[AnyEvent]
    missed: int = 0  # events before these that nobody saw


class Skipped(NamedTuple):
    """The earlier events of requests that are still open where a replay starts."""

    events: Sequence[RequestEvent]
    steps: dict[int, int]  # each replica's count of steps at that point


class Tick(NamedTuple):
    """Time has moved on, with or without events."""

    now: float
    seeks_done: int | None = None  # set once all the events of a replay's seek have been given
    unfinished: Sequence[StepInProgress] = ()  # the steps that begin before `now` and end after


class Fresh(NamedTuple):
    """The feed had delivered all of a live server's events at this `time.monotonic` moment."""

    moment: float


class Rewind(NamedTuple):
    """Forget everything: a replay starts again somewhere else."""


class Mark(NamedTuple):
    """A moment to flag on the timeline. Its kind is "gap" where events were missed."""

    time: float
    kind: Literal["policy", "start", "gap"]
    text: str


Update = Link | Begin | Page | Skipped | Status | Tick | Fresh | Mark | Rewind
