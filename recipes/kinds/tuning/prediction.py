"""What the simulator expects of a workload under a policy."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing import RawValue
from statistics import fmean

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.routing import Routing
from engine_bridge.simulator.cost import CostModel
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.tuning.stretches import thickest_misses
from recipes.load.schema import Cell, ClosedCell, PromptsCell, RateCell, TraceCell
from recipes.load.workloads.prompts import Filler
from recipes.results.capacity import Misses
from recipes.results.notes import Gate
from recipes.results.runs import CURRENT_ARM, Trial
from recipes.runner.early_stop import LimitOutOfReach
from recipes.runner.loads import Loads
from recipes.runner.parallel import in_worker, parallel_map
from recipes.runner.simulation import Simulation
from recipes.runner.trials import PlannedTrial

STEADY_REQUESTS = 150  # fewer would end before a slowly growing queue shows
_WORTH_A_WORKER_S = 0.04


@dataclass(frozen=True)
class TrialSpec:
    cell: Cell
    policy: Policy
    stop_beyond: tuple[Limit, ...] | None = None  # the limits whose breaking ends the trial
    slowdown: float = 0.0  # how much slower than its cost model the engine runs
    replicas: int | None = None  # in place of the predictor's
    routing: Routing = "prefix"
    leniency: float = 1.0  # it is stopped only after this many times the misses that a limit allows


@dataclass(frozen=True)
class Prediction:
    """One cell under one policy. A trial that was stopped has no metrics."""

    metrics: Metrics
    sound: bool  # the trial was valid, and lost no request
    saturated: bool = False
    extrapolation: str | None = None  # where it goes beyond the range of the cost model
    misses: Misses | None = None  # of the limit that a replica set breaks most


_STOPPED = Prediction({}, sound=False)


class Effort:
    """Counts the requests that have been simulated. Forked workers add to it as they go."""

    def __init__(self) -> None:
        self._requests = RawValue("d", 0.0)  # an update that a race loses only delays a bar

    @property
    def requests(self) -> float:
        return float(self._requests.value)

    def add(self, requests: float) -> None:
        self._requests.value += requests


@dataclass(frozen=True)
class Predictor:
    cost: CostModel
    options: EngineOptions
    loads: Loads
    seed: int
    while_waiting: Callable[[], object]  # may raise, to cancel
    also_measure: Sequence[str] = ()
    recent_s: deque[float] = field(default_factory=lambda: deque([0.0], 8))  # of trials' CPU time
    limits: Sequence[Limit] = ()  # whose misses are located
    known: dict[tuple[object, ...], Prediction] = field(default_factory=dict)
    effort: Effort = field(default_factory=Effort)

    def with_replicas(self, replicas: int) -> "Predictor":
        return replace(self, options=self.options.merged({"replicas": replicas}))

    def predict(self, jobs: Sequence[TrialSpec]) -> list[Prediction]:
        """Simulates the jobs on all cores, and stores nothing."""
        for job in jobs:  # a worker cannot read the history, and should not read a file again
            self.loads.read(job.cell)
        keys = [self._key(job) for job in jobs]
        left = deque({k: j for k, j in zip(keys, jobs, strict=True) if k not in self.known}.items())
        while left:
            # A worker takes longer to start than a small trial to run.
            count = len(left) if fmean(self.recent_s) > _WORTH_A_WORKER_S else 1
            batch = [job for _, job in islice(left, count)]
            for prediction, seconds in parallel_map(self._timed, batch, self.while_waiting):
                key, job = left.popleft()
                self.recent_s.append(seconds)
                self.known[key] = prediction
                if prediction.metrics:
                    self.known[self._key(replace(job, stop_beyond=None))] = prediction
        return [self.known[key] for key in keys]

    def _key(self, job: TrialSpec) -> tuple[object, ...]:
        """What tells the job from others. A trial that ran to its end answers for a strict one."""
        replicas = job.replicas or self.options.replicas
        whole = job.cell.model_dump_json(), job.policy, job.slowdown, replicas, job.routing
        if job.stop_beyond is None or (job.leniency == 1 and whole in self.known):
            return whole
        return *whole, job.stop_beyond, job.leniency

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
            found = self._simulate(job, quick := self._without_unused_cache(job))
            if quick is not job.policy and found.metrics["retractions"]:
                return self._simulate(job, job.policy)  # a preempted request may find its own pages
            return found
        return _STOPPED

    def _simulate(self, job: TrialSpec, policy: Policy) -> Prediction:
        requests, reported = self.loads.of(job.cell, self.seed).requests, 0.0

        def on_fraction(fraction: float) -> None:
            nonlocal reported
            self.effort.add((fraction - reported) * requests)
            reported = fraction
            if not in_worker():
                self.while_waiting()

        cost = self.cost.slowed(1 + job.slowdown).model_copy(update={"noise": 0})
        options = self.with_replicas(job.replicas).options if job.replicas else self.options
        planned = PlannedTrial(job.cell, CURRENT_ARM, 0)
        trial, observed = Simulation(
            cost, options, self.loads, self.also_measure, job.routing
        ).observe(planned, policy, self.seed, job.stop_beyond, job.leniency, on_fraction)
        on_fraction(1.0)
        beyond = next((p.cause for p in trial.problems if p.gate == Gate.EXTRAPOLATION), None)
        misses = thickest_misses(observed, trial.metrics, self.limits)
        saturated = trial.has(Gate.SATURATION)
        return Prediction(trial.metrics, is_sound(trial), saturated, beyond, misses)

    def _without_unused_cache(self, job: TrialSpec) -> Policy:
        """The job's policy, with prefix caching off if no two prompts have anything in common.
        That saves a third of the simulation's work."""
        cell, policy, estimate = job.cell, job.policy, self.cost.estimate
        # A hybrid model ends its chunks for the cache.
        hybrid = estimate and any(group.kind != "full" for group in estimate.layout.groups)
        if hybrid or self.cost.chunk_block_tokens or self.options.scheduler_cls:
            return policy
        conversations = (load := self.loads.of(cell, self.seed)).conversations
        pieces = [piece for each in conversations for spec in each.turns for piece in spec.pieces]
        draws = {piece.key for piece in pieces if type(piece) is Filler}
        lone = all(len(each.turns) == 1 and not each.turns[0].messages for each in conversations)
        if lone and len(draws) == len(pieces) and not (cell.shared_prefix_tokens or load.warm):
            return policy.model_copy(update={"prefix_caching": False})
        return policy

    def offered_qps(self, cell: Cell) -> float | None:
        """The rate at which the cell's requests arrive, unless the engine's answers set it."""
        if isinstance(cell, RateCell | TraceCell | PromptsCell) and cell.qps:
            return cell.qps
        if not isinstance(cell, TraceCell):
            return None
        times = [each.at_s or 0.0 for each in self.loads.of(cell, self.seed).conversations]
        return (len(times) - 1) / times[-1] if times[-1] else None

    def at_rate(self, cell: Cell, whole_qps: float | None = None) -> Callable[[float], Cell]:
        """A function from a rate to this cell with that arrival rate. A trace keeps its bursts.

        For a stretch of a trace that comes at `whole_qps`, the rate is the whole trace's.
        """
        if isinstance(cell, ClosedCell | RateCell):
            kept = {key: value for key, value in cell if key not in ("kind", "concurrency")}
            count = max(cell.count, STEADY_REQUESTS)
            return lambda qps: RateCell(**kept | {"qps": qps, "count": count})
        unlimited = cell.model_copy(update={"concurrency": None})
        if not isinstance(cell, TraceCell):
            return lambda qps: unlimited.model_copy(update={"qps": qps})
        speed, own = cell.speed, None if cell.qps else whole_qps or self.offered_qps(cell)
        return lambda qps: unlimited.model_copy(
            update={"speed": speed * (qps / own)} if own else {"qps": qps, "speed": 1.0}
        )


def is_sound(trial: Trial) -> bool:
    """Whether the trial was valid and lost no request."""
    return trial.valid and not trial.lost
