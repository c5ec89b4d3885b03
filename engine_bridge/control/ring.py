"""The telemetry ring: the newest events, numbered from 1, for any number of readers."""

import asyncio
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from engine_bridge.protocol.events import Event, RequestEvent
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_index import PrefixIndex

BLOCK_EVENTS, BLOCKS = 1024, 128
RING_EVENTS = BLOCK_EVENTS * BLOCKS
# A long poll returns this long after its first event, or readers would come back for every step.
_GATHER_SECONDS = 0.025


class _Segment:
    """Events as JSON, each behind a comma."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.starts = array("I", [0])


class Ring:
    """The ring holds `blocks` full blocks of events, and the block that is filling.

    As a few large strings, the events neither fragment memory nor cost the garbage collector time.
    """

    def __init__(
        self,
        boot_id: str,
        hash_key: HashKey,
        block_events: int = BLOCK_EVENTS,
        blocks: int = BLOCKS,
    ) -> None:
        self.boot_id = boot_id
        self.hash_key = hash_key
        self.last_seq = 0
        self._prefixes = PrefixIndex(hash_key)
        self._block_events = block_events
        self._blocks = deque([_Segment()], maxlen=blocks + 1)
        self._grew = asyncio.Event()
        self._closed = False

    def extend(self, events: Sequence[Event]) -> None:
        self.hash_key.key_events(events)
        for event in events:
            if isinstance(event, RequestEvent):
                self._prefixes.add(event)
            event.seq = self.last_seq = self.last_seq + 1
            block = self._blocks[-1]
            block.text += b"," + msgspec.json.encode(event)
            block.starts.append(len(block.text))
            if self.last_seq % self._block_events == 0:
                self._blocks.append(_Segment())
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
        size = self._block_events
        gone = (self.last_seq // size - len(self._blocks) + 1) * size
        start = max(after, gone)
        end = min(start + limit, self.last_seq)
        events = bytearray()
        for first in range(start - start % size, end, size):
            block = self._blocks[(first - gone) // size]
            low, high = max(start - first, 0), min(end - first, size)
            events += block.text[block.starts[low] : block.starts[high]]
        page = self.boot_id.encode(), bytes(events[1:]), end, start - after
        return b'{"boot_id":"%b","events":[%b],"next":%d,"dropped":%d}' % page
