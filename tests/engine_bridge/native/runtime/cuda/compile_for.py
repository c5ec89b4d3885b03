"""Compiles each launch of a real step for a chip that need not be here, and prints what it needs.

    python -m tests.engine_bridge.native.runtime.cuda.compile_for CAPABILITY SHARED_KIB MODEL...

It is a process of its own because Triton cannot compile once its interpreter is on.
"""

import json
import sys
from dataclasses import replace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.models import shape_named
from engine_bridge.native.runtime.cuda.kernels import common
from engine_bridge.native.runtime.cuda.model import TritonModel
from tests.engine_bridge.native.runtime.tiny import make_backend

# Sizes that only make the weights and tables large.
NARROW = {"hidden_size": 64, "mlp_size": 64, "vocab_size": 20_000, "max_positions": 64}


class AbsentChip:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_launches(name):
    """Kernels by their hash, after each of several tiers has run in turn."""
    shape = shape_named(name)
    shape = replace(shape, layers=tuple(dict.fromkeys(shape.layers)), **NARROW)
    model = make_backend(shape, TritonModel, torch.bfloat16, blocks=1, max_chunk=256)
    # In the same shape, so that only the kernels that drafts change are compiled again.
    drafting = make_backend(
        shape, TritonModel, torch.bfloat16, blocks=1, max_chunk=256, draft_tokens=3
    )
    compiled, late = {}, 0
    launch = triton.JITFunction.run

    def compile_only(*args, warmup, **kwargs):
        kernel = launch(*args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch("torch.nn.functional.linear", lambda x, w, bias: x.new_empty(len(x), len(w))),
    ):
        for each in (model, drafting):
            tiers, counts = each.staging.tiers, []
            for tier in (tiers.fit(1, 1, True), tiers.fit(1, 1, False), *tiers.all()):
                each.run_and_sample(each.staging.empty_step(tier))
                counts.append(len(compiled))
            late += counts[-1] - counts[1]
    return {
        "late": late,
        "kernels": [
            {"name": k.name, "shared": k.metadata.shared, "cubin": len(k.asm["cubin"])}
            for k in compiled.values()
        ],
    }


if __name__ == "__main__":
    capability, shared_kib, *names = sys.argv[1:]
    triton.runtime.driver.set_active(AbsentChip(int(capability)))
    with patch.object(common, "INTERPRETER", common.Chip(108, int(shared_kib) << 10)):
        print(json.dumps({name: compile_launches(name) for name in names}))
