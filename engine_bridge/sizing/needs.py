"""What a model needs under each grouping, from its config alone, by the engine's own sizing."""

from collections import Counter
from dataclasses import replace
from typing import Any

from msgspec import Struct

from engine_bridge.checkpoint.config import read_object, shape_of
from engine_bridge.checkpoint.locate import locate_config
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions, Grouping, Quantization
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.budget import MemoryPlan, plan_memory
from engine_bridge.sizing.placement import Placement, named_device, settle_dtype, tuned_kernels
from engine_bridge.sizing.probe import probe
from engine_bridge.step.layout import tokens_in_flight


class GroupNeed(Struct, kw_only=True):
    kind: str
    layers: int
    page_bytes: int
    padding_bytes: int  # unused in each block
    blocks: int  # taken by one request


class GroupingPlan(Struct, kw_only=True):
    weights_bytes: int
    workspace_bytes: int
    pool_bytes: int
    total_bytes: int
    blocks: int
    block_bytes: int
    block_tokens: int
    max_model_len: int
    max_chunk: int
    max_seats: int
    policy: dict[str, Any]  # that the engine would start with
    groups: list[int]  # how many each bucket becomes
    cache_groups: list[GroupNeed]
    cost_bytes: int  # of one request
    waste_bytes: int  # the padding in that cost
    requests: int  # how many the pool holds at once
    notices: tuple[str, ...]


class MemoryNeeds(Struct, kw_only=True):
    model: str
    family: str
    device: str
    dtype: str
    quantize: Quantization | None
    kernels: str
    free_bytes: int  # for each replica
    request_tokens: int
    uniform: GroupingPlan
    weighted: GroupingPlan


def memory_needs(
    options: EngineOptions,
    policy: Policy,
    request_tokens: int | None = None,
    memory_bytes: int | None = None,
) -> MemoryNeeds:
    """The needs on this machine, or with `memory_bytes` on a device that has that much free."""
    path = locate_config(options.model)
    shape = shape_of(read_object(path), str(path))
    placement = _placement(shape, options, memory_bytes)

    def plan(grouping: Grouping) -> MemoryPlan:
        grouped = options.model_copy(update={"cache_groups": grouping})
        return plan_memory(shape, placement, grouped, policy)

    uniform, weighted = plan("uniform"), plan("weighted")
    longest = max(uniform.max_model_len, weighted.max_model_len)
    tokens = request_tokens or longest
    if tokens > (context := options.max_model_len or shape.max_positions):
        raise BadInput(f"a request of {tokens} tokens is beyond the context of {context}")
    return MemoryNeeds(
        model=options.model,
        family=shape.family,
        device=placement.device,
        dtype=placement.dtype,
        quantize=placement.quantize,
        kernels=placement.kernels,
        free_bytes=placement.free_bytes,
        request_tokens=tokens,
        uniform=_report(uniform, placement, policy, tokens),
        weighted=_report(weighted, placement, policy, tokens),
    )


def _placement(shape: ModelShape, options: EngineOptions, memory_bytes: int | None) -> Placement:
    device, _ = named_device(options.device)
    if memory_bytes and device != "auto":  # perhaps another machine's device, so no probe
        kernels = tuned_kernels(options, device)
        dtype = settle_dtype(options, device, kernels)
        placement = Placement(
            device=device,
            dtype=dtype,
            kernels=kernels,
            free_bytes=memory_bytes,
            quantize=options.quantize,
        )
    elif found := (probed := probe(shape, options)).placement:
        placement = found
    else:
        raise BadInput(f"{probed.refusal}; to plan for another machine, give its --memory")
    if memory_bytes:
        sharers = options.replicas if placement.device == "cpu" else 1
        return replace(placement, free_bytes=memory_bytes // sharers)
    return placement


def _report(plan: MemoryPlan, placement: Placement, policy: Policy, tokens: int) -> GroupingPlan:
    policy = policy.over(plan.defaults)
    layout, in_flight = plan.layout, tokens_in_flight(policy, plan.draft_tokens)
    needs = [
        GroupNeed(
            kind=group.kind,
            layers=len(group.layers),
            page_bytes=group.page_bytes,
            padding_bytes=layout.padding_bytes(group),
            blocks=group.peak_blocks(tokens, in_flight, layout.page_tokens),
        )
        for group in layout.groups
    ]
    blocks = sum(need.blocks for need in needs)
    return GroupingPlan(
        weights_bytes=plan.weights_bytes,
        workspace_bytes=plan.workspace_bytes,
        pool_bytes=plan.pool_bytes,
        total_bytes=plan.total_bytes,
        blocks=plan.blocks,
        block_bytes=layout.block_bytes,
        block_tokens=layout.page_tokens,
        max_model_len=plan.max_model_len,
        max_chunk=plan.max_chunk,
        max_seats=plan.max_seats,
        policy=policy.model_dump(),
        groups=list(Counter((group.kind, group.window) for group in layout.groups).values()),
        cache_groups=needs,
        cost_bytes=blocks * layout.block_bytes,
        waste_bytes=sum(need.blocks * need.padding_bytes for need in needs),
        requests=plan.blocks // blocks,
        notices=placement.notices + plan.notices,
    )
