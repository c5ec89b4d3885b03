"""What `capacity` reports. `CapacityPlan` is the JSON of `capacity --json`."""

from typing import Any

from msgspec import Struct

from engine_bridge.protocol.errors import ExitCode
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.results.runs import FORMAT_VERSION
from recipes.results.tuning import Calibration, Price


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

    @property
    def fits(self) -> bool:
        return self.meets_limits and self.keeps_up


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
    current_curve: list[CurvePoint]  # empty where `policy` is the current one
    fleets: list[ReplicaCheck]  # those simulated to the end, the smallest first
    searched: int  # policies
    cost: dict[str, Any]
    calibration: Calibration | None
    notes: list[str]

    @property
    def exit_code(self) -> ExitCode:
        answered = self.replicas if self.offered_qps else self.max_qps
        return ExitCode.OK if answered else ExitCode.FAILED
