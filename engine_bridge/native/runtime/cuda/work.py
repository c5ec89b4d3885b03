"""Splits a step into work items, one for each Triton program. Their layouts are in records.py."""

from itertools import pairwise

from engine_bridge.native.runtime.batch import Ints
from engine_bridge.native.runtime.cuda.kernels.attention import Tiling
from engine_bridge.native.runtime.cuda.records import Work
from engine_bridge.support.arithmetic import ceil_div

# A sequence's first row, its count of tokens, the first one's position, and its number.
SequenceRows = tuple[int, int, int, int]


def plan_attention(
    work: Work[Ints], spans: list[SequenceRows], window: int, tiling: Tiling
) -> None:
    """Fill `work` with query tiles, and split the keys of any tile that has too many (split-KV)."""
    size = tiling.tokens
    tiles = spans
    if any(count > size for _, count, _, _ in spans):
        # A prompt's last tiles have the most keys, and the longest programs should start first.
        tiles = [
            (row + skip, min(size, count - skip), start + skip, sequence)
            for row, count, start, sequence in spans
            for skip in reversed(range(0, count, size))
        ]
    keys = [
        (max(start - window + 1, 0) if window else 0, start + count) for _, count, start, _ in tiles
    ]
    keys_per_split = max(
        tiling.least_keys, ceil_div(sum(end - first for first, end in keys), tiling.pieces)
    )
    pieces: list[int] = []
    merges: list[int] = []
    slot = 1
    for tile, (first, end) in zip(tiles, keys, strict=True):
        splits = round((end - first) / keys_per_split)
        if splits < 2:
            pieces += (*tile, first, end, 0)
            continue
        firsts = range(first, end, ceil_div(end - first, splits * tiling.keys) * tiling.keys)
        merges += (*tile[:2], slot, slot + len(firsts))
        for bounds in pairwise([*firsts, end]):
            pieces += (*tile, *bounds, slot)
            slot += 1
    work.pieces.reshape(-1)[: len(pieces)] = pieces
    work.merges.reshape(-1)[: len(merges)] = merges


def plan_chunks(chunks: Ints, sequences: Ints, size: int) -> None:
    """Cut prefills into chunks, one of which ends at any checkpoint; note each one's range."""
    used = 0
    for record in sequences:
        row, count, _, save_after = record[:4].tolist()
        bounds = [*range(0, save_after, size), *range(save_after, count, size), count]
        end = used + len(bounds) - 1
        chunks[used:end] = [(row + first, last - first) for first, last in pairwise(bounds)]
        record[4:] = used, end
        used = end
