"""A server on a GPU, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from tests.engine_bridge.native.runtime.cuda.devices import NEEDS_GPU
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint

pytestmark = NEEDS_GPU


def test_a_server_takes_the_gpu_and_answers_many_clients(tmp_path):
    # A borrowed GPU machine may lack the web libraries.
    for library in ("httpx", "httptools", "starlette", "uvicorn"):
        pytest.importorskip(library)
    import httpx

    from engine_bridge.client.launch import LocalEngine

    folder = save_checkpoint(tmp_path, CONFIGS["qwen3_5"])
    options = EngineOptions(model=str(folder), kv_cache_memory_bytes=64 << 20, threads=1)
    with LocalEngine(options, Policy(overlap=True)) as engine:

        def complete(length):
            body = {"prompt": "ab" * length, "max_tokens": 40, "ignore_eos": True, "top_p": 0.9}
            return httpx.post(f"{engine.url}/v1/completions", json=body, timeout=120).json()

        replies = list(ThreadPoolExecutor(24).map(complete, range(1, 480, 20)))
        status = httpx.get(f"{engine.url}/status").json()
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [40] * 24
    assert (status["device"], status["kernels"]) == ("cuda:0", "triton")
