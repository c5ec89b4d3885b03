"""Trained weights have outliers that random ones lack."""

import pytest
import torch
from tokenizers import Tokenizer
from torch.nn.functional import kl_div

from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.locate import locate
from engine_bridge.native.runtime.cpu.backend import CpuBackend
from engine_bridge.native.runtime.cpu.library import runnable_variants
from engine_bridge.native.runtime.reference.backend import ReferenceBackend
from engine_bridge.native.runtime.sources import file_source
from engine_bridge.protocol.options import DEFAULT_MODEL
from tests.engine_bridge.native.runtime.driver import Driver
from tests.engine_bridge.native.runtime.tiny import make_backend

TEXT = (
    "The ferry leaves the harbour at seven each morning. It carries bread, letters and a few "
    "passengers to the island, and comes back before dark unless the wind has turned to the north."
)
LARGEST_ERROR = 0.25  # docs/performance.md states the same bound
LARGEST_DIVERGENCE = {"int8": 0.006, "int4": 0.1}


@pytest.mark.real_model
def test_every_variants_logits_are_near_the_reference():
    folder = locate(DEFAULT_MODEL, weights=True)
    shape = read_shape(folder)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids

    def logits(cls, dtype, *arguments, quantize=None):
        def build(config, _):
            return cls(config, file_source(folder, shape), *arguments)

        backend = make_backend(shape, build, dtype, blocks=8, quantize=quantize)
        return Driver(backend).logits([tokens], 64, decodes=8)[0]

    exact = logits(ReferenceBackend, torch.float32)
    for variant in runnable_variants():
        ours = logits(CpuBackend, torch.bfloat16, variant)
        assert (ours - exact).abs().max() < LARGEST_ERROR, variant
    for quantize, bound in LARGEST_DIVERGENCE.items():
        ours = logits(CpuBackend, torch.bfloat16, quantize=quantize).log_softmax(1)
        assert kl_div(ours, exact.softmax(1), reduction="batchmean") < bound, quantize
