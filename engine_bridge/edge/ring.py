"""The telemetry ring: the newest events, numbered from 1, for any number of readers."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from engine_bridge.protocol.events import Event

RING_EVENTS = 2**17
# A reader that had to wait is answered this much later, or it would come back for every step.
_GATHER_SECONDS = 0.025


class Ring:
    """Events are kept as JSON: a page then costs one join, and the garbage collector nothing."""

    def __init__(self, boot_id: str, capacity: int = RING_EVENTS) -> None:
        self.boot_id = boot_id
        self.last_seq = 0
        self._capacity = capacity
        self._encoder, self._scratch = msgspec.json.Encoder(), bytearray()
        self._events = [b""] * capacity  # event n lies at (n - 1) % capacity
        self._grew = asyncio.Event()
        self._closed = False

    def extend(self, events: Sequence[Event]) -> None:
        for event in events:
            event.seq = self.last_seq + 1
            self._encoder.encode_into(event, self._scratch)
            self._events[self.last_seq % self._capacity] = bytes(self._scratch)
            self.last_seq += 1
        if events:
            self._grew.set()

    def close(self) -> None:
        """No more events will come, so readers need not wait."""
        self._closed = True
        self._grew.set()

    async def read(self, after: int, limit: int, wait: float) -> bytes:
        """A TelemetryPage, as JSON."""
        after = min(after, self.last_seq)
        if wait and after == self.last_seq:
            self._grew.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    if not self._closed:
                        await self._grew.wait()
                    await asyncio.sleep(_GATHER_SECONDS)
        start = max(after, self.last_seq - self._capacity)
        end = min(start + limit, self.last_seq)
        events = b",".join([self._events[index % self._capacity] for index in range(start, end)])
        return b'{"boot_id":"%b","events":[%b],"next":%d,"dropped":%d}' % (
            self.boot_id.encode(),
            events,
            end,
            start - after,
        )
