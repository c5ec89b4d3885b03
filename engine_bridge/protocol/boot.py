"""A boot: one run of a server from its start to its exit, to which its events belong."""

import math
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from engine_bridge.protocol.events import Event, UnknownEvent
from engine_bridge.protocol.samples import Sample
from engine_bridge.protocol.status import Status

AnyEvent = Event | Sample | UnknownEvent
CLOCK_SLACK_S = 2.0  # a wall clock that moves less against a boot's has not jumped


class Epoch(NamedTuple):
    """A part of a boot's time in which the wall clock did not jump."""

    start: float
    end: float
    origin: float  # add it to a time of this epoch for the Unix time


class Boot(Struct, kw_only=True):
    """The events of a boot count their time from `started_unix`."""

    boot_id: str
    started_unix: float
    # Or "vllm", "sglang", "llama.cpp", "tgi". Histories hold it under the key "server".
    engine: str = field(default="stepdeck", name="server")
    pod: str | None = None  # the name under which Kubernetes listed the server
    url: str | None = None  # None where nothing listened: a simulation or an imported log
    model: str | None = None
    device: str | None = None
    simulated: bool = False
    kv_total_blocks: int | None = None
    kv_block_tokens: int | None = None  # this and the next two only where there is no status
    kv_group_kinds: list[str] = []
    replicas: int | None = None
    policy: dict[str, Any] | None = None  # this and the status as they were when first seen
    status: Status | None = None
    # Step fields that this server does not give: NULL in SQL, and a placeholder in a StepEvent.
    missing: list[str] = []
    # Of a server that is known only by its /metrics: the figures and histograms that it has.
    scraped: list[str] | None = None
    process: str | None = None  # tells such a server under another name, as its boot_id is ours
    # Each time at which the wall clock jumped, as after a sleep, with the origin from then on.
    clock_jumps: list[tuple[float, float]] = []

    @property
    def server(self) -> str:
        """The server's name, which outlasts its restarts."""
        return self.pod or (host_and_port(self.url) if self.url else self.engine)

    @property
    def epochs(self) -> list[Epoch]:
        starts = [(-math.inf, self.started_unix), *self.clock_jumps]
        ends = [*(start for start, _ in self.clock_jumps), math.inf]
        return [
            Epoch(start, end, origin) for (start, origin), end in zip(starts, ends, strict=True)
        ]

    def origin_at(self, time: float) -> float:
        return next(epoch.origin for epoch in reversed(self.epochs) if epoch.start <= time)

    def unix_time(self, time: float) -> float:
        return self.origin_at(time) + time

    def time_at(self, unix_time: float) -> float:
        """The first time on the boot's clock that is dated `unix_time` or later."""
        times = ((max(unix_time - origin, start), end) for start, end, origin in self.epochs)
        return next((time for time, end in times if time < end), math.inf)

    def dated(self, since: float, origin: float) -> Self:
        """The boot, with its times from `since` on counted from the Unix time `origin`."""
        if abs(self.origin_at(math.inf) - origin) < CLOCK_SLACK_S:
            return self
        earlier = [jump for jump in self.clock_jumps if jump[0] < since]
        return replace(self, clock_jumps=[*earlier, (since, origin)])

    @property
    def is_scraped(self) -> bool:
        return self.url is not None and self.status is None and self.engine != "stepdeck"

    @property
    def how_to_get_steps(self) -> str:
        """Advice for a server that gives only /metrics; empty where there is none to give."""
        if self.engine != "vllm" or self.status:
            return ""
        return "For its steps, start vLLM with the plug-in: `stepdeck serve --vllm PATH`."

    @classmethod
    def of(cls, status: Status, url: str) -> Self:
        return cls(
            boot_id=status.boot_id,
            started_unix=status.started_unix,
            engine=status.engine,
            url=without_secrets(url),
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            kv_total_blocks=status.kv_total_blocks,
            policy=status.policy,
            status=status,
        )


def without_secrets(url: str) -> str:
    """The address less its user name, password and query."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def host_and_port(url: str) -> str:
    parts = urlsplit(without_secrets(url))
    if parts.port:
        return parts.netloc
    return f"{parts.netloc}:{443 if parts.scheme == 'https' else 80}"
