"""Time buckets: the metrics of one chart column, with the longest steps that fell in it."""

from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple, Self

from engine_bridge.protocol.events import StepEvent, step_class
from engine_bridge.protocol.samples import Sample
from engine_bridge.telemetry.histogram import Histogram
from engine_bridge.telemetry.lives import RequestLife
from engine_bridge.telemetry.steps import mask_bound
from engine_bridge.telemetry.window import Window, add_counts


class Occupancy(NamedTuple):
    """What an engine holds at one moment. None is what the server does not report."""

    running: int | None = None
    waiting: int | None = None
    kv_use: float | None = None  # 0 to 1

    def peak_with(self, other: "Occupancy") -> "Occupancy":
        if self is _NOT_REPORTED or self == other:
            return other
        (running, waiting, kv_use), (more, queued, use) = self, other
        if running == more and waiting == queued:  # as between most steps
            return other if kv_use is None or (use or 0) > kv_use else self
        return Occupancy(
            more if running is None or (more or 0) > running else running,
            queued if waiting is None or (queued or 0) > waiting else waiting,
            use if kv_use is None or (use or 0) > kv_use else kv_use,
        )


_NOT_REPORTED = Occupancy()


class Admissions(NamedTuple):
    """Sums over the requests that were admitted for the first time."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0  # that the server had computed before, and the cache lacked
    hit_shares: float = 0.0  # each request's own hit rate

    def plus(self, other: "Admissions") -> "Admissions":
        return Admissions._make(map(add, self, other)) if self.requests else other


_NO_ADMISSIONS = Admissions()


@dataclass(slots=True)
class TimeBucket(Window):
    """The metrics of one time interval.

    A step that spans several buckets is split between them. Merging keeps the peaks.
    """

    longest: StepEvent | None = None
    longest_stall: StepEvent | None = None
    longest_masked: StepEvent | None = None  # of the steps dominated by grammar masks
    class_ms: dict[str, float] = field(default_factory=dict)
    reason_ms: dict[str, float] = field(default_factory=dict)  # contended time, by budget reason
    target_share: float | None = None
    occupancy: Occupancy = _NOT_REPORTED  # each figure's peak
    sample: Sample | None = None  # the latest /metrics sample, of a scraped server
    behind_long_ms: float = 0.0  # how long short prompts admitted here waited behind long ones
    long_prompt: RequestLife | None = None  # the longest of those
    admissions: Admissions = _NO_ADMISSIONS

    @property
    def ttft(self) -> Histogram:
        return self.latencies["ttft"]

    @property
    def itl(self) -> Histogram:
        return self.latencies["itl"]

    def add_work(self, step: StepEvent, part: float) -> None:
        self.add_time(step, part)
        if self.longest is None or step.duration_ms > self.longest.duration_ms:
            self.longest = step
        if step.mask_ms is not None and mask_bound(step):
            self.longest_masked = _longer(self.longest_masked, step)
        elif step.prefill_tokens and step.decode_reqs:
            self.longest_stall = _longer(self.longest_stall, step)

    def add_time(self, step: StepEvent, part: float) -> None:
        """Add the fraction `part` of the step's time. A negative fraction undoes an addition."""
        kind, ms = step_class(step.prefill_tokens, step.decode_reqs), step.duration_ms * part
        self.class_ms[kind] = self.class_ms.get(kind, 0.0) + ms
        self.sums.measure(step, part)
        if step.contended:
            self.reason_ms[step.reason] = self.reason_ms.get(step.reason, 0.0) + ms
            self.target_share = step.target_share

    def add_admission(self, request: RequestLife) -> None:
        prompt, cached = request.prompt_tokens, request.cached_tokens
        again = max(0, (request.reusable_tokens or 0) - cached)
        one = Admissions(1, prompt, cached, again, cached / max(1, prompt))
        self.admissions = self.admissions.plus(one)

    def add_wait_behind(self, prompt: RequestLife | None, ms: float) -> None:
        if prompt and ms:
            self.behind_long_ms += ms
            if not self.long_prompt or prompt.prompt_tokens > self.long_prompt.prompt_tokens:
                self.long_prompt = prompt

    def swap_longest(self, step: StepEvent, other: StepEvent) -> None:
        for name in ("longest", "longest_stall", "longest_masked"):
            if getattr(self, name) is step:
                setattr(self, name, other)

    def merge(self, other: Self) -> None:
        Window.merge(self, other)
        self.longest = _longer(self.longest, other.longest)
        if other.longest_stall or other.longest_masked:
            self.longest_stall = _longer(self.longest_stall, other.longest_stall)
            self.longest_masked = _longer(self.longest_masked, other.longest_masked)
        add_counts(self.class_ms, other.class_ms)
        if other.reason_ms:
            add_counts(self.reason_ms, other.reason_ms)
            self.target_share = other.target_share
        self.occupancy = self.occupancy.peak_with(other.occupancy)
        self.sample = other.sample or self.sample
        if other.admissions.requests:
            self.admissions = self.admissions.plus(other.admissions)
        if other.long_prompt:
            self.add_wait_behind(other.long_prompt, other.behind_long_ms)


def _longer(a: StepEvent | None, b: StepEvent | None) -> StepEvent | None:
    return a if b is None or (a is not None and a.duration_ms >= b.duration_ms) else b
