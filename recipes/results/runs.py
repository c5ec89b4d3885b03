"""What a run reports. `msgspec.to_builtins(result)` is the JSON of `run --json`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any, Literal, get_args

from msgspec import Struct

from engine_bridge.protocol.errors import ExitCode
from engine_bridge.protocol.events import StepClass
from engine_bridge.telemetry.steps import Metrics

FORMAT_VERSION = 1
CURRENT_ARM = "current"

Verdict = Literal["pass", "inconclusive", "invalid", "fail"]  # from the best to the worst
Outcome = Literal["better", "worse", "same", "inconclusive"]

# The levels at which a trial keeps each distribution, denser in the tail.
QUANTILES = (*(step / 20 for step in range(19)), 0.925, 0.95, 0.975, 0.99, 0.999, 1.0)

# The `metric` of a check on whether trials were valid.
VALIDITY = "validity"

_EXIT_CODES = {None: ExitCode.OK, "pass": ExitCode.OK, "fail": ExitCode.FAILED}


class Distribution(Struct):
    count: int
    quantiles_ms: list[float]  # at the levels of QUANTILES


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
    """Where the time of a range of steps went."""

    wall_ms: float  # from the first step's start to the last one's end, summed over replicas
    decode: ClassTime  # decode-only steps
    prefill: ClassTime  # prompt tokens and no decode
    stall: ClassTime  # both
    stalls: list[StallShape]


class Trial(Struct, kw_only=True):
    """One arm on one cell, once."""

    cell: str
    arm: str
    repeat: int  # from 0
    valid: bool = True
    problems: list[str] = []  # each as "gate: cause"; a valid trial may carry flags
    output_hash: str | None = None
    metrics: Metrics
    expected_invalid: bool = False  # a negative control
    deterministic: bool = False  # it would give the same figures again
    seed: int = 0
    policy: dict[str, Any] | None = None  # as the server reported it
    output_lengths: dict[str, int | None] = {}  # of the requests that completed a fixed length
    distributions: dict[str, Distribution] = {}  # of ttft, tpot, itl, e2e, stall, decode_step
    profile: StepProfile | None = None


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


class AccountRow(Struct, kw_only=True):
    """One step class's part in the change of wall time."""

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


class RunResult(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: int | None
    name: str = ""
    status: str = "finished"  # or running, interrupted, failed
    simulated: bool
    model: str | None = None
    device: str | None = None
    baseline_arm: str | None = None
    verdict: Verdict | None
    verdicts: dict[str, Verdict]  # only arms that a criterion or a gate judged
    checks: list[Check] = []
    notes: list[str] = []  # about the run as a whole
    trials: list[Trial]
    comparisons: list[Comparison]
    explanations: list[Explanation]

    @property
    def exit_code(self) -> ExitCode:
        if self.status != "finished":
            return ExitCode.INCONCLUSIVE
        return _EXIT_CODES.get(self.verdict, ExitCode.INCONCLUSIVE)

    @property
    def cells(self) -> list[str]:
        return list(dict.fromkeys(trial.cell for trial in self.trials))

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(trial.arm for trial in self.trials))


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
