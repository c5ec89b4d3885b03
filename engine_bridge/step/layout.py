"""Cache groups: how the layers of a hybrid model share blocks of one size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Literal

from engine_bridge.protocol.policy import Policy
from engine_bridge.support.arithmetic import ceil_div

MAX_GROUPS = 8

LayerKind = Literal["full", "window", "recurrent"]


@dataclass(frozen=True)
class LayerBucket:
    """Layers of one kind and window, and the blocks that a longest request takes in each group."""

    layers: int
    page_bytes: int
    blocks: int


@dataclass(frozen=True)
class Split:
    """One way to divide the buckets into cache groups, and what it costs."""

    groups: tuple[int, ...]  # how many groups each bucket becomes
    block_bytes: int
    cost_bytes: int  # of one longest request


def price(buckets: Sequence[LayerBucket], groups: Sequence[int], align: int) -> Split:
    """The split that makes `groups[i]` cache groups of bucket i. A block fits the largest group."""
    pairs = list(zip(buckets, groups, strict=True))
    largest = max(ceil_div(bucket.layers, count) * bucket.page_bytes for bucket, count in pairs)
    block_bytes = ceil_div(largest, align) * align
    blocks = sum(bucket.blocks * count for bucket, count in pairs)
    return Split(tuple(groups), block_bytes, block_bytes * blocks)


def uniform_split(buckets: Sequence[LayerBucket], align: int = 1) -> Split:
    """The split in which every group has room for the same number of layers."""
    smallest = min(bucket.layers for bucket in buckets)
    largest = max(bucket.layers for bucket in buckets)
    size = largest if largest < 1.5 * smallest else smallest
    return price(buckets, [ceil_div(bucket.layers, size) for bucket in buckets], align)


def weighted_split(buckets: Sequence[LayerBucket], align: int = 1) -> Split:
    """The cheapest split of at most MAX_GROUPS groups, or the uniform one if that is cheaper."""
    spare = MAX_GROUPS - len(buckets)
    counts = product(*(range(1, min(bucket.layers, spare + 1) + 1) for bucket in buckets))
    splits = [price(buckets, groups, align) for groups in counts if sum(groups) <= MAX_GROUPS]
    splits.append(uniform_split(buckets, align))
    return min(splits, key=lambda split: (split.cost_bytes, sum(split.groups)))


SPLITS = {"uniform": uniform_split, "weighted": weighted_split}


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table. The page of `layers[i]` lies i pages into each block."""

    kind: LayerKind
    layers: tuple[int, ...]
    page_bytes: int
    window: int = 0  # a token attends to this many positions, its own included

    def peak_blocks(self, tokens: int, chunk: int, page_tokens: int) -> int:
        """The most blocks held at once by a request of `tokens`, computed `chunk` at a time."""
        if self.kind == "recurrent":
            return 1
        blocks = ceil_div(tokens, page_tokens)
        if self.kind == "window":
            # The window need not start on a page boundary.
            return min(blocks, ceil_div(self.window - 1 + chunk, page_tokens) + 1)
        return blocks


@dataclass(frozen=True)
class CacheLayout:
    page_tokens: int  # a power of two, 16 or more
    block_bytes: int
    groups: tuple[CacheGroup, ...]

    def peak_blocks(self, tokens: int, chunk: int) -> int:
        return sum(group.peak_blocks(tokens, chunk, self.page_tokens) for group in self.groups)

    def pool_blocks(self, tokens: int, slots: int) -> int:
        """A pool with pages for that many tokens, and a recurrent state for each batch slot."""
        pages = ceil_div(tokens, self.page_tokens)
        return sum(slots if group.kind == "recurrent" else pages for group in self.groups)

    def block_tables(self, tokens: int, blocks: Iterator[int]) -> list[list[int]]:
        """Block tables for a request of `tokens`, filled from `blocks` without an allocator."""
        sizes = [group.peak_blocks(tokens, tokens, self.page_tokens) for group in self.groups]
        return [list(islice(blocks, size)) for size in sizes]

    def padding_bytes(self, group: CacheGroup) -> int:
        """The bytes that one block of this group leaves unused."""
        return self.block_bytes - len(group.layers) * group.page_bytes


def tokens_in_flight(policy: Policy, draft_tokens: int) -> int:
    """The most tokens that one request can have in unfinished steps. A sliding-window group needs
    pages for these as well as for its window."""
    return max(policy.chunk, 1 + draft_tokens) * (2 if policy.overlap else 1)


def lay_out(
    buckets: Sequence[CacheGroup],
    grouping: str,
    *,
    page_tokens: int,
    longest: int,
    chunk: int,
    align: int = 64,
) -> CacheLayout:
    """Deal each bucket, given as one group of all its layers, round-robin into cache groups."""
    sizes = [
        LayerBucket(len(b.layers), b.page_bytes, b.peak_blocks(longest, chunk, page_tokens))
        for b in buckets
    ]
    split = SPLITS[grouping](sizes, align)
    groups = tuple(
        CacheGroup(bucket.kind, bucket.layers[first::count], bucket.page_bytes, bucket.window)
        for bucket, count in zip(buckets, split.groups, strict=True)
        for first in range(count)
    )
    return CacheLayout(page_tokens, split.block_bytes, groups)
