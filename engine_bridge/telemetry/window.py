"""The window: all that happened in some time on some servers. Every figure is read from one.

A trial, a recording, a switchback's slice, a column of the console and an alert's last seconds are
each a window, and windows merge. One rule holds for the requests that did not complete:

- Each counts under its own outcome, or as `unfinished`. Rates count only those that completed.
- A wait that ended counts whatever became of its request. One that was cut short, or has gone on
  for a second, is a lower bound: `Histogram` says how it weighs.
- A request that failed or was refused is lost, and `Limit` takes it for a miss.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from engine_bridge.protocol.events import COMPLETED, RequestEvent, StepEvent
from engine_bridge.protocol.samples import Sample
from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.histogram import LONG_WAIT_MS, Histogram
from engine_bridge.telemetry.lives import RequestLife, RequestLives, Waits
from engine_bridge.telemetry.steps import PEAKS, StepSums

Metrics = dict[str, int | float | None]
Latency = Literal[
    "queue", "ttft", "tpot", "itl", "e2e", "injected_ttft", "others_ttft", "send_delay",
    "stall", "decode_step", "schedule",
]  # fmt: skip
WAITS_FROM_ARRIVAL: tuple[Latency, ...] = ("queue", "ttft", "e2e")
_Ends = tuple[tuple[Latency, float | None], ...]
# The outcomes of lost requests. An engine knows three of them, and a client all.
LOSSES = ("rejected", "failed", "timeout", "oom", "unsupported", "zero_output")
_COMPLETIONS = (*COMPLETED, "completed")
_WAIT_ENDED_BY: dict[str, Latency] = {"admission": "queue", "first_token": "ttft"}
_ENDED_BY_A_PHASE = frozenset(_WAIT_ENDED_BY.values())
_STEP_DURATIONS: dict[str, Latency] = {"stall": "stall", "decode": "decode_step"}
_OF_OLDER_SAMPLES = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms")


class Coverage(NamedTuple):
    """A time for which one server was watched, in seconds on its own clock."""

    start: float
    end: float
    server: str = ""
    replicas: int = 1
    origin: float = 0.0  # where that clock starts, on one that all servers share


class Wait(Struct, frozen=True, gc=False):
    latency: Latency
    ms: float
    finished: bool


def waits_of(life: RequestLife, now: float) -> Iterator[Wait]:
    """A request's latencies as they stand, but for the token gaps that steps have ended."""
    until, completed = now if life.ended is None else life.ended, life.outcome in COMPLETED
    if life.paused_at is not None and not completed:
        yield Wait("itl", (until - life.paused_at) * 1000, False)
    if life.outcome and (tpot_ms := life.tpot_ms(now)) is not None:
        yield Wait("tpot", tpot_ms, True)
    if life.arrived is None:
        return
    finish = until if completed else None
    ends: _Ends = ("queue", life.admitted), ("ttft", life.first_token), ("e2e", finish)
    for latency, end in ends:
        if end is not None:
            yield Wait(latency, (end - life.arrived) * 1000, True)
        elif not completed:
            yield Wait(latency, (until - life.arrived) * 1000, False)


@dataclass(slots=True)
class Window:
    sums: StepSums = field(default_factory=StepSums)
    peaks: dict[str, float] = field(default_factory=dict)
    outcomes: dict[str, float] = field(default_factory=dict)  # requests, by how they ended
    totals: dict[str, float] = field(default_factory=dict)  # other sums over requests
    latencies: defaultdict[Latency, Histogram] = field(
        default_factory=partial(defaultdict, Histogram)
    )
    covered: tuple[Coverage, ...] = ()
    # Metrics that the source worked out itself, as a load generator does. They stand as they are.
    reported: Metrics = field(default_factory=dict)
    unknown: frozenset[str] = frozenset()  # the sums whose step fields a server does not give
    scraped: bool = False  # from another server's /metrics, which has no steps
    exact: bool = False  # samples are not rounded to bins, so the memory grows with them

    @classmethod
    def of(cls, parts: "Iterable[Self | None]") -> Self:
        whole = cls()
        for part in parts:
            if part is not None:
                whole.merge(part)
        return whole

    def merge(self, other: Self) -> None:
        self.sums += other.sums
        for name, peak in other.peaks.items():
            self.add_peak(name, peak)
        if other.outcomes:
            add_counts(self.outcomes, other.outcomes)
        if other.totals:
            add_counts(self.totals, other.totals)
        for latency, samples in other.latencies.items():
            if samples.count or samples.counts or samples.unfinished:
                self.latencies[latency].merge(samples)
        if other.covered or other.scraped or other.unknown:
            self.covered += other.covered
            self.reported |= other.reported
            self.unknown |= other.unknown
            self.scraped |= other.scraped

    # What goes in

    def add_peak(self, name: str, value: float) -> None:
        if name not in self.peaks or value > self.peaks[name]:
            self.peaks[name] = value

    def add_outcome(self, outcome: str, count: float = 1) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + count

    def add_wait(self, wait: Wait) -> None:
        samples = self.latencies[wait.latency]
        (samples if wait.finished else samples.of_unfinished()).add(wait.ms, 1, self.exact)

    def add_open_wait(self, latency: Latency, ms: float) -> None:
        """Add a wait that still goes on, if it is long. Events lag, so a short one may be over."""
        if ms >= LONG_WAIT_MS:
            self.add_wait(Wait(latency, ms, False))

    def add_step(self, step: StepEvent, waits: Waits) -> None:
        """Add a step, but for its time and tokens: `sums.measure` may spread those over windows."""
        latencies, exact = self.latencies, self.exact
        self.sums.count(step)
        if waits.decodes_ms is not None:
            latencies["itl"].add(waits.decodes_ms, step.decode_reqs, exact)
        for _, preempted_ms in waits.resumed:
            latencies["itl"].add(preempted_ms, 1, exact)
        if step.decode_reqs or not step.prefill_tokens:
            latencies["stall" if step.prefill_tokens else "decode_step"].add(step.work_ms, 1, exact)
        if step.running > self.peaks.get("peak_running", -1):
            self.peaks["peak_running"] = step.running
        if step.memory_bytes is not None:
            self.add_peak("peak_memory_bytes", step.memory_bytes)

    def shorten_step(self, step: StepEvent) -> None:
        """Some of a step that was added here has turned out to be the next one's launch."""
        if latency := _STEP_DURATIONS.get(step.step_class):
            self.latencies[latency].add(replace(step, lent_ms=None).work_ms, -1, self.exact)
            self.latencies[latency].add(step.work_ms, 1, self.exact)

    def add_steps(self, steps: Sequence[StepEvent]) -> None:
        """Add steps in bulk, without token gaps. For a trial, whose client has timed those."""
        import numpy as np  # slow to import, and the console needs none of it

        sums, plain = StepSums(), []
        by_class: dict[str, list[float]] = {"decode": [], "prefill": [], "stall": []}
        for step in steps:
            if step.prefill_tokens or step.contended or step.draft_tokens or not step.decode_reqs:
                sums.count(step)
                sums.measure(step)
                by_class[step.step_class].append(step.duration_ms)
            else:  # most steps only decode, and those are summed a field at a time
                plain.append(step)
                sums.decode_ms += step.duration_ms
        self.sums += sums + StepSums(
            steps=len(plain),
            decode_only_steps=len(plain),
            retractions=sum([step.retracted for step in plain]),
            decode_tokens=sum([step.decode_tokens for step in plain]),
            output_tokens=sum([step.output_tokens for step in plain]),
        )
        by_class["decode"] += [step.duration_ms for step in plain]
        for kind, latency in _STEP_DURATIONS.items():
            self.latencies[latency].extend(np.array(by_class[kind]))
        self.latencies["schedule"].extend(np.array([step.schedule_ms for step in steps]))
        for name, step_field in PEAKS.items():
            if found := set(map(attrgetter(step_field), steps)) - {None}:
                self.add_peak(name, max(found))

    def add_request(self, event: RequestEvent, life: RequestLife) -> None:
        """`life` has taken in the event. Each wait is added by the event that ends it."""
        if event.phase == "arrival":
            add_counts(self.totals, {"arrivals": 1, "arrived_tokens": life.prompt_tokens})
        elif event.phase == "end":
            self.add_outcome(life.state)
            if life.outcome in COMPLETED:
                add_counts(self.totals, {"completed_tokens": life.output_tokens})
            for wait in waits_of(life, event.time):
                if not (wait.finished and wait.latency in _ENDED_BY_A_PHASE):
                    self.add_wait(wait)
        elif event.phase == "first_token" or (event.phase == "admission" and not life.retractions):
            latency = _WAIT_ENDED_BY[event.phase]
            if (ms := life.queue_ms if latency == "queue" else life.ttft_ms) is not None:
                self.latencies[latency].add(ms, 1, self.exact)
                if latency == "queue":
                    add_counts(self.totals, {"admitted_tokens": life.prompt_tokens})

    def add_open(self, requests: Iterable[RequestLife], lives: RequestLives, now: float) -> None:
        """Requests that are still open when the window ends. A hung server ends no wait at all."""
        for life in requests:
            self.add_outcome("unfinished")
            if (now - life.first_seen) * 1000 < LONG_WAIT_MS:
                continue
            step = lives.last_step(life.replica)
            quiet_ms = 1000 * (now - max(lives.origin + step.time if step else 0, life.first_seen))
            self.add_peak("no_progress_ms", quiet_ms)
            if life.state == "decode":
                self.add_open_wait("itl", quiet_ms)
            for wait in waits_of(life, now):
                if not wait.finished:
                    self.add_open_wait(wait.latency, wait.ms)

    def add_rates(self, sample: Sample, seconds: float) -> None:
        """Some of the time between another server's sample and the one before."""
        self.scraped = True
        self.sums.output_tokens += (sample.output_tokens_per_s or 0) * seconds
        self.sums.prefill_tokens += (sample.prompt_tokens_per_s or 0) * seconds
        if sample.requests_per_s:
            self.add_outcome("completed", sample.requests_per_s * seconds)

    def add_sample(self, sample: Sample, before: Sample) -> None:
        self.scraped = True
        self.sums.retractions += max(
            (sample.retractions_total or 0) - (before.retractions_total or 0), 0
        )
        for latency, buckets in sample.histograms.items():
            self.latencies[latency].add_buckets(buckets)  # type: ignore[index]
        if not sample.histograms:  # formats 1 and 2 stored only these percentiles of them
            self.reported |= {name: getattr(sample, name) for name in _OF_OLDER_SAMPLES}

    # What comes out

    @property
    def seconds(self) -> float:
        """The time covered. Time in which several servers were watched counts once."""
        since = self.covered[0].origin if self.covered else 0  # Unix times have too few digits
        return sum(end - start for start, end in joined_times(self.covered, since))

    @property
    def replicas(self) -> float:
        """The mean number of replicas that ran side by side."""
        total = sum(each.replicas * (each.end - each.start) for each in self.covered)
        return round(total / self.seconds, 9) if total else 1

    @property
    def servers(self) -> set[str]:
        return {each.server for each in self.covered}

    @property
    def mean_servers(self) -> float:
        """The mean number of servers that were watched side by side."""
        total = sum(each.end - each.start for each in self.covered)
        return round(total / self.seconds, 9) if total else 1

    @property
    def most_servers(self) -> int:
        """The most servers that were watched at once."""
        times = [(c.origin + c.start, c.origin + c.end, c.server) for c in self.covered]
        at_once = ({name for start, end, name in times if start <= at < end} for at, *_ in times)
        return max(map(len, at_once), default=0) or 1

    def as_if_all_at_once(self, per_s: float | None) -> float | None:
        """A rate over `seconds`, corrected for servers whose times begin and end apart."""
        return per_s and per_s * self.most_servers / self.mean_servers

    @property
    def requests(self) -> float:
        return sum(self.outcomes.values())

    @property
    def completed(self) -> float:
        return sum(self.outcomes.get(name, 0) for name in _COMPLETIONS)

    @property
    def lost(self) -> float:
        return sum(self.outcomes.get(name, 0) for name in LOSSES)

    @property
    def no_progress_ms(self) -> float:
        """The longest that a server has had work and ended no step, as the window ends."""
        return self.peaks.get("no_progress_ms", 0.0)

    def completed_share(self) -> float | None:
        """The share that completed, of the requests whose outcome is known."""
        return ratio(self.completed, self.completed + self.lost + self.outcomes.get("cancelled", 0))

    def percentile(self, latency: Latency, level: float) -> float | None:
        return self.latencies[latency].percentile(level) if latency in self.latencies else None

    def prompt_tokens(self) -> float | None:
        """Prompt tokens, cached ones included. They come from steps if no request is known."""
        if "admitted_tokens" in self.totals:
            return self.totals["admitted_tokens"]
        computed = self._sum("prefill_tokens")
        return None if computed is None else computed + self.sums.cached_tokens

    def output_tokens(self) -> float | None:
        return self._sum("output_tokens")

    def preemptions(self) -> float | None:
        return self._sum("retractions")

    def _sum(self, name: str) -> float | None:
        """A total that both steps and another server's counters give, or None if unknown."""
        known = (self.sums.steps or self.scraped) and name not in self.unknown
        return getattr(self.sums, name) if known else None


def joined_times(covered: Iterable[Coverage], since: float = 0.0) -> list[tuple[float, float]]:
    """The times in which any server was watched, in order, on the shared clock."""
    times: list[tuple[float, float]] = []
    shared = ((c.origin - since + c.start, c.origin - since + c.end) for c in covered)
    for start, end in sorted(shared):
        if times and start < times[-1][1]:
            times[-1] = times[-1][0], max(times[-1][1], end)
        else:
            times.append((start, end))
    return times


def add_counts(into: dict[str, float], more: dict[str, float]) -> None:
    for key, value in more.items():
        into[key] = into.get(key, 0) + value
