"""Compares the tensor-parallel sizes of a model that needs several cards, by the GPUs needed."""

import math
from dataclasses import replace

from engine_bridge.simulator.estimate import parallel_sizes
from recipes.kinds.tuning.engine import TunedEngine
from recipes.results.capacity import ParallelSize
from recipes.runner.testbed import RunConfig


def configs_to_compare(config: RunConfig, engine: TunedEngine) -> list[RunConfig]:
    """A config for each size that fits, unless a size was given or one card is enough."""
    sizes = parallel_sizes(engine.options, engine.found) if engine.simulate else [1]
    if len(sizes) == 1 or sizes[0] == 1:
        return [config]
    return [replace(config, flags=config.flags | {"tensor_parallel_size": n}) for n in sizes]


def best_size(sizes: list[ParallelSize]) -> int:
    """The place of the size that serves the longest requests, on the fewest GPUs, and of those at
    the highest rate for each."""

    def rank(size: ParallelSize) -> tuple[bool, int, float, float]:
        per_gpu = (size.max_qps or 0) / size.tensor_parallel_size
        return not (size.gpus or size.max_qps), size.clipped, size.gpus or math.inf, -per_gpu

    return sizes.index(min(sizes, key=rank))
