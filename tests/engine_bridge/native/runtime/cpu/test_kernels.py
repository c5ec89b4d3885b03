"""Every variant that this CPU runs, against the float32 reference."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.native.runtime.cpu.backend import CpuBackend
from engine_bridge.native.runtime.cpu.library import runnable_variants
from engine_bridge.step.plan import Checkpoint, Plan, Span
from tests.engine_bridge.native.runtime.driver import Driver, random_tokens
from tests.engine_bridge.native.runtime.tiny import CONFIGS, MINISTRALS, TINY, make_backend

AWKWARD = {
    "vocab_size": 301,
    "hidden_size": 75,
    "intermediate_size": 101,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 22,
}
AWKWARD_DELTA = {
    "head_dim": 40,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 87,
    "linear_conv_kernel_dim": 3,
}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
SHAPES = TINY | {
    name: shape_of(CONFIGS[family] | change)
    for name, (family, change) in {
        "odd sizes and biases": ("llama", AWKWARD | {"attention_bias": True, "mlp_bias": True}),
        "odd sizes in a hybrid": ("qwen3_5", AWKWARD | AWKWARD_DELTA),
        "odd sizes and post-norms": ("gemma3", AWKWARD | {"sliding_window": 1}),
        "a window wider than a span": ("mistral", {"sliding_window": 300}),
        "wide heads, none shared": ("qwen3", {"head_dim": 256, "num_key_value_heads": 4}),
        "queries that grow": ("llama", MINISTRALS["ministral3"]),
        "narrow heads and yarn": ("qwen2", {"head_dim": 2, "rope_scaling": YARN}),
    }.items()
}
SEQUENCES = [random_tokens(length, seed=length) for length in (5, 37, 600, 20, 259)]

# The error's norm over the logits' norm. Keys and values are rounded to bfloat16 in every variant,
# and in avx512bf16 so are the inputs of each product. docs/performance.md states the same bounds.
TOLERANCE = dict.fromkeys(runnable_variants(), 0.015) | {"avx512bf16": 0.04}

every_variant = pytest.mark.parametrize("variant", runnable_variants())


def driver(shape, variant, page_tokens=None):
    def build(config, source):
        if page_tokens:
            config = replace(config, layout=with_page_tokens(config.layout, page_tokens))
        return CpuBackend(config, source, variant)

    return Driver(make_backend(shape, build, torch.bfloat16))


def with_page_tokens(layout, tokens):
    times = tokens // layout.page_tokens
    groups = tuple(replace(group, page_bytes=group.page_bytes * times) for group in layout.groups)
    return replace(
        layout, page_tokens=tokens, block_bytes=layout.block_bytes * times, groups=groups
    )


@cache
def exact_logits(name):
    return Driver(make_backend(SHAPES[name])).logits(SEQUENCES, chunk=1024)


def assert_same_bits(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@every_variant
@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_near_the_reference(name, variant):
    found = driver(SHAPES[name], variant).logits(SEQUENCES, chunk=1024)
    for ours, exact in zip(found, exact_logits(name), strict=True):
        assert (ours - exact).norm() / exact.norm() < TOLERANCE[variant]


@every_variant
@pytest.mark.parametrize("name", SHAPES)
def test_neither_chunk_size_nor_company_changes_a_bit(name, variant):
    start = partial(driver, SHAPES[name], variant)
    alone = [start().logits([tokens], chunk=1024)[0] for tokens in SEQUENCES]
    for chunk in (1, 7, 100, 1024):
        assert_same_bits(start().logits(SEQUENCES, chunk), alone)


@every_variant
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_neither_threads_nor_page_size_changes_a_bit(family, variant, set_threads):
    set_threads(1)
    expected = driver(TINY[family], variant).logits(SEQUENCES, chunk=64)
    for threads, page_tokens in [(2, 32), (3, 128), (9, 512)]:
        set_threads(threads)
        assert_same_bits(driver(TINY[family], variant, page_tokens).logits(SEQUENCES, 64), expected)


@every_variant
def test_a_step_of_more_rows_than_one_block_of_a_product_holds(variant):
    shape = shape_of(CONFIGS["llama"] | {"intermediate_size": 4096, "num_hidden_layers": 2})
    whole, chunked = (driver(shape, variant).logits(SEQUENCES[4:], chunk) for chunk in (1024, 16))
    assert_same_bits(whole, chunked)


@every_variant
@pytest.mark.parametrize("position", [1, 32, 50], ids=["first token", "inside", "last token"])
def test_a_checkpoint_copied_back_continues_the_sequence(position, variant):
    shape, tokens = SHAPES["odd sizes in a hybrid"], random_tokens(70)
    (expected,) = driver(shape, variant).logits([tokens], chunk=70, decodes=0)
    run = driver(shape, variant)
    other, request = run.request(1, tokens[:9], 9), run.request(0, tokens, 70)
    groups = enumerate(run.layout.groups)
    saved = {index: run.free.pop() for index, group in groups if group.kind == "recurrent"}
    saving = Span(request, 0, 50, False, Checkpoint(position, saved))
    run.step(Plan([Span(other, 0, 9, True), saving]))
    assert_same_bits(run.step(Plan([Span(request, 50, 20, True)])), expected)

    copies = [(block, request.tables[group][0]) for group, block in saved.items()]
    again = Plan([Span(request, position, 70 - position, True)], copies=copies)
    assert_same_bits(run.step(again), expected)
