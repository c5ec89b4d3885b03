"""What `capacity` reports. `CapacityPlan` is the JSON of `capacity --json`."""

from typing import Any, Literal

from msgspec import Struct

from engine_bridge.protocol.errors import ExitCode
from engine_bridge.protocol.options import Target
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.results.runs import FORMAT_VERSION
from recipes.results.tuning import Calibration, Launch, Price


class CurvePoint(Struct, kw_only=True):
    """One replica at one rate."""

    qps: float
    metrics: Metrics
    meets_limits: bool
    keeps_up: bool


class ReplicaCheck(Struct, kw_only=True):
    """The offered traffic on this many replicas."""

    replicas: int
    metrics: Metrics
    meets_limits: bool
    keeps_up: bool


class Misses(Struct, kw_only=True):
    """The stretch of the traffic in which a limit's misses are thickest."""

    metric: str
    since_s: float  # on the trace's own clock, from its first request
    until_s: float
    requests: int
    share: float  # of all the misses


class CountRange(Struct, kw_only=True):
    """The replicas needed if every step is `error` shorter or longer than the cost model says."""

    error: float
    fewest: int
    most: int | None  # None if no number would do


AlternativeKind = Literal["current", "stock", "plug-in"]  # "stock" is the best of vLLM's own flags


class Alternative(Struct, kw_only=True):
    """A policy that was in the running."""

    kind: AlternativeKind
    change: dict[str, Any]
    replicas: int | None  # None if no number fits; for the current policy, if it needs more
    gain: float | None  # in one replica's rate on the search's stretch, over the advised policy


class ParallelSize(Struct, kw_only=True):
    tensor_parallel_size: int
    max_qps: float | None
    replicas: int | None
    gpus: int | None
    clipped: int  # requests that are longer than its context


class CapacityPlan(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    workload: str
    limits: tuple[Limit, ...]
    simulated: bool = True
    model: str | None = None
    device: str | None = None
    run_id: int | None = None  # the offered traffic on `replicas`, as a stored run
    max_qps: float | None  # of one replica under `policy`; None if no rate meets the limits
    offered_qps: float | None  # None where the workload has no rate of its own
    replicas: int | None  # None if nothing is offered, or no number of them fits it
    policy: dict[str, Any]
    change: dict[str, Any]  # from the current policy
    command: str | None  # the `policy set` line, unless the engine has that policy
    prices: list[Price]
    warnings: list[str]
    curve: list[CurvePoint]
    current_max_qps: float | None
    current_curve: list[CurvePoint]
    fleets: list[ReplicaCheck]  # the count and one fewer, the smallest first
    searched: int  # policies
    cost: dict[str, Any]
    calibration: Calibration | None
    notes: list[str]
    target: Target = "stepdeck"
    launch: Launch | None = None  # of each replica
    gpus: int | None = None
    requests: int = 0  # that the count was checked on
    has_sessions: bool = False  # rates count sessions, and not their requests
    deciding: Misses | None = None  # with one replica fewer
    within_error: CountRange | None = None
    round_robin_replicas: int | None = None  # behind that balancer; None if it was not found
    alternatives: list[Alternative] = []
    counts_are_exact: bool = (
        True  # if not, the counts above but `replicas` rest on the heaviest stretch
    )
    sizes: list[ParallelSize] = []  # that were compared

    @property
    def exit_code(self) -> ExitCode:
        answered = self.replicas if self.offered_qps else self.max_qps
        return ExitCode.OK if answered else ExitCode.FAILED
