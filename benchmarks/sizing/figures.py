"""Measured times beside their estimates, and the fit of the estimate's factors to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from engine_bridge.checkpoint.anatomy import anatomy_of
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.shard import Shard
from engine_bridge.simulator.vllm_estimate import fitting_shards
from engine_bridge.simulator.vllm_memory import VllmPool, graph_tokens, vllm_defaults
from engine_bridge.simulator.vllm_steps import VLLM_FACTORS, Factors, step_terms
from engine_bridge.step.curve import StepCurve

_ROUNDS, _NUDGE, _DAMPING, _LARGEST_MOVE = 20, 1e-4, 1e-3, 0.5


class Setup(NamedTuple):
    name: str
    shard: Shard
    pool: VllmPool
    graph_tokens: int

    @classmethod
    def of(
        cls, name: str, config: Mapping[str, Any], gpu: str, slots: int = 1024, **flags: Any
    ) -> "Setup":
        policy = Policy(max_num_seqs=slots).over(vllm_defaults(gpu))
        options = EngineOptions(simulate=gpu, **flags)
        shard, pool = fitting_shards(anatomy_of(config), gpu, options, policy)[0]
        return cls(name, shard, pool, graph_tokens(gpu, policy))

    def curve(self, factors: Factors) -> StepCurve:
        terms = step_terms(self.shard, self.graph_tokens, factors)
        return StepCurve(**{key: terms[key] for key in terms.keys() & StepCurve.__struct_fields__})


class Figure(NamedTuple):
    setup: Setup
    name: str
    measured_ms: float
    timing: Callable[[StepCurve], float]

    def error(self, factors: Factors = VLLM_FACTORS) -> float:
        """By how much the estimated time exceeds the measured."""
        return self.timing(self.setup.curve(factors)) / self.measured_ms - 1


def fit(figures: Sequence[Figure], names: Sequence[str], start: Factors) -> Factors:
    """Gauss-Newton on the logarithms of the times, and of the named factors, so none turns
    negative."""

    def factors(logs: np.ndarray) -> Factors:
        return start._replace(**dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def misses(logs: np.ndarray) -> np.ndarray:
        return np.log1p([figure.error(factors(logs)) for figure in figures])

    logs, each = np.log([getattr(start, name) for name in names]), np.eye(len(names))
    for _ in range(_ROUNDS):
        now = misses(logs)
        slopes = np.array([misses(logs + _NUDGE * one) - now for one in each]).T / _NUDGE
        move = np.linalg.solve(slopes.T @ slopes + _DAMPING * each, -slopes.T @ now)
        logs += move.clip(-_LARGEST_MOVE, _LARGEST_MOVE)
    return Factors(*(float(f"{value:.3g}") for value in factors(logs)))
