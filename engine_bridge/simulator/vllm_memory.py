"""The defaults that vLLM chooses for a card, and the KV pool that it then has room for."""

from bisect import bisect_left
from typing import NamedTuple

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import GPUS
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.shard import Shard
from engine_bridge.sizing.budget import layout_of_layers
from engine_bridge.step.layout import CacheLayout, tokens_in_flight
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.display import byte_size

_VISIBLE_SHARE = 0.99  # the driver keeps the rest
_UTILIZATION = 0.92  # --gpu-memory-utilization, where vLLM does not size the pool by measuring
_RUNTIME_BYTES = 2**29  # graphs and kernels' buffers
_NCCL_BYTES = 400 * 2**20
_HYBRID_BLOCK_ALIGN = 64


class VllmPool(NamedTuple):
    layout: CacheLayout
    blocks: int
    longest_request: int  # that it holds, up to the context


def vllm_defaults(gpu: str | None) -> Policy:
    """As `EngineArgs.get_batch_defaults` chooses them for `vllm serve`. A card that is not known
    counts as a small one, as it does there."""
    memory_gib = GPUS[gpu].memory_gib if gpu else 0
    if memory_gib >= 160:
        chunk, slots = 16384, 1024
    elif memory_gib >= 70 and gpu != "a100":
        chunk, slots = 8192, 1024
    else:
        chunk, slots = 2048, 256
    return Policy(chunk=chunk, max_num_seqs=slots, admission="estimate", overlap=True)


def graph_tokens(gpu: str, policy: Policy) -> int:
    """The largest step that vLLM captures a CUDA graph for."""
    return min(2 * policy.max_num_seqs, 1024 if gpu == "b200" else 512)


def chunk_block_tokens(shard: Shard) -> int:
    """A hybrid's block has as many tokens as take the room of a state, and ends its chunks."""
    return _HYBRID_BLOCK_ALIGN * ceil_div(
        shard.state_bytes, _HYBRID_BLOCK_ALIGN * shard.token_bytes
    )


def plan_pool(shard: Shard, options: EngineOptions, policy: Policy) -> VllmPool:
    """Each card's pool. Raises BadInput if a pool that was given is too large for the card."""
    model = shard.model
    context = options.max_model_len or model.max_positions
    grouping = "weighted" if model.delta else "uniform"  # whichever wastes as little as vLLM does
    layout = layout_of_layers(
        model.layers,
        shard.token_bytes,
        shard.state_bytes,
        grouping,
        longest=context,
        chunk=policy.chunk,
    )
    is_given = bool(options.kv_tokens or options.kv_cache_memory_bytes)
    usable = shard.card.memory_gib * 2**30 * _VISIBLE_SHARE * (1 if is_given else _UTILIZATION)
    workspace = _workspace_bytes(shard, options.max_chunk or policy.chunk)
    room = max(int(usable - shard.weights_bytes - workspace), 0)
    blocks = (options.kv_cache_memory_bytes or room) // layout.block_bytes
    if options.kv_tokens:
        blocks = layout.pool_blocks(options.kv_tokens, policy.max_num_seqs)
    if blocks * layout.block_bytes > room:
        raise BadInput(
            f"the KV pool does not fit beside {byte_size(shard.weights_bytes)} of weights on each "
            f"{shard.gpu}: the largest that fits is about {byte_size(room)}"
        )
    in_flight = tokens_in_flight(policy, options.draft_tokens)
    longest = bisect_left(
        range(1, context + 1), True, key=lambda n: layout.peak_blocks(n, in_flight) > blocks
    )
    return VllmPool(layout, blocks, longest)


def _workspace_bytes(shard: Shard, chunk: int) -> float:
    activations = 3 * shard.model.mlp_width / shard.cards + 4 * shard.model.hidden_size
    return _RUNTIME_BYTES + 2 * chunk * activations + (_NCCL_BYTES if shard.cards > 1 else 0)
