"""What the simulator expects of a workload under a policy."""

import math
from collections.abc import Callable

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.results.metrics import FAILURES
from recipes.results.runs import Trial
from recipes.results.tuning import Goal
from recipes.runner.loads import Loads
from recipes.runner.simulation import Simulation
from recipes.schema import Cell, ClosedCell, RateCell, TraceCell
from recipes.tuning.goals import goal_metrics, summed_up, worst_strain
from recipes.tuning.search import Prediction, front_metrics
from recipes.tuning.traffic import Traffic
from storage.history import History

_FEWEST_REQUESTS = 8  # no cell is cut to fewer
_SHRINKS = 4
_CAPACITY_REQUESTS = 150  # fewer would end before a slowly growing queue shows
_CAPACITY_SPAN = 64  # the lowest rate tried is this many times below the engine's most
_CAPACITY_HALVINGS = 7
_ALL_AT_ONCE = 1e6

# Simulates some traffic. Gives its trials, and how many times too large it is.
Measure = Callable[[Traffic], tuple[list[Trial], float]]


class Predictor:
    """`slowdown` is how much slower than its cost model the real engine may well run."""

    def __init__(
        self,
        goal: Goal,
        cost: CostModel,
        slowdown: float,
        options: EngineOptions,
        history: History,
        seed: int,
    ) -> None:
        times = {name: value for name, value in cost if name.endswith("_ms")}
        self._simulations = [
            Simulation(
                cost.model_copy(update={"noise": 0} | {k: v * factor for k, v in times.items()}),
                options,
                history,
            )
            for factor in dict.fromkeys((1.0, 1 + slowdown))
        ]
        self._goal = goal
        self._seed = seed
        self._loads = Loads(options.max_model_len or cost.max_model_len, history)
        self._capacities: dict[tuple[str, Policy], float | None] = {}
        self._metrics = [
            *dict.fromkeys([*goal_metrics(goal), *front_metrics(goal), "peak_running"])
        ]

    def trials(self, traffic: Traffic, policy: Policy) -> list[Trial]:
        return [self._simulations[0].trial(cell, policy, self._seed) for cell in traffic.cells]

    def cases(self, traffic: Traffic, policy: Policy) -> list[Prediction]:
        """The prediction as calibrated, then that for the slower machine."""
        return [
            self.summed([simulation.trial(cell, policy, self._seed) for cell in traffic.cells])
            for simulation in self._simulations
        ]

    def summed(self, trials: list[Trial]) -> Prediction:
        metrics = summed_up(self._goal, [trial.metrics for trial in trials], self._metrics)
        return Prediction(metrics, all(map(is_sound, trials)))

    def within(self, traffic: Traffic, measure: Measure) -> Traffic:
        """The workload with fewer requests, until `measure` finds it small enough."""
        for _ in range(_SHRINKS):
            trials, excess = measure(traffic)
            counts = [
                _count(cell, trial) for cell, trial in zip(traffic.cells, trials, strict=True)
            ]
            fewer = [
                min(n, max(_FEWEST_REQUESTS, int(0.95 * n / max(excess, 0.95)))) for n in counts
            ]
            if excess <= 1 or fewer == counts:
                break
            traffic = traffic.limited(fewer)
        return traffic

    def at_rate(self, cell: Cell, qps: float) -> Cell:
        """The cell's requests, arriving `qps` a second. A trace keeps its bursts."""
        if isinstance(cell, ClosedCell | RateCell):
            kept = {key: value for key, value in cell if key not in ("kind", "concurrency")}
            return RateCell(**kept | {"qps": qps, "count": max(cell.count, _CAPACITY_REQUESTS)})
        change: dict[str, float | None] = {"qps": qps}
        if isinstance(cell, TraceCell) and not cell.qps:
            own = self._own_rate(cell)
            change = {"speed": cell.speed * qps / own} if own else {"qps": qps, "speed": 1.0}
        return cell.model_copy(update=change | {"concurrency": None})

    def _own_rate(self, cell: TraceCell) -> float | None:
        times = [each.at_s or 0.0 for each in self._loads.of(cell, self._seed).conversations]
        return (len(times) - 1) / times[-1] if times[-1] else None

    def capacity(self, cell: Cell, policy: Policy) -> float | None:
        """The highest arrival rate at which the cell's requests meet the limits and keep up."""
        if (key := (cell.model_dump_json(), policy)) not in self._capacities:
            self._capacities[key] = self._bisect(cell, policy)
        return self._capacities[key]

    def _bisect(self, cell: Cell, policy: Policy) -> float | None:
        def trial(qps: float) -> Trial:
            return self._simulations[0].trial(self.at_rate(cell, qps), policy, self._seed)

        def meets(qps: float) -> bool:
            found = trial(qps)
            return is_sound(found) and worst_strain(ceilings, found.metrics) <= 1

        # A floor on throughput fails at low rates, where a ceiling on latency fails at high ones.
        limits = [
            limit for limit in self._goal.limits if limit.is_ceiling or "share" in limit.metric
        ]
        ceilings = Goal(self._goal.objective, tuple(limits))
        high = (trial(_ALL_AT_ONCE).metrics["requests_per_s"] or 0) / cell.turns
        low, best = high / _CAPACITY_SPAN, None
        for _ in range(_CAPACITY_HALVINGS if high else 0):
            middle = math.sqrt(low * high)
            if meets(middle):
                low = best = middle
            else:
                high = middle
        return best if best and worst_strain(self._goal, trial(best).metrics) <= 1 else None


def is_sound(trial: Trial) -> bool:
    """Whether the trial was valid and lost no request."""
    return trial.valid and not any(trial.metrics.get(ending) for ending in FAILURES)


def _count(cell: Cell, trial: Trial) -> int:
    """The cell's number of conversations. A trace may hold fewer than its cell asks for."""
    sent = max(1, int(trial.metrics["requests"] or 1) // cell.turns)
    return min(cell.count or sent, sent) if isinstance(cell, TraceCell) else cell.count or sent
