"""The KV cache manager: each request's block tables, and the blocks that are promised to it.

Admission promises a request the blocks for its first `horizon` tokens. Blocks are taken from the
pool only as tokens reach them, so a generous max_tokens evicts nothing from the prefix cache.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from engine_bridge.memory.pool import BlockPool, PoolCorrupt
from engine_bridge.memory.prefix import PrefixHit, find_hit, first_visible_page, miss, shared_tokens
from engine_bridge.protocol.errors import Busy
from engine_bridge.step.hashes import PageKeys
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import NULL_BLOCK, Checkpoint
from engine_bridge.support.arithmetic import ceil_div

Pin = tuple[int, int]  # a group and a block, held for one step


@dataclass(slots=True)
class Allocation:
    """One request's pages."""

    keys: PageKeys
    tables: list[list[int]]
    horizon: int  # blocks are promised for this many tokens
    cached_pages: int  # the pages before this one are in the prefix cache
    first_horizon: int  # the horizon at admission
    fork: int = 0  # on a recurrent model, the page boundary where the prompt's shared prefix ends


@dataclass(frozen=True, slots=True)
class AllocationPlan:
    """The prefix hit and the blocks that admitting a request would take now."""

    hit: PrefixHit
    length: int  # of the prompt
    horizon: int
    blocks: int


class Allocator:
    def __init__(self, layout: CacheLayout, blocks: int) -> None:
        self.layout = layout
        self.pool = BlockPool(blocks, len(layout.groups))
        self._promised = [0] * len(layout.groups)
        self._full, self.windows, self._recurrent = (
            [i for i, group in enumerate(layout.groups) if group.kind == kind]
            for kind in ("full", "window", "recurrent")
        )
        self._paged = self._full + self.windows
        self.configure(tokens_in_flight=1, caching=False)

    def configure(self, *, tokens_in_flight: int, caching: bool) -> None:
        """Size sliding windows and switch prefix caching. Call only while no block is promised."""
        groups, size = self.layout.groups, self.layout.page_tokens

        @lru_cache(maxsize=16384)
        def by_group(pages: int) -> tuple[int, ...]:
            return tuple(g.peak_blocks(pages * size, tokens_in_flight, size) for g in groups)

        self._by_group, self._tokens_in_flight = by_group, tokens_in_flight
        self._in_all_groups = lru_cache(maxsize=16384)(lambda pages: sum(by_group(pages)))
        self.caching = caching
        if not caching:
            self.pool.clear_cache()

    def widen(
        self, tokens_in_flight: int, held: Iterable[Allocation], lengths: Iterable[int]
    ) -> None:
        """Make room for a larger chunk amid running requests, or raise Busy.

        The sliding windows of `held` are promised more pages, and a request of each of `lengths`
        must still fit the pool.
        """
        before = self._tokens_in_flight
        if not self.windows or tokens_in_flight <= before:
            return
        horizons = [allocation.horizon for allocation in held]
        self._promise_again(horizons, tokens_in_flight)
        if self.available < 0 or self.blocks_needed(max(lengths, default=0)) > self.pool.total:
            self._promise_again(horizons, before)
            raise Busy(
                "a larger chunk needs more pages for this model's sliding windows, and the open "
                "requests leave too few; try again, or switch when the engine is idle"
            )

    def used_by_group(self) -> list[int]:
        """Blocks held or promised. In a window, a shared block counts for each of its holders."""
        used = self._promised.copy()
        for group in self._full:
            used[group] -= self.pool.shares[group]
        return used

    @property
    def available(self) -> int:
        return self.pool.total - sum(self.used_by_group())

    def blocks_needed(self, tokens: int) -> int:
        """The blocks that a request of that length takes, over all groups."""
        return self._in_all_groups(-(-tokens // self.layout.page_tokens))

    def shortfall(self, lengths: Iterable[tuple[Allocation, int]]) -> int:
        """The blocks, beyond those promised, that each allocation needs to reach its length."""
        needed, size, blocks = self._in_all_groups, self.layout.page_tokens, 0
        for allocation, tokens in lengths:
            if tokens > (horizon := allocation.horizon):
                blocks += needed(-(-tokens // size)) - needed(-(-horizon // size))
        return blocks

    def cached_tokens(self, keys: PageKeys, length: int) -> int:
        """The prefix hit that a prompt would get now."""
        if not self.caching:
            return 0
        return find_hit(self.layout, self.pool.index, keys, length, True).tokens

    def plan(self, keys: PageKeys, length: int, horizon: int, spare: int) -> AllocationPlan | None:
        """The longest prefix hit with which a prompt fits in `spare` blocks, or None."""
        for copy in (True, False):
            hit = miss(self.layout)
            if self.caching:
                hit = find_hit(self.layout, self.pool.index, keys, length, copy)
            blocks = self.blocks_needed(horizon) + len(hit.to_copy)
            for group in self._full:
                blocks -= sum(self.pool.references[block] > 0 for block in hit.shared[group])
            if blocks <= spare:
                return AllocationPlan(hit, length, horizon, blocks)
            if not hit.to_copy:
                break
        return None

    def allocate(
        self, keys: PageKeys, plan: AllocationPlan, copies: list[tuple[int, int]], pins: list[Pin]
    ) -> Allocation:
        """Carry out a plan just made, adding to the step's `copies` and `pins`."""
        hit = plan.hit
        tables = [list(shared) for shared in hit.shared]
        cached_pages = hit.tokens // self.layout.page_tokens
        allocation = Allocation(keys, tables, plan.horizon, cached_pages, plan.horizon)
        if self._recurrent and self.caching:
            allocation.fork = shared_tokens(self.layout, self.pool.index, keys, plan.length)
        self._promise(plan.horizon, 1)
        # Everything cached is referenced before anything is taken, which could evict it.
        for group, table in enumerate(tables):
            self.pool.share(group, filter(None, table))
        for group, source in hit.to_copy.items():
            self.pool.share(group, [source])
            self._pin(group, source, pins)
        for group, source in hit.to_copy.items():
            tables[group].append(self.pool.take())
            copies.append((source, tables[group][-1]))
        for group in self._recurrent:
            tables[group] = tables[group] or [self.pool.take()]
        return allocation

    def grow(self, allocation: Allocation, tokens: int) -> int:
        """Give pages to the first `tokens` positions. Returns how many positions now have one."""
        if tokens > allocation.horizon:
            self._move_horizon(allocation, tokens)
        size = self.layout.page_tokens
        pages = (tokens + size - 1) // size
        for group in self._paged:
            table = allocation.tables[group]
            if (missing := pages - len(table)) == 1:
                table.append(self.pool.take())
            elif missing > 0:
                table += self.pool.take_many(missing)
        return pages * size

    def shrink(self, allocation: Allocation, tokens: int) -> None:
        """Take back what `grow` gave beyond `tokens`, for drafts that were rejected."""
        if (horizon := max(tokens, allocation.first_horizon)) < allocation.horizon:
            self._move_horizon(allocation, horizon)
        pages = ceil_div(tokens, self.layout.page_tokens)
        for group in self._paged:
            if len(table := allocation.tables[group]) > pages:
                self.pool.release(group, table[pages:])
                del table[pages:]

    def chunk_end(self, allocation: Allocation, start: int, end: int, length: int) -> int:
        """Where a prefill chunk should end. A chunk saves only one recurrent state, so it is cut
        at the end of the shared prefix if it would otherwise save a later, less useful one."""
        forks = start < allocation.fork < self._last_boundary(end, length)
        return allocation.fork if forks and self.available >= len(self._recurrent) else end

    def checkpoint(self, start: int, end: int, length: int, pins: list[Pin]) -> Checkpoint | None:
        """Spare blocks for the recurrent state at a chunk's last page boundary, if it has one."""
        if not (self._recurrent and self.caching) or self.available < len(self._recurrent):
            return None
        position = self._last_boundary(end, length)
        if position <= start:
            return None
        blocks = {group: self.pool.take() for group in self._recurrent}
        for group, block in blocks.items():
            self._pin(group, block, pins)
        return Checkpoint(position, blocks)

    def cache_blocks(
        self,
        allocation: Allocation,
        computed: int,
        *,
        prompt_ends: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Put the pages of the first `computed` tokens, whose steps have ended, in the cache."""
        if not self.caching:
            return
        first, (pages, rest) = allocation.cached_pages, divmod(computed, self.layout.page_tokens)
        keys = allocation.keys.pages(pages)[first:pages]
        if prompt_ends and rest:
            keys.append(allocation.keys.ending_at(computed))
        for group in self._paged:
            self.pool.cache(group, keys, allocation.tables[group][first : first + len(keys)])
        allocation.cached_pages = max(first, pages)
        if checkpoint:
            for group, block in checkpoint.blocks.items():
                self.pool.cache(group, [allocation.keys.ending_at(checkpoint.position)], [block])

    def free_outside_window(self, allocation: Allocation, position: int) -> None:
        """Free the pages that no token from `position` on can see."""
        for group in self.windows:
            table = allocation.tables[group]
            page = first_visible_page(self.layout.groups[group], position, self.layout.page_tokens)
            while page and table[page - 1] != NULL_BLOCK:
                if page > allocation.cached_pages:
                    self.cache_blocks(allocation, position)
                page -= 1
                self.pool.release(group, [table[page]])
                table[page] = NULL_BLOCK

    def free(self, allocation: Allocation) -> None:
        self._promise(allocation.horizon, -1)
        for group, table in enumerate(allocation.tables):
            self.pool.release(group, reversed(table))  # a prefix outlives its continuations

    def unpin(self, pins: list[Pin]) -> None:
        for group, block in pins:
            self._promised[group] -= 1
            self.pool.release(group, [block])

    def audit_idle(self) -> None:
        if self.pool.held or any(self._promised):
            raise PoolCorrupt(f"idle with {self.pool.held} blocks held, {self._promised} promised")

    def _last_boundary(self, end: int, length: int) -> int:
        """The last page boundary up to `end` that is worth saving. A prefix hit never includes a
        prompt's last token, so a state after that token would be no use."""
        return min(end, length - 1) // self.layout.page_tokens * self.layout.page_tokens

    def _pin(self, group: int, block: int, pins: list[Pin]) -> None:
        self._promised[group] += 1
        pins.append((group, block))

    def _promise_again(self, horizons: list[int], tokens_in_flight: int) -> None:
        for horizon in horizons:
            self._promise(horizon, -1)
        self.configure(tokens_in_flight=tokens_in_flight, caching=self.caching)
        for horizon in horizons:
            self._promise(horizon, 1)

    def _move_horizon(self, allocation: Allocation, tokens: int) -> None:
        size, promised = self.layout.page_tokens, self._promised
        before = self._by_group(-(-allocation.horizon // size))
        for group, blocks in enumerate(self._by_group(-(-tokens // size))):
            promised[group] += blocks - before[group]
        allocation.horizon = tokens

    def _promise(self, tokens: int, times: int) -> None:
        for group, blocks in enumerate(self._by_group(ceil_div(tokens, self.layout.page_tokens))):
            self._promised[group] += times * blocks
