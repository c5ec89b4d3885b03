"""Loads a run or a range from the history: its result, tuning, context, traffic and events."""

import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import counted, date_and_time
from engine_bridge.support.files import read_json
from engine_bridge.support.times import parse_range
from engine_bridge.telemetry.gaps import TokenGap
from engine_bridge.telemetry.steps import Metrics
from recipes.results.capacity import CapacityPlan
from recipes.results.metrics import LATENCIES, METRICS
from recipes.results.runs import FORMAT_VERSION, RunResult, Trial
from recipes.results.switchback import Switchback
from recipes.results.tuning import Tuning
from storage.db.records import Alert, Range, StoredTrial
from storage.db.upgrades import MEASURED_UNBOOKED
from storage.history import History
from storage.inspect.alerts import alerts_of
from storage.inspect.gaps import longest_gaps
from storage.inspect.requests import injected_events, request_rows
from storage.inspect.steps import sampled_figures, timed_steps
from storage.inspect.stretches import Part, Stretch, spans_of, stretches
from storage.inspect.summary import Summary, summarize
from storage.inspect.switches import PolicySwitch, policy_switches

# Recipes, verdicts and traces take a tenth of a second to import, and `show` of a recording needs
# none of them. So each method imports its own.
if TYPE_CHECKING:
    from recipes.analysis.clients import Client
    from recipes.analysis.periods import Period
    from recipes.datasets.rows import Trace
    from recipes.schema import Recipe

MAX_RESULT_BYTES = 2**30

# The fields of a Trial that have columns of their own. The rest are stored as its `detail`.
TRIAL_COLUMNS = [name for name in Trial.__struct_fields__ if name in StoredTrial.__struct_fields__]

_MOST_STEPS_READ = 60_000


class RunContext(msgspec.Struct, kw_only=True):
    """What a run keeps in order to be resumed and reported."""

    repeats: int = 1
    planned_repeats: int | None = None  # set once the run has run on beyond them
    url: str | None = None
    simulate: str | None = None
    cost: dict[str, Any] | None = None  # the cost model that `simulate` named at the time
    engine: dict[str, Any] = {}  # this and `flags` as in RunConfig
    flags: dict[str, Any] = {}
    found: dict[str, dict[str, Any] | None] = {}  # the policy that each arm's engine started with
    traits: dict[str, dict[str, Any]] = {}  # of each arm's server
    digests: dict[str, str] = {}  # of what each cell read from a file
    earlier: list[Trial] = []  # the trials of --baseline
    notes: list[str] = []
    watched: bool = False  # a recording whose alerts were kept from its first event
    switchback: Switchback | None = None  # of `ab --live`
    replayed: str | None = None  # the range of `ab --replay`

    @property
    def resumable(self) -> bool:
        return not (self.switchback or self.replayed)


class StoredRun:
    """A run of any kind, by its id or `last`, or a range of it, as `RUN@FROM..TO`. Reports and
    tuning read a run only through this. A range of a recipe's run reads as a recording does."""

    def __init__(self, history: History, run: int | str) -> None:
        wanted = parse_range(str(run))
        self.history = history
        self.record = history.runs.get(wanted.run)
        self.run_id = self.record.run_id
        self.part: Part = None
        self._enclosed = False
        self.pinned = str(self.run_id)  # the same range in words that will not move, as `last` does
        if wanted.since or wanted.until:
            whole = StoredRun(history, self.run_id)
            self._narrow(wanted.moments(whole.unix_times[1]))
            if not self.part:
                held = f"it runs from {whole.when}" if whole.stretches else "it has no events"
                raise BadInput(f"run {self.run_id} holds nothing in the range {run}: {held}")

    @classmethod
    def recorded(cls, history: History, run: str) -> "StoredRun":
        """Here `last` is the newest recording, if there is one: a test of it is a later run."""
        name, at, period = run.partition("@")
        if name.strip().lower() == "last":
            for newest in history.runs.list(kind="recording", limit=1):
                run = f"{newest.run_id}{at}{period}"
        return cls(history, run)

    def enclosed(self, *windows: tuple[float, float]) -> "StoredRun":
        """The run between pairs of Unix times, without the requests that were open at any."""
        found = StoredRun(self.history, self.run_id)
        found._narrow(*windows)
        found._enclosed = True
        return found

    def _narrow(self, *windows: tuple[float | None, float | None]) -> None:
        spans = self.history.events.ranges(self.run_id)
        self.part = [each for ends in windows for each in stretches(self.history, spans, *ends)]
        outer = windows[0][0], windows[-1][1]
        self.pinned += "@" + "..".join("" if t is None else f"{t:.6f}" for t in outer)

    @property
    def name(self) -> str:
        """Such as `run 3`, or for a range `run 3 from 2026-01-31 14:00:00 to 14:30:00`."""
        return f"run {self.run_id}" + (f" from {self.when}" if self.part else "")

    @property
    def when(self) -> str:
        start, end = map(date_and_time, self.unix_times)
        return f"{start} to {end.removeprefix(start.split()[0]).strip()}"

    @property
    def unix_times(self) -> tuple[float, float]:
        """Its first and last moments."""
        times = [
            each.origin + moment for each in self.stretches for moment in (each.start, each.end)
        ]
        return min(times, default=self.record.started_unix), max(times, default=time.time())

    @property
    def has_trials(self) -> bool:
        return self.record.kind == "recipe" and self.part is None

    @property
    def can_run_on(self) -> bool:
        """More repeats would have no partners in a --baseline, and would outdate a tuning."""
        return self.context.resumable and not (self.context.earlier or self.tuning)

    @cached_property
    def context(self) -> RunContext:
        return msgspec.convert(self.record.context, RunContext)

    @cached_property
    def tuning(self) -> Tuning | None:
        """What `tune` found, if this is the A/B run that tested it."""
        found = self.record.context.get("tuning")
        return msgspec.convert(found, Tuning) if found else None

    @cached_property
    def capacity(self) -> CapacityPlan | None:
        """What `capacity` found, if this is the run of its fleet."""
        found = self.record.context.get("capacity")
        return msgspec.convert(found, CapacityPlan) if found else None

    @cached_property
    def recipe(self) -> "Recipe":
        from recipes.analysis.switchback import switchback_recipe
        from recipes.schema import Recipe

        if plan := self.context.switchback:
            return switchback_recipe(plan, self.run_id)
        return Recipe.parse(self.record.recipe, f"run {self.run_id}")

    @cached_property
    def spans(self) -> list[Range]:
        """The events that belong to the run or range."""
        return spans_of(self.history, self.run_id, self.part)

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The spans that hold events, with their times."""
        return list(self.part or stretches(self.history, self.spans))

    @cached_property
    def boots(self) -> dict[str, Boot]:
        return {span.boot_id: self.history.events.boot(span.boot_id) for span in self.spans}

    @property
    def replicas(self) -> int:
        statuses = (boot.status for boot in self.boots.values() if boot.status)
        return max((len(status.replicas) or 1 for status in statuses), default=1)

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.history, self.run_id, self.part)

    @cached_property
    def switches(self) -> list[PolicySwitch]:
        return policy_switches(self.history, self.run_id, self.spans)

    def result(self) -> RunResult:
        if self.has_trials:
            return self.result_of(self.trials())
        record = self.record
        return RunResult(
            run_id=self.run_id,
            name=record.name,
            status=record.state,
            simulated=record.simulated,
            model=record.model,
            device=record.device,
            verdict=None,
            verdicts={},
            trials=[self.as_one_trial()],
            comparisons=[],
            explanations=[],
        )

    def trials(self) -> list[Trial]:
        return list(map(self._trial, self.history.trials.of(self.run_id)))

    def _trial(self, row: StoredTrial) -> Trial:
        trial = msgspec.convert(row.detail | {n: getattr(row, n) for n in TRIAL_COLUMNS}, Trial)
        if row.detail.get(MEASURED_UNBOOKED):
            from recipes.analysis.steps import retime

            steps = list(self.history.events.steps(row.ranges))
            retime(trial, steps, injected_events(self.history, row))
        return trial

    def result_of(self, trials: list[Trial], *, round_ended: bool = False) -> RunResult:
        """The result of a recipe's run that has these trials. Its runner says when they make a
        whole round."""
        from recipes.analysis.result import build_result
        from recipes.analysis.rounds import next_round
        from recipes.analysis.switchback import switchback_result

        record, context = self.record, self.context
        complete, planned = round_ended or record.state == "finished", context.planned_repeats
        facts: dict[str, Any] = {"run_id": self.run_id, "simulated": record.simulated}
        facts |= {"complete": complete, "ran_on": planned is not None}
        if plan := context.switchback:
            result = switchback_result(plan, trials, **facts)
        else:
            result = build_result(self.recipe, trials, earlier=context.earlier, **facts)
        if complete and self.can_run_on:
            result.run_on_repeats = next_round(result, planned or context.repeats, context.repeats)
        if planned is not None:
            result.notes.append(
                f"it ran on from {planned:,} repeats to {context.repeats:,}, so its advice and "
                "criteria go by wider intervals"
            )
        result.status, result.model, result.device = record.state, record.model, record.device
        result.notes[:0] = self.context.notes
        if record.state in ("interrupted", "failed"):
            resume = f"; finish it with `stepdeck run --resume {self.run_id}`"
            result.notes.append(
                f"{record.state} after {counted(len(trials), 'trial')} ({record.note})"
                + resume * self.context.resumable
            )
        return result

    def traffic(self) -> "Trace":
        """The requests that arrived, with the lengths that they reached and their own limits."""
        from recipes.datasets.traces import stored_requests_trace
        from recipes.datasets.trials import COLUMNS

        # A switchback's trials are slices of one traffic, and must not be laid end to end.
        columns = ["NULL" if c == "trial_id" and self.context.switchback else c for c in COLUMNS]
        if not (rows := request_rows(self.history, self.run_id, columns, self.part)):
            raise BadInput(
                f"{self.name} has no requests to replay; a recording has them only if "
                "traffic reached a stepdeck engine while it was made"
            )
        return stored_requests_trace(self.name, rows)

    def first_policy(self) -> dict[str, Any] | None:
        if not self.spans:
            return None
        return self.history.events.policy_at(self.spans[0].boot_id, self.spans[0].first_seq - 1)

    def last_policy(self) -> dict[str, Any] | None:
        if not self.spans:
            return None
        return self.history.events.policy_at(self.spans[-1].boot_id, self.spans[-1].last_seq)

    def current_policy(self) -> dict[str, Any] | None:
        """The one to test a change against: the last, or that which a recipe put back."""
        return self.record.policy if self.has_trials else self.last_policy()

    def longest_gaps(self, limit: int) -> list[TokenGap]:
        return longest_gaps(self.history, self.spans, limit=limit)

    @cached_property
    def periods(self) -> "list[Period]":
        """Its load and latency: one period for each stretch."""
        from recipes.analysis.periods import COMPACT_FROM_S, Period
        from storage.inspect.digests import digest_of

        compact = sum(each.seconds for each in self.stretches) >= COMPACT_FROM_S
        return [
            Period(
                digest_of(
                    self.history, self.run_id, each, compact=compact, enclosed=self._enclosed
                ),
                *(each.seconds, each.start, each.origin),
            )
            for each in self.stretches
        ]

    @cached_property
    def whole_period(self) -> "Period":
        from recipes.analysis.periods import Period

        return Period.joined(self.periods)

    def clients(self) -> "list[Client]":
        from recipes.analysis.clients import clients

        return clients(self.whole_period.digest)

    def alerts(self) -> list[Alert]:
        """Those that recorders kept, in the order in which they began."""
        return alerts_of(self.history, self.run_id, self.part)

    def sampled_figures(self, most: int) -> dict[float, Metrics]:
        return sampled_figures(self.history, self.run_id, most, self.part)

    def as_one_trial(self, *, profiled: bool = True) -> Trial:
        """As the engine saw it. A long run is summed from totals, and so has no profile."""
        from recipes.analysis.steps import step_distributions, step_profile

        metrics = self.summary.metrics
        if metrics["steps"]:
            metrics = metrics | self.whole_period.percentiles(*LATENCIES)
            if (load := self.whole_period.load)["requests"]:
                metrics |= {name: load[name] for name in ("requests", "requests_per_s")}
        profiled = profiled and (metrics["steps"] or 0) <= _MOST_STEPS_READ
        steps = timed_steps(self.history, self.run_id, self.part) if profiled else []
        return Trial(
            cell=self.record.kind,
            arm="recorded",
            repeat=0,
            metrics={name: metrics.get(name) for name in METRICS},
            distributions=step_distributions(steps),
            profile=step_profile(steps),
        )


def read_result(path: Path) -> RunResult:
    """Load a file that `run --json` or `show --json` wrote."""
    try:
        result = msgspec.convert(read_json(path, MAX_RESULT_BYTES), RunResult)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is not a result of `stepdeck run --json`: {error}") from None
    if result.format_version > FORMAT_VERSION:
        raise BadInput(f"{path} has format {result.format_version}; upgrade stepdeck to read it")
    return result
