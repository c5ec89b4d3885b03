"""What a feed tells the reducer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from engine_bridge.protocol.boot import AnyEvent, Boot
from engine_bridge.protocol.events import RequestEvent
from engine_bridge.protocol.status import Status


class Link(NamedTuple):
    """How the feed is doing."""

    state: Literal["connecting", "loading", "up", "lost"]
    detail: str = ""
    fraction: float | None = None  # of the loading


class Begin(NamedTuple):
    """The engine whose events follow. `origin` is where its clock's zero lies on our time axis."""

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
    seek: int | None = None  # set once all the events of a replay's nth seek have been given


class Rewind(NamedTuple):
    """Forget everything: a replay starts again somewhere else."""


class Mark(NamedTuple):
    time: float
    kind: Literal["policy", "start", "gap"]
    text: str


Update = Link | Begin | Page | Skipped | Status | Tick | Mark | Rewind
