"""`plan-memory --simulate GPU`: each card's memory under vLLM, as the estimate has it."""

from msgspec import Struct

from engine_bridge.checkpoint.anatomy import anatomy_of
from engine_bridge.checkpoint.config import read_object
from engine_bridge.checkpoint.locate import locate_config
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.vllm_estimate import fitting_shards
from engine_bridge.simulator.vllm_memory import vllm_defaults
from engine_bridge.step.layout import tokens_in_flight


class ShardMemory(Struct, kw_only=True):
    """Bytes are each card's."""

    tensor_parallel_size: int
    weights_bytes: int
    pool_bytes: int
    max_model_len: int  # the longest request that the pool holds
    requests: int  # of `request_tokens`, at once


class GpuMemory(Struct, kw_only=True):
    model: str
    gpu: str
    target: str = "vllm"
    request_tokens: int
    sizes: list[ShardMemory]  # those that fit, the smallest first


def gpu_memory(
    gpu: str, options: EngineOptions, policy: Policy, request_tokens: int | None
) -> GpuMemory:
    path = locate_config(options.model)
    shards = fitting_shards(anatomy_of(read_object(path), str(path)), gpu, options, policy)
    longest = max(pool.longest_request for _, pool in shards)
    if (tokens := request_tokens or shards[0][1].longest_request) > longest:
        raise BadInput(f"--request-tokens {tokens} is beyond the longest request, {longest}")
    in_flight = tokens_in_flight(policy.over(vllm_defaults(gpu)), options.draft_tokens)
    sizes = [
        ShardMemory(
            tensor_parallel_size=shard.cards,
            weights_bytes=round(shard.weights_bytes),
            pool_bytes=pool.blocks * pool.layout.block_bytes,
            max_model_len=pool.longest_request,
            requests=pool.blocks // pool.layout.peak_blocks(tokens, in_flight),
        )
        for shard, pool in shards
    ]
    return GpuMemory(model=options.model, gpu=gpu, request_tokens=tokens, sizes=sizes)
