"""What the simulator expects of a workload under a policy."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.load.schema import Cell, ClosedCell, PromptsCell, RateCell, TraceCell
from recipes.load.workloads.prompts import Filler
from recipes.results.notes import Gate
from recipes.results.runs import Trial
from recipes.runner.early_stop import LimitOutOfReach
from recipes.runner.loads import Loads
from recipes.runner.parallel import parallel_map
from recipes.runner.simulation import Simulation

STEADY_REQUESTS = 150  # fewer would end before a slowly growing queue shows
_WORTH_A_WORKER_S = 0.04


@dataclass(frozen=True)
class TrialSpec:
    cell: Cell
    policy: Policy
    stop_beyond: tuple[Limit, ...] | None = None  # the limits whose breaking ends the trial
    slowdown: float = 0.0  # how much slower than its cost model the engine runs


@dataclass(frozen=True)
class Prediction:
    """One cell under one policy. A trial that was stopped has no metrics."""

    metrics: Metrics
    sound: bool  # the trial was valid, and lost no request
    saturated: bool = False
    extrapolation: str | None = None  # where it goes beyond the range of the cost model


_STOPPED = Prediction({}, sound=False)


@dataclass(frozen=True)
class Predictor:
    cost: CostModel
    options: EngineOptions
    loads: Loads
    seed: int
    while_waiting: Callable[[], object]  # may raise, to cancel
    also_measure: Sequence[str] = ()
    recent_s: deque[float] = field(default_factory=lambda: deque([0.0], 8))  # of trials' CPU time
    ended: dict[tuple[object, ...], Prediction] = field(default_factory=dict)  # trials not stopped

    def with_replicas(self, replicas: int) -> "Predictor":
        return replace(self, options=self.options.merged({"replicas": replicas}))

    def predict(self, jobs: Sequence[TrialSpec]) -> list[Prediction]:
        """Simulates the jobs on all cores, and stores nothing."""
        for job in jobs:  # a worker cannot read the history, and should not read a file again
            self.loads.read(job.cell)
        keys = [
            (j.cell.model_dump_json(), j.policy, j.slowdown, self.options.replicas) for j in jobs
        ]
        left = deque(
            (key, job) for key, job in zip(keys, jobs, strict=True) if key not in self.ended
        )
        while left:
            # A worker takes longer to start than a small trial to run.
            count = len(left) if fmean(self.recent_s) > _WORTH_A_WORKER_S else 1
            batch = [job for _, job in islice(left, count)]
            for prediction, seconds in parallel_map(self._timed, batch, self.while_waiting):
                key, _ = left.popleft()
                self.recent_s.append(seconds)
                if prediction.metrics:
                    self.ended[key] = prediction
        return [self.ended.get(key, _STOPPED) for key in keys]

    def on_cells(
        self, cells: Sequence[Cell], policies: Iterable[Policy], slowdown: float = 0.0
    ) -> list[list[Prediction]]:
        """For each policy, a prediction of each cell."""
        found = self.predict(
            [TrialSpec(cell, p, None, slowdown) for p in policies for cell in cells]
        )
        return [found[start : start + len(cells)] for start in range(0, len(found), len(cells))]

    def _timed(self, job: TrialSpec) -> tuple[Prediction, float]:
        began = time.process_time()
        return self._predict(job), time.process_time() - began

    def _predict(self, job: TrialSpec) -> Prediction:
        with suppress(LimitOutOfReach):
            simulation, policy = self._simulation(job.slowdown), self._without_unused_cache(job)
            trial = simulation.trial(job.cell, policy, self.seed, stop_beyond=job.stop_beyond)
            beyond = next((p.cause for p in trial.problems if p.gate == Gate.EXTRAPOLATION), None)
            return Prediction(trial.metrics, is_sound(trial), trial.has(Gate.SATURATION), beyond)
        return _STOPPED

    def _without_unused_cache(self, job: TrialSpec) -> Policy:
        """The job's policy, with prefix caching off if it cannot change the result. That saves a
        third of the simulation's work."""
        cell, policy = job.cell, job.policy
        # A preempted request may find its own pages, and a hybrid model ends chunks for the cache.
        if policy.admission != "reserve" or self.cost.estimate or self.options.scheduler_cls:
            return policy
        unrelated = all(
            len(each.turns) == 1 and [*map(type, each.turns[0].pieces)] == [Filler]
            for each in self.loads.of(cell, self.seed).conversations
        )
        if unrelated and not cell.shared_prefix_tokens:
            return policy.model_copy(update={"prefix_caching": False})
        return policy

    def _simulation(self, slowdown: float) -> Simulation:
        cost = self.cost.slowed(1 + slowdown).model_copy(update={"noise": 0})
        return Simulation(cost, self.options, self.loads, self.also_measure)

    def offered_qps(self, cell: Cell) -> float | None:
        """The rate at which the cell's requests arrive, unless the engine's answers set it."""
        if isinstance(cell, RateCell | TraceCell | PromptsCell) and cell.qps:
            return cell.qps
        if not isinstance(cell, TraceCell):
            return None
        times = [each.at_s or 0.0 for each in self.loads.of(cell, self.seed).conversations]
        return (len(times) - 1) / times[-1] if times[-1] else None

    def at_rate(self, cell: Cell) -> Callable[[float], Cell]:
        """A function from a rate to this cell with that arrival rate. A trace keeps its bursts."""
        if isinstance(cell, ClosedCell | RateCell):
            kept = {key: value for key, value in cell if key not in ("kind", "concurrency")}
            count = max(cell.count, STEADY_REQUESTS)
            return lambda qps: RateCell(**kept | {"qps": qps, "count": count})
        unlimited = cell.model_copy(update={"concurrency": None})
        if not isinstance(cell, TraceCell):
            return lambda qps: unlimited.model_copy(update={"qps": qps})
        speed, own = cell.speed, None if cell.qps else self.offered_qps(cell)
        return lambda qps: unlimited.model_copy(
            update={"speed": speed * qps / own} if own else {"qps": qps, "speed": 1.0}
        )


def is_sound(trial: Trial) -> bool:
    """Whether the trial was valid and lost no request."""
    return trial.valid and not trial.lost
