"""Cuts a step's sequences into the pieces that single programs take."""

import numpy as np

from engine_bridge.memory.groups import ceil_div
from engine_bridge.runtime.batch import Ints
from engine_bridge.runtime.cuda.kernels.attention import Tiling
from engine_bridge.runtime.cuda.records import Work


def _deal(shares: Ints) -> tuple[Ints, Ints]:
    """[2, 3] gives the owners [0, 0, 1, 1, 1] and the places [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(shares), dtype=np.int32), shares)
    places = np.arange(len(owners)) - (shares.cumsum() - shares)[owners]
    return owners, places.astype(np.int32)


def plan_attention(
    work: Work[Ints], sequences: Ints, first: int, window: int, tiling: Tiling
) -> None:
    """Fill `work` for these records, which begin with sequence number `first`."""
    if not len(sequences):
        return
    rows, counts, starts = sequences[:, :3].T
    owners, places = _deal(-(-counts // tiling.tokens))
    # A prompt's last tiles have the most keys, and the longest programs should start first.
    owners, skipped = owners[::-1], places[::-1] * tiling.tokens
    rows, starts = rows[owners] + skipped, starts[owners] + skipped
    counts = np.minimum(counts[owners] - skipped, tiling.tokens)
    oldest = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
    ends = starts + counts

    lengths = ends - oldest
    fair = max(tiling.least_keys, ceil_div(int(lengths.sum()), tiling.pieces))
    spans = -(-lengths // np.maximum((lengths + fair // 2) // fair, 1))
    spans = -(-spans // tiling.keys) * tiling.keys
    shares = -(-lengths // spans)
    tiles, places = _deal(shares)
    keys_from = oldest[tiles] + places * spans[tiles]
    keys_to = np.minimum(keys_from + spans[tiles], ends[tiles])
    is_partial = shares[tiles] > 1
    slots = is_partial.cumsum() * is_partial
    work.pieces[: len(tiles)].T[:] = (
        rows[tiles], counts[tiles], starts[tiles], owners[tiles] + first, keys_from, keys_to, slots
    )  # fmt: skip

    cut = shares > 1
    end_slots = shares[cut].cumsum() + 1
    work.merges[: len(end_slots)].T[:] = rows[cut], counts[cut], end_slots - shares[cut], end_slots


def plan_chunks(chunks: Ints, sequences: Ints, size: int) -> None:
    """Cut prefills into chunks, one of which ends at any checkpoint; note each one's range."""
    used = 0
    for record in sequences:
        row, count, _, save_after = record[:4].tolist()
        edges = [*range(0, save_after, size), *range(save_after, count, size), count]
        end = used + len(edges) - 1
        chunks[used:end].T[:] = np.add(edges[:-1], row), np.diff(edges)
        record[4:] = used, end
        used = end
