from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.models import CONFIGS, shape_named
from engine_bridge.native.runtime.cuda import model, sampler
from engine_bridge.native.runtime.cuda.backend import CudaBackend
from tests.engine_bridge.native.runtime.cuda.devices import DEVICE, DTYPE, NEEDS_GPU
from tests.engine_bridge.native.runtime.tiny import TINY

SHAPE = replace(TINY["llama"], max_positions=24)


def why_unsupported(shape=SHAPE, draft_tokens=0):
    return CudaBackend.why_unsupported(shape, DEVICE, DTYPE, draft_tokens)


def no_compiler(*args):
    raise RuntimeError("Failed to find C compiler")


FAULTS = {
    "wrong": (model.rows, "gated", lambda gates, values, gate: gates * values, "% off"),
    "NaN": (model, "attend", lambda out, *rest: out.fill_(torch.nan), "nan% off"),
    "no draw": (sampler.sampling, "sample", lambda *args: None, "draw other tokens"),
    "no logprobs": (sampler.logprobs, "write_logprobs", lambda *args: None, "other logprobs"),
    "raises": (model.rows, "embed", no_compiler, "RuntimeError: Failed to find C compiler"),
}


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_sound_kernels_pass(draft_tokens):
    assert why_unsupported(draft_tokens=draft_tokens) is None


@pytest.mark.parametrize(("module", "name", "broken", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_broken_kernel_is_named_loudly(monkeypatch, module, name, broken, cause):
    monkeypatch.setattr(module, name, broken)
    found = why_unsupported()
    assert found.startswith("THE GPU KERNELS FAILED THEIR START-UP CHECK")
    assert cause in found


def test_heads_too_wide():
    assert "up to 256, not 512" in why_unsupported(replace(SHAPE, head_dim=512))


class TestRealShapes:
    pytestmark = NEEDS_GPU

    @pytest.mark.parametrize("name", CONFIGS)
    def test_passes(self, name):
        assert why_unsupported(shape_named(name)) is None
