"""Divides a device's memory: weights first, then the largest step's workspace, then the pool."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from engine_bridge.checkpoint.shape import LayerShape, ModelShape
from engine_bridge.checkpoint.tensors import role_of, tensor_sizes
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions, Quantization
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.defaults import GPU_DEFAULTS, nearest_defaults
from engine_bridge.sizing.placement import Placement
from engine_bridge.sizing.quantization import quantized_bytes, weight_bits
from engine_bridge.sizing.workspace import WORKSPACE, StepLimits
from engine_bridge.step.layout import CacheGroup, CacheLayout, LayerKind, lay_out, tokens_in_flight
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.display import byte_size

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
DEFAULT_MAX_CHUNK = 8192
DEFAULT_MAX_SEATS = 256
# A default pool on a CPU shares the machine with everything else.
CPU_POOL_BYTES = 4 * 2**30

_MIN_PAGE_TOKENS = 16
_PAGE_ALIGN = 256
_CPU_POOL_SHARE = 0.5
_GPU_MEMORY_SHARE = 0.9
# Default ceilings shrink until their workspace is at most this much of what the weights leave.
_WORKSPACE_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    weights_bytes: int
    workspace_bytes: int
    layout: CacheLayout
    blocks: int
    max_model_len: int
    max_chunk: int
    max_seats: int
    draft_tokens: int
    longest_request: int  # that the pool holds
    notices: tuple[str, ...]
    defaults: Policy = field(default_factory=Policy)  # for the policy's keys that are not set

    @property
    def pool_bytes(self) -> int:
        return self.blocks * self.layout.block_bytes

    @property
    def total_bytes(self) -> int:
        null_block = self.layout.block_bytes
        return self.weights_bytes + self.workspace_bytes + self.pool_bytes + null_block


def weights_bytes(shape: ModelShape, itemsize: int, quantize: Quantization | None = None) -> int:
    """The weights' memory. Matrices are quantised or in the engine's dtype, the rest float32."""

    def held(name: str, size: tuple[int, ...]) -> int:
        if quantize and len(size) == 2:
            return quantized_bytes(size[0], size[1], weight_bits(quantize, shape, role_of(name)))
        return math.prod(size) * (itemsize if len(size) == 2 else 4)

    return sum(held(name, size) for name, size in tensor_sizes(shape).items())


def cache_layout(
    shape: ModelShape, itemsize: int, grouping: str, *, longest: int, chunk: int
) -> CacheLayout:
    token_bytes = 2 * shape.kv_width * itemsize
    state_bytes = 4 * shape.delta.state_floats if shape.delta else 0
    return layout_of_layers(
        shape.layers, token_bytes, state_bytes, grouping, longest=longest, chunk=chunk
    )


def layout_of_layers(
    shapes: Sequence[LayerShape],
    token_bytes: int,
    state_bytes: int,
    grouping: str,
    *,
    longest: int,
    chunk: int,
) -> CacheLayout:
    """`token_bytes` and `state_bytes` are one layer's."""
    # A block must hold a state, so an attention page as large as one wastes the least.
    page_tokens = 1 << round(math.log2(max(state_bytes / token_bytes, _MIN_PAGE_TOKENS)))
    members: dict[tuple[LayerKind, int], list[int]] = {}
    for index, layer in enumerate(shapes):
        members.setdefault((layer.kind, layer.window), []).append(index)
    buckets = []
    for (kind, window), layers in sorted(members.items()):
        page_bytes = state_bytes if kind == "recurrent" else page_tokens * token_bytes
        aligned = ceil_div(page_bytes, _PAGE_ALIGN) * _PAGE_ALIGN
        buckets.append(CacheGroup(kind, tuple(layers), aligned, window))
    return lay_out(buckets, grouping, page_tokens=page_tokens, longest=longest, chunk=chunk)


def plan_memory(
    shape: ModelShape, placement: Placement, options: EngineOptions, policy: Policy
) -> MemoryPlan:
    """Divide the memory. Raises BadInput, with the largest value that fits, if one does not."""
    if placement.device == "cpu":
        return _Budget(shape, placement, options, policy).plan()
    wanted = Policy.parse(GPU_DEFAULTS)
    if policy.model_fields_set & GPU_DEFAULTS.keys():
        # A run starts its engine with its largest arm, and needs the defaults for the others.
        with suppress(BadInput):
            wanted = _plan_on_gpu(shape, placement, options, Policy(), wanted).defaults
    return _plan_on_gpu(shape, placement, options, policy, wanted)


def _plan_on_gpu(
    shape: ModelShape, placement: Placement, options: EngineOptions, policy: Policy, wanted: Policy
) -> MemoryPlan:
    """A plan whose defaults are as near to `wanted` as costs no extra workspace and no context."""

    @cache
    def plan(defaults: Policy) -> MemoryPlan:
        made = _Budget(shape, placement, options, policy.over(defaults)).plan()
        return replace(made, defaults=defaults)

    def fits(defaults: Policy) -> bool:
        try:
            made = plan(defaults)
        except BadInput:
            return False
        # A given pool may fill the card, but the states of default batch slots must not.
        most_bytes = max(least.total_bytes, placement.free_bytes * _GPU_MEMORY_SHARE)
        return made.longest_request >= least.longest_request and made.total_bytes <= most_bytes

    least = plan(_within(Policy(), options.max_chunk, options.max_seats))
    wanted = _within(wanted, least.max_chunk, least.max_seats)
    return plan(nearest_defaults(least.defaults, wanted, fits))


def _within(policy: Policy, chunk: int | None, slots: int | None) -> Policy:
    ceilings = {"chunk": chunk, "max_num_seqs": slots}
    return policy.merged(
        {key: min(getattr(policy, key), most) for key, most in ceilings.items() if most}
    )


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """The largest of 1 to `most` that fits, or 0."""
    if fits(most):
        return most
    return bisect_left(range(1, min(most, 2**48)), True, key=lambda value: not fits(value))


class _Budget:
    def __init__(
        self, shape: ModelShape, placement: Placement, options: EngineOptions, policy: Policy
    ) -> None:
        self.shape, self.placement, self.options, self.policy = shape, placement, options, policy
        self.itemsize = ITEMSIZES[placement.dtype]
        self.weights = weights_bytes(shape, self.itemsize, placement.quantize)
        self.on_cpu = placement.device == "cpu"
        self.pool_is_given = bool(options.kv_cache_memory_bytes or options.kv_tokens)
        share = 1 if self.on_cpu or self.pool_is_given else _GPU_MEMORY_SHARE
        self.room = int(placement.free_bytes * share) - self.weights
        # What must fit; the default ceilings take more where there is room.
        self.chunk = options.max_chunk or policy.chunk
        self.slots = options.max_seats or policy.max_num_seqs

    def plan(self) -> MemoryPlan:
        longest, wanted = self.shape.max_positions, self.options.max_model_len
        if wanted and wanted > longest:
            raise BadInput(f"--max-model-len {wanted} is beyond this model's context of {longest}")
        if self.options.draft_tokens and self.shape.delta:
            raise BadInput(
                f"--draft-tokens does not apply to {self.shape.family}, whose recurrent layers "
                "cannot take a rejected draft back out of their state"
            )
        for key, value, flag, ceiling in (
            ("chunk", self.policy.chunk, "--max-chunk", self.chunk),
            ("max_num_seqs", self.policy.max_num_seqs, "--max-seats", self.slots),
        ):
            if value > ceiling:
                raise BadInput(
                    f"{key} {value} is above {flag} {ceiling}: the largest that fits is {ceiling}"
                )
        self.check_step_fits()
        context = wanted or _largest(self.holds_request, longest) or longest
        chunk, slots = self.ceilings(context)
        layout, blocks = self.layout(context), self.blocks(chunk, slots, context)
        if blocks < (least := layout.peak_blocks(1, 1)):
            raise BadInput(
                f"a KV pool of {blocks} blocks holds no request; this model needs a "
                f"--kv-cache-memory-bytes of at least {least * layout.block_bytes}"
            )
        holds = _largest(lambda length: self.request_blocks(layout, length) <= blocks, context)
        notices = []
        if holds < (wanted or longest):
            notices.append(
                f"the KV pool holds a request of at most {holds} tokens, of a context of "
                f"{wanted or longest}; --kv-cache-memory-bytes sets its size"
            )
        return MemoryPlan(
            weights_bytes=self.weights,
            workspace_bytes=self.workspace(chunk, slots, context),
            layout=layout,
            blocks=blocks,
            max_model_len=context,
            max_chunk=chunk,
            max_seats=slots,
            draft_tokens=self.options.draft_tokens,
            longest_request=holds,
            notices=tuple(notices),
        )

    def workspace(self, chunk: int, slots: int, context: int) -> int:
        limits = StepLimits(
            shape=self.shape,
            itemsize=self.itemsize,
            chunk=chunk,
            slots=slots,
            context=context,
            draft_tokens=self.options.draft_tokens,
            quantized=self.placement.quantize is not None,
        )
        return WORKSPACE[self.placement.kernels](limits)

    def layout(self, context: int) -> CacheLayout:
        grouping, chunk = self.options.cache_groups, self.policy.chunk
        return cache_layout(self.shape, self.itemsize, grouping, longest=context, chunk=chunk)

    def request_blocks(self, layout: CacheLayout, tokens: int) -> int:
        return layout.peak_blocks(tokens, tokens_in_flight(self.policy, self.options.draft_tokens))

    def given_blocks(self, layout: CacheLayout) -> int:
        if not (tokens := self.options.kv_tokens):
            return (self.options.kv_cache_memory_bytes or 0) // layout.block_bytes
        return layout.pool_blocks(tokens, self.policy.max_num_seqs)

    def spare_blocks(self, chunk: int, slots: int, context: int) -> int:
        spare = self.room - self.workspace(chunk, slots, context)
        return spare // self.layout(context).block_bytes - 1  # less the null block

    def blocks(self, chunk: int, slots: int, context: int) -> int:
        layout = self.layout(context)
        if self.pool_is_given:
            return self.given_blocks(layout)
        spare, one = self.spare_blocks(chunk, slots, context), self.request_blocks(layout, context)
        wanted = max(slots, DEFAULT_MAX_SEATS) * one
        if self.on_cpu:
            share = min(int(spare * _CPU_POOL_SHARE), CPU_POOL_BYTES // layout.block_bytes)
            wanted = min(wanted, max(share, one))
        return min(spare, wanted)

    def step_fits(self, chunk: int, slots: int, context: int) -> bool:
        """Whether a step fits beside the given pool, or else beside one that holds its chunk."""
        layout = self.layout(context)
        least = layout.peak_blocks(min(chunk, context), chunk)
        needed = self.given_blocks(layout) if self.pool_is_given else least
        return self.spare_blocks(chunk, slots, context) >= needed

    def holds_request(self, context: int) -> bool:
        if not self.step_fits(self.chunk, self.slots, context):
            return False
        blocks = self.blocks(*self.ceilings(context), context)
        return blocks >= self.request_blocks(self.layout(context), context)

    def ceilings(self, context: int) -> tuple[int, int]:
        chunk = self.options.max_chunk or max(self.chunk, DEFAULT_MAX_CHUNK)
        slots = self.options.max_seats or max(self.slots, DEFAULT_MAX_SEATS)
        while (chunk, slots) != (self.chunk, self.slots):
            modest = self.workspace(chunk, slots, context) <= self.room * _WORKSPACE_SHARE
            if modest and self.step_fits(chunk, slots, context):
                break
            chunk, slots = max(chunk // 2, self.chunk), max(slots // 2, self.slots)
        return chunk, slots

    def check_step_fits(self) -> None:
        def fits(chunk: int, slots: int) -> bool:
            context = self.options.max_model_len or min(max(chunk, 2), self.shape.max_positions)
            return self.step_fits(chunk, slots, context)

        if fits(self.chunk, self.slots):
            return
        free = f"the {byte_size(self.placement.free_bytes)} free on {self.placement.device}"
        beside = f"{free}, beside {byte_size(self.weights)} of weights and the KV pool"
        if chunk := _largest(lambda chunk: fits(chunk, self.slots), self.chunk):
            raise BadInput(
                f"a chunk of {self.chunk} tokens does not fit in {beside}: the largest that fits "
                f"is {chunk}"
            )
        spare = self.room - self.workspace(self.chunk, self.slots, self.chunk)
        if self.pool_is_given and spare > 0:
            raise BadInput(
                f"the KV pool does not fit in {free}, beside the weights and the workspace: the "
                f"largest that fits is about {byte_size(spare)}"
            )
        if slots := _largest(lambda slots: fits(self.chunk, slots), self.slots):
            raise BadInput(
                f"{self.slots} slots do not fit in {beside}: the most that fit is {slots}"
            )
        remedy = "--dtype bfloat16 or " if self.itemsize == 4 else ""
        if self.placement.kernels == "cpu" and (quantize := self.placement.quantize) != "int4":
            remedy = f"--quantize {'int4' if quantize else 'int8'} or "
        held_as = self.placement.quantize or self.placement.dtype
        raise BadInput(
            f"this model's {byte_size(self.weights)} of {held_as} weights leave no "
            f"room for a step in {free}; choose {remedy}a smaller model"
        )
