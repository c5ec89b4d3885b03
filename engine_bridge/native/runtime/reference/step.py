"""A batch on the device, cut into tiles that bound attention's working memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import Rope
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.sizing.workspace import DECODE_TILE_KEYS, QUERY_TILE


@dataclass(frozen=True)
class Tile:
    """Neighbouring sequences with equally many rows: some decodes, or a part of one prefill."""

    sequences: slice
    rows: slice
    context: int  # the longest among them


class TiledBatch:
    def __init__(self, batch: Batch, frequencies: dict[Rope, Tensor], device: torch.device) -> None:
        self.batch = batch
        self.tokens, self.positions, self.tables, self.sample_rows, starts = (
            torch.from_numpy(array).to(device, torch.int64)
            for array in (
                batch.tokens,
                batch.positions,
                batch.tables,
                batch.sample_rows,
                batch.starts,
            )
        )
        self.sequences = torch.repeat_interleave(starts.diff())  # of each row
        self.tiles = list(_tiles(batch))
        self.cos_sin: dict[Rope, tuple[Tensor, Tensor]] = {}
        for rope, rates in frequencies.items():
            angles = self.positions[:, None, None].float() * rates
            self.cos_sin[rope] = (angles.cos() * rope.amplitude, angles.sin() * rope.amplitude)


def _tiles(batch: Batch) -> Iterator[Tile]:
    contexts, starts = batch.contexts.tolist(), batch.starts.tolist()
    longest = max(contexts[: batch.decodes], default=1)
    for rows, run in groupby(range(batch.decodes), lambda each: starts[each + 1] - starts[each]):
        alike, together = list(run), max(1, DECODE_TILE_KEYS // (longest * rows))
        for first in alike[::together]:
            end = min(first + together, alike[-1] + 1)
            span = slice(first, end)
            yield Tile(span, slice(starts[first], starts[end]), max(contexts[span]))
    for sequence in range(batch.decodes, len(contexts)):
        end = starts[sequence + 1]
        for first in range(starts[sequence], end, QUERY_TILE):
            last = min(first + QUERY_TILE, end)
            context = contexts[sequence] - (end - last)
            yield Tile(slice(sequence, sequence + 1), slice(first, last), context)
