"""What `--simulate` names: a cost model, or a GPU on which one engine or the other is estimated."""

from pathlib import Path
from typing import Any

from engine_bridge.checkpoint.anatomy import anatomy_of
from engine_bridge.checkpoint.config import read_object, shape_of
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import GPUS, is_gpu
from engine_bridge.protocol.options import GPU_ESTIMATE_OPTIONS, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from engine_bridge.simulator.native_estimate import estimate_cost
from engine_bridge.simulator.vllm_estimate import estimate_vllm, fitting_shards, named_quantization
from engine_bridge.sizing.budget import weights_bytes


def simulated_cost(options: EngineOptions, policy: Policy) -> CostModel:
    """What `options.simulate` names: a file, a bundled cost model, or a GPU."""
    name = options.simulate or ""
    if gpu := _gpu(options):
        config, source = _config(options)
        if shape := _shape_for_our_engine(config, source, gpu, options):
            return estimate_cost(shape, gpu, options, policy)
        return estimate_vllm(anatomy_of(config, source), gpu, options, policy)
    if unused := options.model_fields_set.intersection(GPU_ESTIMATE_OPTIONS):
        raise BadInput(f"{min(unused)} does not apply: {name} is a file here, not the GPU")
    return load_cost(name)


def parallel_sizes(options: EngineOptions, policy: Policy) -> list[int]:
    """The tensor-parallel sizes that fit, smallest first, or the one that was given. Raises
    BadInput if none fits."""
    if not (gpu := _gpu(options)):
        return [1]
    config, source = _config(options)
    if _shape_for_our_engine(config, source, gpu, options):
        return [1]
    shards = fitting_shards(anatomy_of(config, source), gpu, options, policy)
    return [shard.cards for shard, _ in shards]


def _gpu(options: EngineOptions) -> str | None:
    name = options.simulate or ""
    return name.lower() if is_gpu(name) and not Path(name).is_file() else None


def _config(options: EngineOptions) -> tuple[dict[str, Any], str]:
    from engine_bridge.checkpoint.locate import locate_config

    path = locate_config(options.model)
    return read_object(path), str(path)


def _shape_for_our_engine(
    config: dict[str, Any], source: str, gpu: str, options: EngineOptions
) -> ModelShape | None:
    """None where vLLM is meant: it is the target, or none is named and only it could serve this."""
    if options.target == "stepdeck":
        return shape_of(config, source)
    if options.target == "vllm" or options.vllm_estimate_flag or named_quantization(options.model):
        return None
    try:
        shape = shape_of(config, source)
    except BadInput:
        return None
    return shape if weights_bytes(shape, 2) < GPUS[gpu].memory_gib * 2**30 else None
