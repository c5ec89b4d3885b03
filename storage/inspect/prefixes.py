"""How a run's requests share prefixes, as a tree that is rebuilt from their prefix records."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import Struct

from engine_bridge.protocol.boot import Boot
from engine_bridge.telemetry.prefix_records import (
    BLOCK_TOKENS,
    MARK_BYTES,
    computed_blocks,
    prompt_marks,
    read_admission,
    reply_marks,
)
from storage.db.records import Range
from storage.history import History


class AdmittedRequest(Struct, gc=False):
    """A request that began to run. Times are Unix times; infinite if the range lacks them."""

    boot_id: str
    request_id: str
    replica: int
    user: str | None
    prompt_tokens: int
    cached_tokens: int
    reusable_tokens: int | None  # None, as is `record`, from a server that records no prefixes
    record: bytes | None
    seq: int  # of its admission
    admitted_at: float
    first_token_at: float = math.inf
    ended_at: float = math.inf
    output_tokens: int = 0
    reply_record: bytes | None = None


class Share(Struct, gc=False):
    """A request's prompt begins with the first `tokens` of its parent's prompt and reply.

    The parent is the earliest request to have had the last of those tokens, so it shares fewer
    with its own parent. The rest of the prompt is new.
    """

    parent: int | None = None  # an earlier index in the same list
    tokens: int = 0  # whole blocks of BLOCK_TOKENS


def admitted_requests(history: History, spans: Sequence[Range]) -> list[AdmittedRequest]:
    """The requests that were first admitted within the spans, in that order."""
    found: dict[tuple[str, str], AdmittedRequest] = {}
    boots = {span.boot_id: history.events.boot(span.boot_id) for span in spans}
    for span in spans:
        boot = boots[span.boot_id]
        boot_id, origin, jumps = boot.boot_id, boot.started_unix, bool(boot.clock_jumps)
        for phase, seq, time, name, output, record, *rest in history.database.rows(
            "SELECT phase, seq, time, request_id, output_tokens, prefix, replica, user,"
            " prompt_tokens, cached_tokens, reusable_tokens FROM request_events"
            " WHERE boot = ? AND seq BETWEEN ? AND ? AND phase != 'arrival' ORDER BY seq",
            *history.events.place(span),
        ):
            time = boot.unix_time(time) if jumps else origin + time
            if request := found.get((boot_id, name)):
                if phase == "first_token":
                    request.first_token_at = time
                elif phase == "end":
                    request.ended_at, request.output_tokens = time, output
                    request.reply_record = record
            # One that returns from a preemption has output, or else a figure and no record.
            elif phase == "admission" and not output and (record or rest[-1] is None):
                replica, user, prompt, cached, reusable = rest
                found[boot_id, name] = AdmittedRequest(
                    boot_id, name, replica, user, prompt, cached, reusable, record, seq, time
                )
    return sorted(found.values(), key=attrgetter("admitted_at"))


def shared_prefixes(requests: Sequence[AdmittedRequest], *, across_boots: bool) -> list[Share]:
    """What each request shares with those before it. One without a record shares nothing.

    Within a boot this is exact to a block. `across_boots` adds what the marks show between boots
    that have one hash key; a share found so can fall short by a part of what the prompt adds.
    """
    tree = _Tree()
    for request in requests:
        tree.add(request, "" if across_boots else request.boot_id)
    return tree.shares


def sources(shares: Sequence[Share], index: int) -> list[tuple[int, int, int]]:
    """A prompt's shared tokens in order, as (the request that first had them, start, end)."""
    parts, share = [], shares[index]
    while share.parent is not None:
        above = shares[share.parent]
        parts.append((share.parent, above.tokens, share.tokens))
        share = above
    return parts[::-1]


def hash_key_groups(boots: Sequence[Boot]) -> list[list[str]]:
    """The servers' names, grouped so that only prefixes within a group can be compared."""
    groups: dict[str | None, set[str]] = {}
    for boot in boots:
        if boot.status and boot.status.hash_key_fingerprint:
            groups.setdefault(boot.status.hash_key_fingerprint, set()).add(boot.server)
    return sorted(map(sorted, groups.values()))


class _Tree:
    def __init__(self) -> None:
        self.shares: list[Share] = []
        # By a boot's number for a request: which request here has its tokens, and how many blocks.
        self._numbered: dict[tuple[str, int], tuple[int, float]] = {}
        self._marked: dict[str, dict[bytes, int]] = {}  # the first request to have had each mark

    def add(self, request: AdmittedRequest, group: str) -> None:
        index = len(self.shares)
        if not request.record:
            self.shares.append(Share())
            return
        number, linked, linked_blocks, marks = read_admission(request.record)
        parent, known_blocks = self._numbered.get((request.boot_id, linked), (index, 0))
        blocks = int(min(linked_blocks, known_blocks))
        if linked_blocks > known_blocks:  # its parent is older than the range, so it stands in
            self._numbered[request.boot_id, linked] = index, linked_blocks
        self._numbered[request.boot_id, number] = index, math.inf

        marked = self._marked.setdefault(group, {})
        prompt_blocks = request.prompt_tokens // BLOCK_TOKENS
        for length, mark in _from_the_end(prompt_marks(prompt_blocks), marks):
            if (first := marked.setdefault(mark, index)) != index:
                if length > blocks:
                    parent, blocks = first, length
                break
        if request.reply_record:
            end = computed_blocks(request.prompt_tokens, request.output_tokens)
            for _, mark in _from_the_end(reply_marks(prompt_blocks, end), request.reply_record):
                marked.setdefault(mark, index)

        tokens, above = blocks * BLOCK_TOKENS, parent if blocks else None
        while above is not None and self.shares[above].tokens >= tokens:
            above = self.shares[above].parent
        self.shares.append(Share(above, tokens))


def _from_the_end(lengths: Sequence[int], marks: bytes) -> Iterator[tuple[int, bytes]]:
    if len(marks) == len(lengths) * MARK_BYTES:
        for place in range(len(lengths) - 1, -1, -1):
            yield lengths[place], marks[place * MARK_BYTES : (place + 1) * MARK_BYTES]
