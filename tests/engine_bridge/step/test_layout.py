"""The search for a grouping."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_bridge.step.layout import (
    CacheGroup,
    LayerBucket,
    lay_out,
    uniform_split,
    weighted_split,
)

BUCKETS = st.lists(
    st.builds(LayerBucket, st.integers(1, 40), st.integers(1, 2**21), st.integers(1, 300)),
    min_size=1,
    max_size=3,
)
quickly = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(
    ("page_bytes", "uniform", "weighted"),
    [
        pytest.param(1_148_928, (592_846_848, (3, 1)), (592_846_848, (3, 1)), id="fp8"),
        pytest.param(692_736, (579_108_864, (3, 1)), (457_205_760, (5, 1)), id="nvfp4"),
    ],
)
def test_the_published_glm_figures(page_bytes, uniform, weighted):
    buckets = [LayerBucket(34, 1_122_304, 6), LayerBucket(12, page_bytes, 25)]
    splits = uniform_split(buckets), weighted_split(buckets)
    assert [(split.cost_bytes, split.groups) for split in splits] == [uniform, weighted]


def dealt_cost(buckets, counts, align):
    """Deals the layers out one by one, sharing no arithmetic with the search."""
    groups = [
        (len(range(first, bucket.layers, count)) * bucket.page_bytes, bucket.blocks)
        for bucket, count in zip(buckets, counts, strict=True)
        for first in range(count)
    ]
    block = max(size for size, _ in groups)
    return (block + -block % align) * sum(blocks for _, blocks in groups)


@quickly
@given(BUCKETS, st.sampled_from([1, 64, 4096]))
def test_weighted_equals_brute_force_and_is_never_worse_than_uniform(buckets, align):
    uniform, weighted = uniform_split(buckets, align), weighted_split(buckets, align)
    tried = [counts for counts in product(range(1, 9), repeat=len(buckets)) if sum(counts) <= 8]
    best = min((dealt_cost(buckets, c, align), sum(c)) for c in [*tried, uniform.groups])
    assert (weighted.cost_bytes, sum(weighted.groups)) == best
    assert weighted.cost_bytes == dealt_cost(buckets, weighted.groups, align) <= uniform.cost_bytes


@quickly
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["uniform", "weighted"]))
def test_every_layer_has_one_page_that_lies_inside_its_block(full, recurrent, grouping):
    buckets = [
        CacheGroup("full", tuple(range(full)), 4096),
        CacheGroup("recurrent", tuple(range(full, full + recurrent)), 6400),
    ]
    layout = lay_out(buckets, grouping, page_tokens=16, longest=200, chunk=64)
    layers = sorted(layer for group in layout.groups for layer in group.layers)
    assert layers == list(range(full + recurrent))
    assert min(layout.padding_bytes(group) for group in layout.groups) == 0
