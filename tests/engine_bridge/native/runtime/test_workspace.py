"""The planned workspace against what the CPU kernels ask for."""

from dataclasses import replace

import pytest
import torch

from engine_bridge.native.runtime.cpu.backend import CpuBackend
from engine_bridge.sizing.workspace import StepLimits, cpu_bytes, sampling_bytes
from tests.engine_bridge.native.runtime.tiny import TINY, make_backend


@pytest.mark.parametrize(
    ("family", "quantize"), [*((name, None) for name in TINY), ("llama", "int8")]
)
def test_the_plan_covers_the_cpu_kernels_with_little_to_spare(family, quantize):
    shape = replace(TINY[family], hidden_size=512, mlp_size=2048)
    if cause := CpuBackend.why_unsupported(shape, torch.device("cpu"), torch.bfloat16):
        pytest.skip(cause)
    limits = StepLimits(
        shape=shape, itemsize=2, chunk=4096, slots=16, context=1024, quantized=bool(quantize)
    )

    def portable(config, source):
        return CpuBackend(config, source, "portable")

    backend = make_backend(shape, portable, torch.bfloat16, max_chunk=4096, quantize=quantize)
    taken = backend.workspace.at_least(limits.rows).nbytes
    assert taken <= cpu_bytes(limits) - sampling_bytes(limits) <= 1.15 * taken
