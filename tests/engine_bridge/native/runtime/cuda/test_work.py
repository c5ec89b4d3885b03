import random
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.gpu.models import shape_named
from engine_bridge.native.runtime.cuda.kernels.attention import decode_tiling, prefill_tiling
from engine_bridge.native.runtime.cuda.kernels.common import Chip
from engine_bridge.native.runtime.cuda.records import Work
from engine_bridge.native.runtime.cuda.tiers import Tiers
from engine_bridge.native.runtime.cuda.work import plan_attention
from engine_bridge.sizing.workspace import graph_factor

H100 = Chip(132, 227 << 10)


@pytest.mark.parametrize("tiling_of", [decode_tiling, prefill_tiling])
@pytest.mark.parametrize("window", [0, 1024])
def test_pieces_cover_each_context_once_and_fit_their_buffers(tiling_of, window):
    rng, tiling, cut = random.Random(0), tiling_of(shape_named("smollm2-135m"), H100), 0
    for _ in range(100):
        counts = [rng.randint(1, 3 * tiling.tokens - 2) for _ in range(rng.randint(1, 40))]
        starts = [int(2 ** rng.uniform(0, 20)) - 1 for _ in counts]
        spans = [(sum(counts[:n]), count, starts[n], n) for n, count in enumerate(counts)]
        tiles = sum(counts) // tiling.tokens + len(counts)
        pieces = np.zeros((tiles + tiling.pieces, 7), np.int32)
        merges = np.zeros((min(tiles, tiling.pieces), 4), np.int32)
        plan_attention(Work(pieces, merges), spans, window, tiling)

        by_tile = defaultdict(list)
        for row, count, start, _, *keys_and_slot in pieces[pieces[:, 1] > 0].tolist():
            by_tile[row, count, start].append(keys_and_slot)
        rows = [row + n for row, count, _ in by_tile for n in range(count)]
        assert sorted(rows) == list(range(sum(counts)))
        merged = {row: list(range(first, end)) for row, count, first, end in merges if count}
        for (row, count, start), parts in by_tile.items():
            assert parts[0][0] == (max(0, start - window + 1) if window else 0)
            assert all(left[1] == right[0] for left, right in pairwise(parts))
            assert parts[-1][1] == start + count
            assert [slot for *_, slot in parts] == merged.get(row, [0])
        assert pieces[:, 6].max() < tiling.slots
        cut += len(merged)
    assert cut > 50


@pytest.mark.parametrize(("chunk", "slots"), [(1, 1), (100, 7), (512, 300), (8192, 256)])
def test_every_step_has_a_graph_that_holds_it(chunk, slots):
    tiers = Tiers(chunk, slots)
    captured = set(tiers.all())
    for sequences in range(1, slots + 1):
        steps = [(tokens, True) for tokens in range(sequences, chunk + sequences, 31)]
        for tokens, prefills in [(sequences, False), *steps]:
            tier = tiers.fit(tokens, sequences, prefills)
            assert tokens <= tier.tokens <= tiers.largest.tokens
            assert sequences <= tier.sequences <= tiers.largest.sequences
            assert tier in captured
            assert tier.tokens < max(tokens + 64, 1.07 * tokens)


@pytest.mark.parametrize("drafts", [1, 2, 6, 7, 30])
def test_steps_with_drafts_have_graphs_too_and_no_more_than_are_planned_for(drafts):
    tiers = Tiers(8192, 256, drafts)
    captured, rng = set(tiers.all()), random.Random(0)
    assert len(captured) <= len(Tiers(8192, 256).all()) * graph_factor(drafts)
    for _ in range(500):
        draws, chunk = rng.randint(1, 256 * (1 + drafts)), rng.choice([0, rng.randrange(8192)])
        tier = tiers.fit(draws + chunk, draws, prefills=chunk > 0)
        assert tier in captured
        assert draws <= tier.sequences <= tiers.largest.sequences
        assert draws + chunk <= tier.tokens <= tiers.largest.tokens


def test_decode_buckets_do_not_depend_on_the_chunk():
    for chunk in (16, 8192):
        buckets = [tier.tokens for tier in Tiers(chunk, 100).all() if not tier.prefills]
        assert buckets == [100, 96, 64, 48, 32, 24, 16, 8, 4, 2, 1]
