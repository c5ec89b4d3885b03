"""What a run reports. `to_plain(result)` is the JSON of `run --json`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any, Literal, get_args

from msgspec import Struct

from engine_bridge.protocol.errors import ExitCode
from engine_bridge.protocol.events import StepClass
from engine_bridge.telemetry.metrics import USER_LATENCIES, metrics_of
from engine_bridge.telemetry.window import LOSSES, Latency, Metrics, Window
from recipes.results.notes import Gate, Note, Problem
from recipes.results.published import PublishedResults
from recipes.results.replay import ReplaySummary

FORMAT_VERSION = 1
TENANT_METRICS = ("requests", "completed", "ttft_p50_ms", "ttft_p99_ms", "e2e_p99_ms")
BATCHED_CHUNK_TOKENS = 1.05  # with more `tokens_per_chunk`, ITL is a gap between chunks
CURRENT_ARM = "current"
EARLIER = "the earlier run"  # the `baseline_arm` under --baseline

Verdict = Literal["pass", "inconclusive", "invalid", "fail"]  # from the best to the worst
Outcome = Literal["better", "worse", "same", "inconclusive"]
Action = Literal["apply", "trade_off", "rerun", "keep"]  # from the most promising

# The levels at which a trial keeps each distribution, denser in the tail.
KEPT_LEVELS = (*(step / 20 for step in range(19)), 0.925, 0.95, 0.975, 0.99, 0.999, 1.0)

# The `metric` of a check on whether trials were valid.
VALIDITY = "validity"

_DISTRIBUTIONS: tuple[Latency, ...] = (*USER_LATENCIES, "stall", "decode_step")
DIGITS = 6  # of a latency in ms; the rest is the clock's rounding
_EXIT_CODES = {None: ExitCode.OK, "pass": ExitCode.OK, "fail": ExitCode.FAILED}


class Distribution(Struct):
    count: int
    quantiles_ms: list[float]  # at the levels of KEPT_LEVELS


class ClassTime(Struct):
    """The steps of one class. Both figures are means where they sum up several trials."""

    steps: float = 0
    total_ms: float = 0.0

    @property
    def mean_ms(self) -> float | None:
        return self.total_ms / self.steps if self.steps else None


class StallShape(Struct, kw_only=True):
    """The stall steps that had one size of prefill, from one number of prompts."""

    prompt_tokens: int  # rounded up to a power of two
    prompts: int
    steps: float
    total_ms: float
    max_ms: float

    @property
    def mean_ms(self) -> float:
        return self.total_ms / self.steps


class StepProfile(Struct, kw_only=True):
    """Where the time of a range of steps went. The steps are those of all replicas."""

    wall_ms: float  # from the first step's start to the last one's end
    replicas: int = 1  # that ran steps
    decode: ClassTime  # decode-only steps
    prefill: ClassTime  # prompt tokens and no decode
    stall: ClassTime  # both
    stalls: list[StallShape]

    def of_one_replica(self, step_class: StepClass) -> ClassTime:
        """A step class's time as the mean over replicas, so that the classes add up to the wall
        time."""
        time: ClassTime = getattr(self, step_class)
        if self.replicas <= 1:
            return time
        return ClassTime(time.steps / self.replicas, time.total_ms / self.replicas)


class Trial(Struct, kw_only=True):
    """One arm on one cell, once."""

    cell: str
    arm: str
    repeat: int  # from 0
    valid: bool = True
    problems: list[Problem] = []  # a valid trial may carry flags
    output_hash: str | None = None
    metrics: Metrics
    expected_invalid: bool = False  # a negative control
    deterministic: bool = False  # it would give the same figures again
    seed: int = 0
    policy: dict[str, Any] | None = None  # as the server reported it
    output_lengths: dict[str, int | None] = {}  # of the requests that completed a fixed length
    distributions: dict[str, Distribution] = {}  # of ttft, tpot, itl, e2e, stall, decode_step
    profile: StepProfile | None = None
    tenants: dict[str, Metrics] = {}  # TENANT_METRICS of the busiest, where there are several
    server: str | None = None  # these three are of a switchback's slice
    period: int | None = None  # the pairs that servers took at one time have the same
    arrivals: int | None = None

    def has(self, gate: Gate) -> bool:
        return any(problem.gate == gate for problem in self.problems)

    def add_problems(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self.problems.append(problem)
            self.valid = self.valid and not problem.invalidates

    @property
    def lost(self) -> float:
        """Requests that failed or were refused."""
        return sum(self.metrics.get(outcome) or 0 for outcome in LOSSES)


class Comparison(Struct, kw_only=True):
    """An arm against the baseline, over the repeats in which both were valid."""

    cell: str
    arm: str
    metric: str
    baseline: float | None
    value: float | None
    change: float | None  # a fraction; low and high are its 95% interval
    low: float | None
    high: float | None
    outcome: Outcome
    pairs: int


class Check(Struct, kw_only=True):
    """One criterion on one arm and cell."""

    cell: str
    arm: str
    metric: str
    expect: str  # such as "no worse within 2%" or "at most 100"
    verdict: Verdict
    reason: str  # a sentence with the figures
    repeats_needed: int | None = None  # to settle an inconclusive one
    summary: str = ""  # the reason without those repeats, where it names them


class Advice(Struct, kw_only=True):
    """What to do about one arm."""

    action: Action
    text: str
    repeats_needed: int | None = None  # for a `rerun` that only noise stands in the way of
    evidence: list[Comparison] = []  # the deciding metrics; their intervals hold all together


class AccountRow(Struct, kw_only=True):
    """One step class's part in the change of wall time, as the mean over the replicas."""

    step_class: StepClass
    baseline: ClassTime
    value: ClassTime
    change_ms: float


class Explanation(Struct, kw_only=True):
    """Why an arm differs from the baseline on a cell. Without steps there are only sentences."""

    cell: str
    arm: str
    sentences: list[str]
    warnings: list[str] = []  # such as a percentile that moved only with the mix
    accounting: list[AccountRow] = []
    wall_change_ms: float | None = None
    unexplained_ms: float | None = None  # the change in time between steps
    baseline_stalls: list[StallShape] = []
    stalls: list[StallShape] = []


class SweepLine(Struct):
    name: str
    points: list[tuple[float, str, str]]  # the key's value, the cell and the arm, in rising order


class Sweep(Struct):
    """Trials that differ in one key alone: a load, or `chunk`."""

    key: str
    name: str  # of its cells; empty if each line has a cell of its own
    lines: list[SweepLine]


class ServerResult(Struct, kw_only=True):
    """One server's part in a switchback."""

    server: str
    pairs: int  # that were compared
    left_out: int  # the pairs that it began, and of which a slice is missing or invalid
    left: str = ""  # when and why it dropped out
    load_change: float | None = None  # of its arrivals under the change, as a fraction
    comparisons: list[Comparison] = []  # of the deciding metrics


class RunResult(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: int | None = None
    name: str = ""
    kind: str | None = None  # as in the `runs` view; None for a comparison
    status: str = "finished"  # or running, interrupted, failed
    simulated: bool = False
    model: str | None = None
    device: str | None = None
    baseline_arm: str | None = None
    verdict: Verdict | None = None
    verdicts: dict[str, Verdict] = {}  # only arms that a criterion or a gate judged
    advice: dict[str, Advice] = {}  # for each arm that is compared with a baseline
    run_on_repeats: int | None = None  # what `run --resume --until-settled` would next run up to
    checks: list[Check] = []
    notes: list[Note] = []  # about the run as a whole
    trials: list[Trial]
    earlier: list[Trial] = []  # of --baseline, each under the arm that it is compared with
    comparisons: list[Comparison] = []
    explanations: list[Explanation] = []
    published: list[PublishedResults] = []
    sweeps: list[Sweep] = []
    servers: list[ServerResult] = []  # of a switchback
    rollout: str | None = None  # the command that applies a switchback's change, if it has a gain
    replay: ReplaySummary | None = None  # of `ab --replay`
    tuning: dict[str, Any] | None = None  # the answer of the `tune` or `capacity` that made the run
    capacity: dict[str, Any] | None = None

    @property
    def exit_code(self) -> ExitCode:
        if self.status != "finished":
            return ExitCode.INCONCLUSIVE
        return _EXIT_CODES.get(self.verdict, ExitCode.INCONCLUSIVE)

    @property
    def is_unsettled(self) -> bool:
        """Whether more repeats could settle an arm's advice or its verdict."""
        checks = (c for c in self.checks if self.verdicts.get(c.arm) == "inconclusive")
        return any(each.repeats_needed for each in self.advice.values()) or any(
            check.repeats_needed for check in checks
        )

    @property
    def cells(self) -> list[str]:
        return list(dict.fromkeys(trial.cell for trial in self.trials))

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(trial.arm for trial in self.trials))


def trial_of(window: Window, cell: str, arm: str, repeat: int, also: Iterable[str] = ()) -> Trial:
    """A trial made from a window's samples, with the reported metrics and those named in `also`."""
    metrics = metrics_of(window, also)
    distributions: dict[str, Distribution] = {
        name: Distribution(
            samples.count + (0 if samples.count else samples.of_unfinished().count),
            [round(samples.percentile(level) or 0, DIGITS) for level in KEPT_LEVELS],
        )
        for name in _DISTRIBUTIONS
        if (samples := window.latencies[name]).percentile(1) is not None
    }
    return Trial(cell=cell, arm=arm, repeat=repeat, metrics=metrics, distributions=distributions)


def mean_metric(trials: Iterable[Trial], metric: str) -> float | None:
    values = [value for trial in trials if (value := trial.metrics.get(metric)) is not None]
    return fmean(values) if values else None


def worst(verdicts: Iterable[Verdict]) -> Verdict | None:
    return max(verdicts, key=get_args(Verdict).index, default=None)


def cell_family(cell: str) -> str:
    """The name that a cell was written under, before its lists made several cells of it."""
    return cell.rpartition("/")[0] or cell


def name_matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name or a glob picks this arm or cell. A cell also answers to its family."""
    names = name, cell_family(name)
    return any(n == pattern or fnmatchcase(n, pattern) for n in names for pattern in patterns)
