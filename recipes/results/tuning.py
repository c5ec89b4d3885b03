"""What `calibrate` and `tune` report. `Tuning` is the JSON of `tune --json`."""

from typing import Any, Literal

from msgspec import Struct

from engine_bridge.protocol.errors import ExitCode
from engine_bridge.protocol.options import Target
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.results.runs import FORMAT_VERSION, Comparison

UNKNOWN_MODEL = "MODEL"  # stands in a command where a cost model names none


class Launch(Struct):
    """What starts one server under the advised policy."""

    command: str  # quoted for a shell
    env: dict[str, str]  # the plug-in's variables; empty where the command does without it


class StepError(Struct, kw_only=True):
    """How far predictions were from steps held out of the fit. All are fractions."""

    steps: int
    median: float
    p90: float
    total: float  # of the steps' summed time; above 0 where the model is too slow


class LatencyCheck(Struct, kw_only=True):
    """Part of the fitted run, replayed in the simulator under the policy that it had."""

    requests: int
    recorded: Metrics
    simulated: Metrics

    @property
    def errors(self) -> dict[str, float]:
        """The relative error of each metric; above 0 where the simulator is too slow."""
        return {
            metric: (self.simulated[metric] or 0) / real - 1
            for metric, real in self.recorded.items()
            if real
        }


class Calibration(Struct, kw_only=True):
    run_id: int
    simulated: bool
    model: str | None
    device: str | None
    cost: dict[str, Any]  # a cost model
    steps: int
    unidentified: dict[str, str]  # each term that the run cannot tell, with the cause
    errors: dict[str, StepError]  # by step class, and for "prompt" steps of both classes, and "all"
    notes: list[str] = []
    draft_tokens: int = 0  # the most that a decode of the run carried
    latencies: LatencyCheck | None = None

    @property
    def error(self) -> StepError:
        """The error on prompt steps, if any. Decode steps are many and easy, and would hide it."""
        return self.errors.get("prompt") or self.errors["all"]


class Goal(Struct, frozen=True):
    objective: str  # a metric, wanted as high or as low as is good for it
    limits: tuple[Limit, ...] = ()


class Point(Struct, kw_only=True):
    """A policy that the search tried. Its figures are simulated."""

    change: dict[str, Any]  # from the current policy
    metrics: Metrics
    meets_limits: bool
    on_front: bool = False


class Capacity(Struct, kw_only=True):
    """A cell's highest simulated rate within the limits. None where no rate meets them."""

    cell: str
    requests_per_s: float | None


class Price(Struct):
    """A large simulated regression in a metric that the goal does not name.

    `requests_per_s` stands for the highest rate, which is 0 where there is none.
    """

    metric: str
    current: float
    value: float


class Candidate(Struct, kw_only=True):
    """A policy put forward by the search.

    Over several cells, its objective is their mean, and each limited metric is their worst.
    """

    arm: str
    change: dict[str, Any]
    predicted: Metrics
    predicted_meets_limits: bool
    capacity: list[Capacity] = []
    prices: list[Price] = []
    measured: Metrics | None = None
    measured_meets_limits: bool | None = None
    comparisons: list[Comparison] = []  # of the goal's metrics, against the current policy


# confirmed: an A/B run found the best candidate better. predicted: only the simulator says so.
# unconfirmed: the A/B run could not tell. keep: nothing beats the current policy.
Finding = Literal["confirmed", "predicted", "unconfirmed", "keep"]


class Tuning(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    workload: str
    goal: Goal
    finding: Finding
    best: str | None  # an arm
    warnings: list[str] = []  # the prices of the advice, to be read before it
    command: str | None  # the `policy set` line; tune itself applies nothing
    target: Target = "stepdeck"
    launch: Launch | None = None
    has_sessions: bool = False  # rates count sessions, and not their requests
    simulated: bool  # the measured figures too came from a cost model
    run_id: int | None  # of the A/B run
    policy: dict[str, Any]  # the current one
    cost: dict[str, Any]
    calibration: Calibration | None
    candidates: list[Candidate]  # the first is the current policy
    searched: int = 0  # policies; `points` lacks those that were ruled out early
    front_metrics: tuple[str, str]
    points: list[Point]
    notes: list[str]

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.INCONCLUSIVE if self.finding == "unconfirmed" else ExitCode.OK

    @property
    def advised_change(self) -> dict[str, Any]:
        """The change from the current policy that `command` applies; empty if there is none."""
        best = (each.change for each in self.candidates if each.arm == self.best)
        return next(best, {}) if self.command else {}
