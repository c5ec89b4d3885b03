from dataclasses import replace

import pytest
import torch

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.checkpoint.shape import DeltaShape, LayerShape, Rope
from engine_bridge.native.runtime.cuda.check import worst_error
from engine_bridge.native.runtime.cuda.model import TritonModel
from engine_bridge.native.runtime.sources import random_source
from engine_bridge.step.plan import Checkpoint, Plan, Span, decode_span
from tests.engine_bridge.native.runtime.cuda.devices import (
    DEVICE,
    DTYPE,
    HAS_GPU,
    NEEDS_GPU,
    TOLERANCE,
)
from tests.engine_bridge.native.runtime.driver import Driver, random_tokens
from tests.engine_bridge.native.runtime.tiny import MINISTRALS, TINY, make_backend

HYBRID = replace(TINY["qwen3_5"], layers=TINY["qwen3_5"].layers[2:])


def attention_only(heads, kv_heads, head_dim, window=0):
    """The first of two layers shows a fault in any row; the last, only in a sampled one."""
    rope = Rope(dim=head_dim, theta=1e4, amplitude=1.1)
    return replace(
        TINY["qwen3"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        hidden_size=72,
        attention_scale=head_dim**-0.5,
        max_positions=8192,
        layers=(LayerShape("window" if window else "full", rope, window),) * 2,
    )


def on_device(shape, dtype=DTYPE, **ceilings):
    return make_backend(shape, TritonModel, dtype, DEVICE, **({"max_seats": 3} | ceilings))


def assert_agrees(model, lengths, chunk, decodes=1, tolerance=TOLERANCE, free=None):
    sequences = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    config, driver = model.config, Driver(model)
    driver.free = free or driver.free
    reference = make_backend(model.shape, blocks=4096, max_seats=config.max_seats)
    expected = Driver(reference).logits(sequences, 1024, decodes)
    found = driver.logits(sequences, chunk, decodes)
    assert worst_error(torch.cat(found), torch.cat(expected)) < tolerance


@pytest.mark.parametrize("family", TINY)
def test_every_family_in_mixed_steps(family):
    assert_agrees(on_device(TINY[family]), [3, 75], chunk=70)


ATTENTION = {
    "queries that grow with their position": (shape_of(MINISTRALS["ministral3"]), [40], 64),
    "seven heads a group, of an odd size": (attention_only(7, 1, 80), [4, 45], 30),
    "the widest heads": (attention_only(2, 1, 256), [4, 75], 50),
    "no grouping, and a window shorter than a tile": (attention_only(2, 2, 32, 5), [40], 64),
    "more heads a group than a tile has rows": (attention_only(20, 1, 16), [15], 64),
    "contexts cut into pieces": (attention_only(1, 1, 16), [800], 780),
    "windows cut into pieces": (attention_only(1, 1, 16, 200), [260], 1024),
}


@pytest.mark.parametrize(("shape", "lengths", "chunk"), ATTENTION.values(), ids=ATTENTION)
def test_attention(shape, lengths, chunk):
    assert_agrees(on_device(shape), lengths, chunk)


@pytest.mark.parametrize(("heads", "window"), [(4, 0), (20, 5)], ids=["4 a tile", "1 a tile"])
def test_drafts_alone_and_beside_a_prompt_and_after_a_miss(heads, window):
    def logits(model):
        driver = Driver(model)
        long, short, new = (driver.request(n, random_tokens(150, n), 1) for n in range(3))
        start = 14 if window else 140  # long enough to be cut into pieces
        plans = [
            Plan([Span(long, 0, start), Span(short, 0, 3)]),
            Plan([Span(short, 3), decode_span(long, start, [9, 8, 7, 6, 5])], decodes=2),
            Plan(
                [decode_span(long, start + 1, [4]), decode_span(short, 4, [3, 2]), Span(new, 0, 2)],
                2,
            ),
        ]
        return torch.cat([driver.step(plan) for plan in plans])

    shape = attention_only(heads, 1, 16, window)
    expected = logits(make_backend(shape, draft_tokens=5))
    assert len(expected) == 2 + 7 + 6
    assert worst_error(logits(on_device(shape, draft_tokens=5)), expected) < TOLERANCE


def test_biases_with_one_row_and_with_several():
    shape = replace(TINY["qwen2"], layers=TINY["qwen2"].layers[:1], mlp_bias=True, out_bias=True)
    assert_agrees(on_device(shape), [9], chunk=8)


def test_float16():
    assert_agrees(on_device(HYBRID, torch.float16), [3, 20], chunk=16, tolerance=0.01)


def test_pages_longer_than_a_read():
    delta = DeltaShape(key_heads=1, value_heads=2, key_dim=128, value_dim=128, conv_kernel=3)
    model = on_device(replace(HYBRID, delta=delta, kv_heads=4), blocks=16)
    assert model.config.layout.page_tokens >= 128
    assert_agrees(model, [model.config.layout.page_tokens + 3], chunk=1024)


def test_blocks_past_32_bit_offsets(tmp_path):
    model = on_device(HYBRID)
    block_bytes = model.config.layout.block_bytes
    blocks = 2**33 // block_bytes + 16
    if HAS_GPU:
        pool = torch.empty(blocks * block_bytes, dtype=torch.uint8, device=DEVICE)
    else:  # a sparse file, which takes neither memory nor disk
        pool = torch.from_file(
            str(tmp_path / "pool"), True, blocks * block_bytes, dtype=torch.uint8
        )
        (tmp_path / "pool").unlink()
    model.pages.data = pool.view(blocks, block_bytes)
    assert_agrees(model, [20], chunk=12, free=list(range(blocks - 14, blocks)))


@pytest.mark.parametrize("position", [21, 96], ids=["inside a chunk", "at the end"])
def test_a_checkpoint_resumes_a_prompt(position):
    shape = replace(HYBRID, layers=HYBRID.layers[:1])
    tokens = random_tokens(position + 2)
    driver = Driver(on_device(shape))
    first, second, saved = driver.request(0, random_tokens(96), 96), driver.request(1, tokens, 0), 7
    driver.step(Plan([Span(first, 0, 20, False)]))
    driver.step(Plan([Span(first, 20, 76, False, Checkpoint(position, {0: saved}))]))
    copies = [(saved, second.tables[0][0])]
    found = driver.step(Plan([Span(second, position, 2, True)], copies=copies))
    (expected,) = Driver(make_backend(shape)).logits([tokens], 1024, decodes=0)
    assert worst_error(found, expected) < TOLERANCE


def test_one_token_repeated_keeps_the_delta_rule_stable():
    shape, tokens = replace(HYBRID, layers=HYBRID.layers[:1]), [[5] * 130]
    (found,) = Driver(on_device(shape)).logits(tokens, 1024, decodes=0)
    (expected,) = Driver(make_backend(shape)).logits(tokens, 1024, decodes=0)
    assert worst_error(found, expected) < TOLERANCE


def test_padding_rows_write_nothing():
    model = TritonModel(on_device(HYBRID).config, random_source(HYBRID))
    model.pages.data.fill_(1)
    model.run(model.staging.empty_step(model.staging.tiers.fit(5, 2, prefills=True)))
    assert model.pages.data.eq(1).all()


class TestAtScale:
    """Too slow for the interpreter."""

    pytestmark = NEEDS_GPU

    @pytest.mark.parametrize("family", TINY)
    def test_many_ragged_sequences(self, family):
        """In float16: bfloat16 puts the worst of these 3,280 rows 37% off in plain torch too."""
        model = on_device(TINY[family], torch.float16, blocks=8192, max_seats=80)
        lengths = [42 + seed**2 % 211 for seed in range(80)]
        assert_agrees(model, lengths, chunk=1000, decodes=40, tolerance=0.03)

    @pytest.mark.parametrize(("keys", "values"), [(64, 128), (128, 64), (128, 128), (96, 192)])
    def test_delta_head_sizes(self, keys, values):
        delta = DeltaShape(
            key_heads=2, value_heads=6, key_dim=keys, value_dim=values, conv_kernel=4
        )
        model = on_device(replace(HYBRID, delta=delta), blocks=64)
        assert_agrees(model, [100, 1000, 300], chunk=333, decodes=3)

    @pytest.mark.parametrize(("dim", "window"), [(64, 0), (128, 0), (128, 2000), (256, 0)])
    def test_long_contexts(self, dim, window):
        model = on_device(attention_only(8, 2, dim, window), blocks=1024)
        assert_agrees(model, [100, 8000, 3000], chunk=333, decodes=3)
