"""Blocks, their reference counts, and the least-recently-used cache of those that nobody holds."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from engine_bridge.step.plan import NULL_BLOCK

_FRESH_BLOCKS = 64  # brought into use at a time


class PoolCorrupt(Exception):
    """The pool's counts disagree. This is a bug, never a full pool."""


class BlockPool:
    """Blocks 1 to `total`. Each is free, held, or cached: unheld but still known by a key."""

    def __init__(self, total: int, groups: int) -> None:
        self.total = total
        self.index: list[dict[bytes, int]] = [{} for _ in range(groups)]
        self.shares = [0] * groups  # by group, references beyond each block's first
        self._free: list[int] = []
        self._cached: OrderedDict[int, int] = OrderedDict()  # block to group, oldest first
        # Reference counts, by block. The list ends at the highest block handed out so far, since
        # the memory of the rest is not resident.
        self.references = [0]
        self._key: list[bytes | None] = [None]
        # The keys that a block had while it was partly filled, by block.
        self._earlier_keys: dict[int, list[bytes]] = {}

    @property
    def held(self) -> int:
        return len(self.references) - 1 - len(self._free) - len(self._cached)

    def take(self) -> int:
        """A block that nobody holds. A cached one is evicted only when no other is left."""
        if not self._free:
            self._refill()
        block = self._free.pop()
        self.references[block] = 1
        return block

    def take_many(self, count: int) -> list[int]:
        """The blocks that `count` calls of `take` would give, but faster."""
        free, references = self._free, self.references
        blocks: list[int] = []
        while (missing := count - len(blocks)) > 0:
            if not free:
                self._refill(missing)
            blocks += free[: -missing - 1 : -1]
            del free[-missing:]
        for block in blocks:
            references[block] = 1
        return blocks

    def share(self, group: int, blocks: Iterable[int]) -> None:
        """Take a reference to blocks found in the index."""
        for block in blocks:
            if self.references[block]:
                self.shares[group] += 1
            else:
                del self._cached[block]
            self.references[block] += 1

    def release(self, group: int, blocks: Iterable[int]) -> None:
        """Drop a reference to each block. The first listed will be the first evicted."""
        references, keys, cached = self.references, self._key, self._cached
        for block in filter(None, blocks):  # all but NULL_BLOCK
            left = references[block] = references[block] - 1
            if left:
                if left < 0:
                    raise PoolCorrupt(f"block {block} was released twice")
                self.shares[group] -= 1
            elif keys[block]:
                cached[block] = group
            else:
                self._free.append(block)

    def cache(self, group: int, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        """Put held blocks in the prefix cache. A key that already has a block keeps that one."""
        claim, known = self.index[group].setdefault, self._key
        for key, block in zip(keys, blocks, strict=True):
            if block != NULL_BLOCK and claim(key, block) == block:
                if (earlier := known[block]) and earlier != key:
                    self._earlier_keys.setdefault(block, []).append(earlier)
                known[block] = key

    def clear_cache(self) -> None:
        """Empty the cache. Held blocks stay held."""
        self._free += self._cached
        self._cached.clear()
        self._key = [None] * len(self._key)
        self._earlier_keys.clear()
        for index in self.index:
            index.clear()

    def _refill(self, wanted: int = 1) -> None:
        """Free some blocks that were never used, or else the least recently used cached ones."""
        touched = len(self.references) - 1
        if touched < self.total:
            fresh = min(_FRESH_BLOCKS, self.total - touched)
            self._free += range(touched + fresh, touched, -1)
            self.references += [0] * fresh
            self._key += [None] * fresh
            return
        if len(self._cached) < wanted:
            raise PoolCorrupt(f"a block was taken with all {self.total} held")
        oldest, keys, earlier_keys = self._cached.popitem, self._key, self._earlier_keys
        for _ in range(wanted):
            block, group = oldest(False)
            if block in earlier_keys:
                for key in {keys[block] or b"", *earlier_keys.pop(block)}:
                    del self.index[group][key]
            else:
                del self.index[group][keys[block] or b""]
            keys[block] = None
            self._free.append(block)
        self._free.reverse()  # so that the oldest is taken first
