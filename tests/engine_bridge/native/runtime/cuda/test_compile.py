import json
import os
import subprocess
import sys

import pytest

# Compute capability and KiB of shared memory. sm_80's kernels also serve sm_86 and sm_89, which
# have as little as sm_120.
CHIPS = {80: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {
    "_embed", "_add_norm", "_gated", "_gated_head_norm", "_rotate_and_store", "_attend", "_merge",
    "_convolve", "_keep_tails", "_decode", "_solve_chunks", "_scan_chunks", "_process_logits",
    "_sample_row", "_record_accepted", "_top_logprobs", "_times_vector",
}  # fmt: skip
MODEL = "qwen3.5-9b"  # it has every kernel, and the widest heads


@pytest.fixture(scope="module")
def compilers(pytestconfig):
    command = [sys.executable, "-m", "tests.engine_bridge.native.runtime.cuda.compile_for"]
    children = {
        capability: subprocess.Popen(
            [*command, str(capability), str(shared), MODEL],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            stdout=subprocess.PIPE,
        )
        for capability, shared in CHIPS.items()
    }
    yield children
    for child in children.values():
        child.kill()
        child.wait()
        child.stdout.close()


@pytest.mark.parametrize("capability", CHIPS)
def test_kernels_compile_once_for_every_tier_and_fit_the_chip(compilers, capability):
    report = json.loads(compilers[capability].communicate()[0])[MODEL]
    assert {kernel["name"] for kernel in report["kernels"] if kernel["cubin"]} == KERNELS
    assert max(kernel["shared"] for kernel in report["kernels"]) <= CHIPS[capability] << 10
    assert report["late"] == 0
