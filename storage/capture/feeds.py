"""Where a recorder's events come from: an engine's telemetry, or another server's /metrics."""

import time
from typing import Protocol
from uuid import uuid4

from msgspec import Struct

from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.foreign import MetricsReader
from engine_bridge.protocol.errors import Unavailable
from storage.db.records import AnyEvent, Boot

PAGE_EVENTS = 10_000
_LONG_POLL_S = 0.25  # also the longest that stopping waits


class Page(Struct):
    """What followed `after`. Numbers between that and the first event had left the ring."""

    boot: Boot
    after: int
    events: list[AnyEvent]

    @property
    def last_seq(self) -> int:
        return self.events[-1].seq if self.events else self.after


class Feed(Protocol):
    interval_s: float  # the rest between polls

    def poll(self, *, wait: bool) -> Page: ...

    def close(self) -> None: ...


def open_feed(client: EngineClient) -> Feed:
    try:
        return EngineFeed(client)
    except NotStepdeck:
        return MetricsFeed(client)


class EngineFeed:
    """From the oldest event that the engine still holds."""

    interval_s = 0.25

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._boot = Boot.of(client.status(), client.url)
        self._after = 0
        client.telemetry(limit=1)  # a missing key is refused now, not in the background

    def poll(self, *, wait: bool) -> Page:
        reply = self._client.telemetry(
            self._after, self._boot.boot_id, PAGE_EVENTS, _LONG_POLL_S if wait else 0
        )
        if reply.boot_id != self._boot.boot_id:
            status = self._client.status()
            if status.boot_id != reply.boot_id:
                raise Unavailable(f"the engine at {self._client.url} keeps restarting")
            self._boot, self._after = Boot.of(status, self._client.url), 0
        page = Page(self._boot, self._after, list(reply.events))
        self._after = page.last_seq
        return page

    def close(self) -> None:
        """The client is its caller's."""


class MetricsFeed:
    interval_s = 1.0

    def __init__(self, client: EngineClient) -> None:
        key = client.inference_headers.get("Authorization", "").removeprefix("Bearer ")
        self._reader = MetricsReader(client.url, key)
        try:
            self._unread: Page | None = self._read()
        except BaseException:
            self.close()
            raise

    def poll(self, *, wait: bool) -> Page:
        page, self._unread = self._unread or self._read(), None
        return page

    def close(self) -> None:
        self._reader.close()

    def _read(self) -> Page:
        reader = self._reader
        sample = reader.read()
        if sample.seq == 1:
            self._boot = Boot(
                boot_id=uuid4().hex,
                started_unix=time.time(),
                server=str(reader.server),
                url=reader.url,
                model=reader.model,
            )
        return Page(self._boot, sample.seq - 1, [sample])
