"""Quantised weights, in every variant that this CPU runs."""

from functools import partial

import pytest
import torch

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.native.runtime.cpu.backend import CpuBackend
from engine_bridge.sizing import quantization
from engine_bridge.sizing.budget import weights_bytes
from tests.engine_bridge.native.runtime.cpu.test_kernels import (
    SEQUENCES,
    SHAPES,
    assert_same_bits,
    every_variant,
)
from tests.engine_bridge.native.runtime.driver import Driver
from tests.engine_bridge.native.runtime.tiny import CONFIGS, TINY, make_backend

NAMES = ["llama", "odd sizes and biases", "odd sizes in a hybrid", "odd sizes and post-norms"]
# The error's norm over the logits' norm.
TOLERANCE = {"int8": 0.03, "int4": 0.2}


@pytest.fixture(params=["int8", "int4"])
def quantize(request, monkeypatch):
    """Under int4 the tiny models have matrices of 4, 5 and 8 bits, as large ones do."""
    monkeypatch.setattr(quantization, "_NARROWEST_FOR_4_BITS", 0)
    return request.param


def driver(shape, variant, quantize, change=lambda name, tensor: tensor):
    def build(config, source):
        return CpuBackend(config, lambda name: change(name, source(name)), variant)

    return Driver(make_backend(shape, build, torch.bfloat16, quantize=quantize))


def error(shape, variant, quantize, change):
    """Against the same kernels at 16 bits, which test_kernels.py holds to the reference."""
    ours, exact = (
        torch.cat(driver(shape, variant, each, change).logits(SEQUENCES[:2], chunk=64))
        for each in (quantize, None)
    )
    return float((ours - exact).norm() / exact.norm())


@every_variant
@pytest.mark.parametrize("name", NAMES)
def test_logits_are_near_those_of_16_bits(name, variant, quantize):
    def tamed(name, tensor):  # at full strength, random layers amplify any error several times
        return tensor / 4 if "proj" in name else tensor

    bound = TOLERANCE[quantize] * (2 if SHAPES[name].post_norms else 1)  # which undo the taming
    assert bound / 10 < error(SHAPES[name], variant, quantize, tamed) < bound


@every_variant
@pytest.mark.parametrize("name", NAMES[1:3])
def test_no_chunk_company_or_thread_changes_a_bit(name, variant, quantize, set_threads):
    start = partial(driver, SHAPES[name], variant, quantize)
    set_threads(1)
    alone = [start().logits([tokens], chunk=1024)[0] for tokens in SEQUENCES]
    for chunk, threads in [(7, 1), (65, 3), (1024, 2)]:
        set_threads(threads)
        assert_same_bits(start().logits(SEQUENCES, chunk), alone)


@every_variant
def test_the_largest_codes_on_both_sides_do_not_overflow(variant, quantize):
    """Values that are nearly alone in their block turn into codes that are all extreme."""

    def lone_columns(name, tensor):
        if tensor.ndim == 2:
            tensor[:, 2:] = 0
        return tensor

    assert error(TINY["llama"], variant, quantize, lone_columns) < TOLERANCE[quantize]


def test_a_matrix_of_zeros_stays_zero(quantize):
    def silenced(name, tensor):
        return tensor * 0 if "o_proj" in name or "down_proj" in name else tensor

    assert error(TINY["llama"], None, quantize, silenced) < TOLERANCE["int8"]


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_plan_counts_the_bytes_that_loading_takes(quantize):
    wide = {"hidden_size": 1024, "intermediate_size": 1536, "num_hidden_layers": 1}
    shape = shape_of(CONFIGS["llama"] | wide)
    taken = driver(shape, None, quantize).backend._arena._used
    assert weights_bytes(shape, 2, quantize) == pytest.approx(taken, rel=0.01)
    share = {"int8": 8.5 / 16, "int4": 4.88 / 16}[quantize]
    assert taken == pytest.approx(share * weights_bytes(shape, 2), rel=0.02)
