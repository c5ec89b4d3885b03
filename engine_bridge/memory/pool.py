"""Blocks, their reference counts, and the least-recently-used cache of those that nobody holds."""

from collections import OrderedDict
from collections.abc import Iterable

from engine_bridge.core.plan import NULL_BLOCK


class PoolCorrupt(Exception):
    """The pool's books do not balance. This is a bug, never a full pool."""


class BlockPool:
    """Blocks 1 to `total`. Each is free, held, or cached: unheld but still known by a key."""

    def __init__(self, total: int, groups: int) -> None:
        self.total = total
        self.holders: dict[int, int] = {}
        self.index: list[dict[bytes, int]] = [{} for _ in range(groups)]
        self.shares = [0] * groups  # by group, references beyond each block's first
        self._touched = 0  # higher blocks were never handed out, so their memory is not resident
        self._free: list[int] = []
        self._cached: OrderedDict[int, int] = OrderedDict()  # to its group; least recent first
        self._keys: dict[int, tuple[bytes, ...]] = {}

    def take(self, count: int) -> list[int]:
        """Unshared blocks, evicting cached ones only when no other is left."""
        if count > self.total - len(self.holders):
            raise PoolCorrupt(f"asked for {count} blocks; {len(self.holders)} of {self.total} held")
        split = max(0, len(self._free) - count)
        blocks = self._free[split:]
        del self._free[split:]
        if fresh := min(count - len(blocks), self.total - self._touched):
            blocks += range(self._touched + 1, self._touched + fresh + 1)
            self._touched += fresh
        for _ in range(count - len(blocks)):
            block, group = self._cached.popitem(last=False)
            for key in self._keys.pop(block):
                del self.index[group][key]
            blocks.append(block)
        self.holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def share(self, group: int, blocks: Iterable[int]) -> None:
        """Take a reference to blocks found in the index."""
        for block in blocks:
            if block in self.holders:
                self.holders[block] += 1
                self.shares[group] += 1
            else:
                del self._cached[block]
                self.holders[block] = 1

    def release(self, group: int, blocks: Iterable[int]) -> None:
        """Drop a reference to each. The first listed will be the first evicted."""
        holders, keys, cached = self.holders, self._keys, self._cached
        for block in blocks:
            if block == NULL_BLOCK:
                continue
            if (references := holders.pop(block)) > 1:
                holders[block] = references - 1
                self.shares[group] -= 1
            elif block in keys:
                cached[block] = group
            else:
                self._free.append(block)

    def name(self, group: int, keys: Iterable[bytes], blocks: Iterable[int]) -> None:
        """Make held blocks findable. A key keeps the block that it has."""
        index, known = self.index[group], self._keys
        for key, block in zip(keys, blocks, strict=False):
            if block != NULL_BLOCK and key not in index:
                index[key] = block
                known[block] = (*known[block], key) if block in known else (key,)

    def forget(self) -> None:
        """Empty the cache. Held blocks stay held."""
        self._free += self._cached
        self._cached.clear()
        self._keys.clear()
        for index in self.index:
            index.clear()

    def audit(self) -> None:
        held, cached, free = len(self.holders), len(self._cached), len(self._free)
        if held + cached + free != self._touched:
            raise PoolCorrupt(f"{held} held, {cached} cached and {free} free of {self._touched}")
