"""A cost model for vLLM on one or more GPUs, from the model's config alone."""

import re
from dataclasses import replace
from pathlib import Path

from engine_bridge.checkpoint.anatomy import Anatomy
from engine_bridge.checkpoint.precision import Precision
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import MOST_PARALLEL_CARDS, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, GpuEstimate
from engine_bridge.simulator.shard import Shard
from engine_bridge.simulator.vllm_memory import (
    VllmPool,
    chunk_block_tokens,
    graph_tokens,
    plan_pool,
    vllm_defaults,
)
from engine_bridge.simulator.vllm_steps import step_terms
from engine_bridge.support.display import byte_size

RECORDED_ERROR = 0.2  # on one card at 16 bits
PUBLISHED_ERROR = 0.3  # with tensor parallelism or FP8, or on an H200

_USEFUL_CONTEXT = 32_768  # a size that holds less is chosen only if none holds this
_LEAST_CONTEXT = 2048
_FEWEST_CHECKED_BYTES = 7e9
_NVLINK_BYTES_PER_S = 100e9  # more than PCIe carries
_QUANTIZED_NAME = re.compile(r"(?<![a-z])((nv|mx)?fp[48]|int[48]|awq|gptq|w[48]a\d+)(?![a-z\d])")


def named_quantization(model: str) -> str | None:
    """What a model's name says of its weights. Some checkpoints do not say it in config.json."""
    path = Path(model.lower())
    found = _QUANTIZED_NAME.search(path.parent.name if path.name == "config.json" else path.name)
    return found[0] if found else None


def fitting_shards(
    model: Anatomy, gpu: str, options: EngineOptions, policy: Policy
) -> list[tuple[Shard, VllmPool]]:
    """The parallel sizes that fit, smallest first. Raises BadInput if none does."""
    if "cache_groups" in options.model_fields_set:
        raise BadInput("cache_groups does not apply to an estimate of vLLM")
    if (options.max_model_len or 0) > model.max_positions:
        raise BadInput(
            f"--max-model-len {options.max_model_len} is beyond this model's context of "
            f"{model.max_positions}"
        )
    precision, policy = _precision(model, options), policy.over(vllm_defaults(gpu))
    every = [Shard(model, gpu, cards, precision) for cards in range(1, MOST_PARALLEL_CARDS + 1)]
    dividing = [shard for shard in every if shard.divides]
    if given := options.tensor_parallel_size:
        if not (shards := [shard for shard in dividing if shard.cards == given]):
            raise BadInput(
                f"--tensor-parallel-size {given} does not divide this model's heads; these do: "
                f"{', '.join(str(shard.cards) for shard in dividing)}"
            )
    else:
        shards = [shard for shard in dividing if shard.cards.bit_count() == 1]
    planned = [(shards[-1], plan_pool(shards[-1], options, policy))]
    for shard in reversed(shards[:-1]):
        try:
            planned.insert(0, (shard, plan_pool(shard, options, policy)))
        except BadInput:  # the pool that was given needs more cards
            break
    is_given = options.kv_tokens or options.kv_cache_memory_bytes
    for context in (_USEFUL_CONTEXT, 2 if is_given else _LEAST_CONTEXT):
        needed = options.max_model_len or min(context, model.max_positions)
        if fitting := [each for each in planned if each[1].longest_request >= needed]:
            return fitting
    raise BadInput(_too_large(*planned[-1], needed, more_cards=planned[-1][0] != dividing[-1]))


def estimate_vllm(model: Anatomy, gpu: str, options: EngineOptions, policy: Policy) -> CostModel:
    """A cost model with vLLM's KV pool, on the fewest cards that fit unless a number is given."""
    shard, pool = fitting_shards(model, gpu, options, policy)[0]
    policy = policy.over(defaults := vllm_defaults(gpu))
    notices = [_label(shard, options.model)]
    if pool.longest_request < (options.max_model_len or model.max_positions):
        notices.append(
            f"the KV pool holds a request of about {pool.longest_request} tokens, of a context of "
            f"{model.max_positions}; vLLM starts only with a --max-model-len that it holds"
        )
    estimate = GpuEstimate(
        gpu=gpu,
        model=options.model,
        target="vllm",
        tensor_parallel_size=shard.cards,
        vllm_flags=_flags(shard, pool, options),
        error=_error(shard),
        layout=pool.layout,
        blocks=pool.blocks,
        max_chunk=options.max_chunk or max(policy.chunk, defaults.chunk),
        max_seats=options.max_seats or max(policy.max_num_seqs, defaults.max_num_seqs),
        defaults=defaults,
        notices=tuple(notices),
    )
    return CostModel.parse(
        {
            **step_terms(shard, graph_tokens(gpu, policy)),
            "max_model_len": pool.longest_request,
            "chunk_block_tokens": chunk_block_tokens(shard) if policy.prefix_caching else 0,
            "estimate": estimate,
        }
    )


def _precision(model: Anatomy, options: EngineOptions) -> Precision:
    precision, asked = model.precision, options.quantize
    if precision.weights != "16-bit":
        if asked not in (None, precision.weights):
            raise BadInput(
                f"--quantize {asked} does not apply: this checkpoint's weights are "
                f"{precision.weights} already"
            )
    elif asked in ("fp8", "int4"):
        precision = Precision(asked, activations=asked == "fp8")
    elif named := named_quantization(options.model):
        raise BadInput(
            f"this model's name says {named}, but its config names no quantisation; give "
            "--quantize fp8 or int4"
        )
    return replace(precision, fp8_cache=precision.fp8_cache or options.kv_cache_dtype == "fp8")


def _flags(shard: Shard, pool: VllmPool, options: EngineOptions) -> tuple[str, ...]:
    flags = ["--tensor-parallel-size", str(shard.cards)] if shard.cards > 1 else []
    is_stored = shard.model.precision.weights != "16-bit" or named_quantization(options.model)
    if options.quantize == "fp8" and not is_stored:
        flags += ["--quantization", "fp8"]
    if options.kv_cache_dtype == "fp8":
        flags += ["--kv-cache-dtype", "fp8"]
    if options.max_model_len:
        flags += ["--max-model-len", str(options.max_model_len)]
    elif pool.longest_request < shard.model.max_positions:
        flags += ["--max-model-len", "-1"]  # the longest that the real pool holds
    return tuple(flags)


def _too_large(shard: Shard, pool: VllmPool, needed: int, *, more_cards: bool) -> str:
    remedies = ["a larger --tensor-parallel-size"] if more_cards else []
    if shard.precision.weights == "16-bit":
        remedies.append("--quantize fp8 or int4")
    if pool.blocks:
        remedies.append("a smaller --max-model-len")
        remedies += [] if shard.precision.fp8_cache else ["--kv-cache-dtype fp8"]
    left = (
        f"a KV pool for a request of {pool.longest_request} tokens, not of {needed}"
        if pool.blocks
        else "no room for a KV pool"
    )
    return (
        f"on {shard.cards} x {shard.gpu}, {byte_size(shard.weights_bytes)} of "
        f"{shard.precision.weights} weights on each card of {shard.card.memory_gib:g} GiB leave "
        f"{left}; choose {', or '.join([*remedies, 'a larger card'])}"
    )


def _never_checked(shard: Shard) -> list[str]:
    is_small = shard.weights_bytes * shard.cards < _FEWEST_CHECKED_BYTES
    over_pcie = shard.cards > 1 and shard.card.link_bytes_per_s < _NVLINK_BYTES_PER_S
    unchecked = {
        "this card": not shard.card.checked,
        "a model this small": is_small,
        "latent attention": shard.model.latent,
        "sliding windows": shard.layer_count("window") > 0,
        "4-bit weights": shard.precision.weights not in ("16-bit", "fp8"),
        "FP8 experts": shard.precision.weights == "fp8" and shard.expert_layers > 0,
        "recurrent layers on several cards": shard.cards > 1 and shard.state_bytes > 0,
        "tensor parallelism over PCIe": over_pcie,
    }
    return [name for name, applies in unchecked.items() if applies]


def _error(shard: Shard) -> float | None:
    if _never_checked(shard):
        return None
    as_recorded = shard.gpu == "h100" and shard.cards == 1 and shard.precision == Precision()
    return RECORDED_ERROR if as_recorded else PUBLISHED_ERROR


def _label(shard: Shard, model: str) -> str:
    cache = " and an FP8 cache" if shard.precision.fp8_cache else ""
    label = (
        f"an estimate for {model} in vLLM on {shard.cards} x {shard.gpu}, with "
        f"{shard.precision.weights} weights{cache}, from its config and the card's published "
        "figures. "
    )
    if error := _error(shard):
        return f"{label}Such estimates were within {error:.0%} of measured step times"
    return (
        f"{label}It may be too hopeful: its error is unknown for {', '.join(_never_checked(shard))}"
    )
