"""The two groupings on a live engine, against what plan-memory predicts."""

import pytest

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.needs import memory_needs
from tests.engine_bridge.native.runtime.driver import random_tokens
from tests.engine_bridge.native.runtime.serving import serve, start
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint

LINEAR, SLIDING, FULL = ["linear_attention"], ["sliding_attention"], ["full_attention"]
HYBRIDS = {
    "qwen3_5": (LINEAR + FULL) * 3 + LINEAR,
    "gemma3": (SLIDING + FULL) * 3 + SLIDING,
}
POLICY = {"chunk": 32, "max_num_seqs": 16}
FLAGS = {"device": "cpu", "dtype": "float32", "max_model_len": 128, "kv_cache_memory_bytes": "2MiB"}


@pytest.mark.parametrize("family", HYBRIDS)
def test_weighted_holds_more_in_the_same_bytes_with_the_same_output(family, tmp_path):
    config = CONFIGS[family] | {"num_hidden_layers": 7, "layer_types": HYBRIDS[family]}
    folder = save_checkpoint(tmp_path, config)
    options = EngineOptions.parse(FLAGS | {"model": str(folder)})
    capacity = memory_needs(options, Policy.parse(POLICY), 128, memory_bytes=2**30)
    assert capacity.weighted.requests > capacity.uniform.requests

    prompts = [random_tokens(96, seed) for seed in range(capacity.weighted.requests + 1)]
    outputs = []
    for grouping in ("uniform", "weighted"):
        engine, plan = (
            start(folder, POLICY, cache_groups=grouping, **FLAGS),
            getattr(capacity, grouping),
        )
        assert engine.executor.info.blocks == plan.blocks
        served = serve(engine, prompts, 32)
        assert max(step.running for step in served.steps) == plan.requests
        outputs.append(served.outputs)
    assert outputs[0] == outputs[1]
