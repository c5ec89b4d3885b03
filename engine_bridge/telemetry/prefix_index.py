"""Finds what each request shares with a server's earlier ones, whether or not that is cached."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.events import RequestEvent
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_records import (
    BLOCK_TOKENS,
    MARK_BYTES,
    PrefixLink,
    prompt_marks,
    reply_marks,
)

Hashes = NDArray[np.uint64]

INDEX_BYTES = 48 * 2**20  # about 70 million tokens of long prompts
_SEGMENT_BYTES, _ENTRY_BYTES = 500, 130  # Python's own, for a segment and for a way into it
_STRIDE = 64  # blocks between the entries of a segment


@dataclass(slots=True, eq=False)
class _Segment:
    """The blocks from `start` on that one request was the first to have: a radix tree's edge."""

    owner: int
    start: int
    hashes: Hashes
    entries: list[int]
    before: "tuple[_Segment, int] | None"  # where it branches off, until any of it is computed
    computed: int = 0  # the position up to which some request has computed it

    @property
    def size(self) -> int:
        return _SEGMENT_BYTES + self.hashes.nbytes + _ENTRY_BYTES * len(self.entries)


_Place = tuple[_Segment, int]  # a position, and the segment of the block before it


@dataclass(slots=True)
class _Admitted:
    number: int
    blocks: int
    tip: _Place | None
    reusable_tokens: int


class PrefixIndex:
    """It forgets the least recently used prefixes beyond `max_bytes`; those then count as new."""

    def __init__(self, hash_key: HashKey, max_bytes: int = INDEX_BYTES) -> None:
        self._hash_key = hash_key
        self._spare_bytes = max_bytes
        self._segments: OrderedDict[_Segment, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[int, _Segment] = {}
        self._open: dict[tuple[int, str], _Admitted] = {}
        self._requests = 0

    def add(self, event: RequestEvent) -> None:
        """Put the record in place of the event's plain hashes, and set `reusable_tokens`."""
        name, plain, event.prefix = (event.replica, event.request_id), event.prefix, None
        hashes = np.frombuffer(plain or b"", np.uint64)
        if event.phase == "admission" and plain is not None:
            self._open[name] = self._admit(event, hashes)
        if (request := self._open.get(name)) is None:
            return
        # A block that the same step computes can be a hit, and so can a part of a block.
        event.reusable_tokens = max(request.reusable_tokens, event.cached_tokens)
        if event.phase == "first_token":
            _mark_computed(request.tip)
        elif event.phase == "end":
            del self._open[name]
            if len(hashes) and event.output_tokens:
                start = request.blocks
                found = self._longest_match(hashes, start) or request.tip
                _mark_computed(self._insert(request.number, hashes, start, found))
                event.prefix = self._marks(hashes, start, reply_marks(start, start + len(hashes)))

    def _admit(self, event: RequestEvent, hashes: Hashes) -> _Admitted:
        self._requests = number = self._requests % (2**32 - 1) + 1
        found = self._longest_match(hashes, 0)
        link = PrefixLink(number, found[0].owner, found[1]) if found else PrefixLink(number, 0, 0)
        event.prefix = link.pack() + self._marks(hashes, 0, prompt_marks(len(hashes)))
        # The last token is always computed, for its logits.
        blocks = min(_computed_part(found), (event.prompt_tokens - 1) // BLOCK_TOKENS)
        tip = self._insert(number, hashes, 0, found)
        return _Admitted(number, len(hashes), tip, blocks * BLOCK_TOKENS)

    def _marks(self, hashes: Hashes, start: int, lengths: Iterable[int]) -> bytes:
        plain, digest = hashes.tobytes(), self._hash_key.digest
        ends = (8 * (length - start) for length in lengths)
        return b"".join(digest(plain[end - 8 : end], MARK_BYTES) for end in ends)

    def _longest_match(self, hashes: Hashes, start: int) -> _Place | None:
        """A hash stands for its whole prefix, so the search can begin at the deepest entry."""
        known, end = self._by_hash, start + len(hashes)
        strides = range((end - 1) // _STRIDE * _STRIDE, start, -_STRIDE)
        position = next((at for at in strides if hashes.item(at - start) in known), start)
        found = None
        while position < end and (segment := known.get(hashes.item(position - start))):
            theirs = segment.hashes[position - segment.start : end - segment.start]
            same = int(np.count_nonzero(theirs == hashes[position - start :][: len(theirs)]))
            if not same:  # two prefixes of different lengths have one hash
                break
            position += same
            found = segment, position
            self._segments.move_to_end(segment)
        return found

    def _insert(
        self, owner: int, hashes: Hashes, start: int, found: _Place | None
    ) -> _Place | None:
        """Add the blocks past what was found. Returns the place of the last."""
        first, end = found[1] if found else start, start + len(hashes)
        if first == end:
            return found
        new = hashes[first - start :].copy()
        entries = [new.item(0), *new[-first % _STRIDE or _STRIDE :: _STRIDE].tolist()]
        segment = _Segment(owner, first, new, entries, found)
        self._segments[segment] = None
        self._by_hash.update(dict.fromkeys(entries, segment))
        self._spare_bytes -= segment.size
        while self._spare_bytes < 0:
            oldest, _ = self._segments.popitem(last=False)
            self._spare_bytes += oldest.size
            oldest.before = None
            for entry in oldest.entries:
                if self._by_hash.get(entry) is oldest:
                    del self._by_hash[entry]
        return segment, end


def _computed_part(place: _Place | None) -> int:
    """How many of the blocks up to that place have been computed."""
    while place and not place[0].computed:
        place = place[0].before
    return min(place[0].computed, place[1]) if place else 0


def _mark_computed(place: _Place | None) -> None:
    while place:
        segment, position = place
        segment.computed = max(segment.computed, position)
        place, segment.before = segment.before, None
