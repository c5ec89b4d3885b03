"""A replica's prefixes in order of last use, which gives its hits at every pool size at once.

Both engines evict the least recently used block, and a sequence's end before its start. So a block
is cached exactly when fewer tokens than the pool holds were used since: its stack distance.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from storage.inspect.prefixes import Share

_GROUP = 256  # released runs whose sizes are summed ahead of time

Token = tuple[int, int]  # the first request to have had it, and its position


class Lineages:
    """Names a request's token at any position by the first request to have had it."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self._starts = [share.tokens for share in shares]
        self._owners: list[tuple[int, ...]] = []
        for index, share in enumerate(shares):
            above = () if share.parent is None else self._owners[share.parent]
            self._owners.append((*above, index))

    def token(self, request: int, position: int) -> Token:
        if position >= self._starts[request]:
            return request, position
        owners = self._owners[request]
        if not position:
            return owners[0], position
        return owners[bisect_right(owners, position, key=self._starts.__getitem__) - 1], position

    def common_tokens(self, first: int, second: int) -> float:
        """Where two requests part."""
        if first == second:
            return math.inf
        ours, theirs = self._owners[first], self._owners[second]
        low, high = 0, min(len(ours), len(theirs))
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if ours[middle] == theirs[middle] else (low, middle)
        our_start = self._starts[ours[low]] if low < len(ours) else math.inf
        return min(our_start, self._starts[theirs[low]]) if low < len(theirs) else our_start


@dataclass(slots=True, eq=False)
class TokenRun:
    """The tokens from `start` to `end` of one request, which no later request has used."""

    request: int
    start: int
    end: int
    place: int | None = None  # in the order of release; None while its request runs
    released_at: float = math.inf
    evicted_at: float | None = None  # at the real pool size, as is `evicted_by`
    evicted_by: int | None = None


class RecencyStack:
    def __init__(self, lineages: Lineages, pool_tokens: int) -> None:
        self._lineages = lineages
        self._pool_tokens = pool_tokens
        self._by_first_token: dict[Token, TokenRun] = {}
        self._released: list[TokenRun] = []
        self._sizes: list[int] = []
        self._group_sizes: list[int] = []
        self._held = 0
        self._oldest_cached = self._cached = 0  # a place, and the tokens from there on

    @property
    def tokens(self) -> int:
        return self._held + sum(self._group_sizes)

    def is_evicted(self, run: TokenRun) -> bool:
        return run.place is not None and run.place < self._oldest_cached

    def matches(self, request: int, length: int) -> list[tuple[TokenRun, int, int, int]]:
        """The known runs of a prompt in order, each as (run, start, end, its start's distance)."""
        return [
            (run, run.start, end, self.distance(run)) for _, run, end in self._walk(request, length)
        ]

    def hold(self, request: int, length: int) -> TokenRun:
        """The request takes its first `length` tokens from whichever runs had them."""
        for first_token, run, end in self._walk(request, length):
            del self._by_first_token[first_token]
            self._resize(run, run.start - end)
            run.start = end
            if end < run.end:
                self._by_first_token[self._lineages.token(run.request, end)] = run
        run = TokenRun(request, 0, length)
        if length:
            self._by_first_token[self._lineages.token(request, 0)] = run
        self._held += length
        return run

    def hold_unshared(self, tokens: int) -> None:
        """Count room that a running request takes beside its prompt. A negative count frees it."""
        self._held += tokens

    def release(self, request: int, length: int, now: float) -> TokenRun:
        run = self.hold(request, length)
        self._held -= length
        self._push(run, now)
        return run

    def release_unshared(self, request: int, tokens: int, now: float) -> TokenRun:
        """Count cached blocks that are no part of a prefix, such as a recurrent state."""
        self._push(run := TokenRun(request, 0, tokens), now)
        return run

    def reuse_unshared(self, run: TokenRun, now: float) -> TokenRun:
        self._resize(run, -run.end)
        return self.release_unshared(run.request, run.end, now)

    def make_room(self, request: int, now: float) -> None:
        """Evict what no longer fits the real pool, on that request's account."""
        while self._held + self._cached > self._pool_tokens and self._cached:
            run, size = self._released[self._oldest_cached], self._sizes[self._oldest_cached]
            run.evicted_at, run.evicted_by = now, request
            if self._held + self._cached - size < self._pool_tokens:
                break
            self._cached -= size
            self._oldest_cached += 1

    def _walk(self, request: int, length: int) -> list[tuple[Token, TokenRun, int]]:
        """Each run that has some of those tokens, with its first token and where they end."""
        lineages, position, found = self._lineages, 0, []
        while position < length:
            first_token = lineages.token(request, position)
            if (run := self._by_first_token.get(first_token)) is None:
                break
            position = int(min(lineages.common_tokens(request, run.request), run.end, length))
            found.append((first_token, run, position))
        return found

    def distance(self, run: TokenRun) -> int:
        if run.place is None:
            return 0
        group = run.place // _GROUP + 1
        near = sum(self._sizes[run.place + 1 : group * _GROUP])
        return self._held + near + sum(self._group_sizes[group:])

    def _push(self, run: TokenRun, now: float) -> None:
        run.place, run.released_at = len(self._released), now
        if run.place % _GROUP == 0:
            self._group_sizes.append(0)
        self._released.append(run)
        self._sizes.append(0)
        self._resize(run, run.end)

    def _resize(self, run: TokenRun, change: int) -> None:
        if run.place is None:
            self._held += change
            return
        self._sizes[run.place] += change
        self._group_sizes[run.place // _GROUP] += change
        if run.place >= self._oldest_cached:
            self._cached += change
