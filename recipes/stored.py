"""Loads a run or a range from the history: its result, tuning, context, traffic and events."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import counted, date_and_time
from engine_bridge.support.files import read_json
from engine_bridge.support.times import on_server, parse_range
from engine_bridge.telemetry.gaps import TokenGap
from engine_bridge.telemetry.window import Metrics
from recipes.results.capacity import CapacityPlan
from recipes.results.notes import Note, from_plain
from recipes.results.replay import ReplaySummary
from recipes.results.runs import FORMAT_VERSION, RunResult, Trial, trial_of
from recipes.results.switchback import Switchback
from recipes.results.tuning import Tuning
from storage.db.records import Alert, Range, RunKind, StoredTrial
from storage.db.upgrades import LAUNCHES_MISATTRIBUTED, count_replicas
from storage.history import History
from storage.inspect.alerts import alerts_of
from storage.inspect.gaps import longest_gaps
from storage.inspect.requests import injected_events, request_rows
from storage.inspect.servers import is_of_fleet
from storage.inspect.steps import sampled_figures, timed_steps
from storage.inspect.switches import PolicySwitch, policy_switches
from storage.inspect.timed_ranges import Part, TimedRange, refuse_boot_times, timed_ranges
from storage.inspect.windows import StoredWindows

# Recipes, verdicts and traces take a tenth of a second to import, and `show` of a recording needs
# none of them. So each method imports its own.
if TYPE_CHECKING:
    from recipes.judge.clients import Client
    from recipes.load.datasets.prefix_tree import PrefixTree
    from recipes.load.datasets.rows import Trace
    from recipes.load.schema import Recipe

MAX_RESULT_BYTES = 2**30

# The fields of a Trial that have columns of their own. The rest are stored as its `detail`.
TRIAL_COLUMNS = [name for name in Trial.__struct_fields__ if name in StoredTrial.__struct_fields__]

RESUMABLE_KINDS: tuple[RunKind, ...] = ("recipe", "tune", "capacity")
_MOST_STEPS_READ = 60_000


class RunContext(msgspec.Struct, kw_only=True):
    """What a run keeps in order to be resumed and reported."""

    repeats: int = 1
    planned_repeats: int | None = None  # set once --until-settled has added repeats
    url: str | None = None
    simulate: str | None = None
    cost: dict[str, Any] | None = None  # the cost model that `simulate` named at the time
    engine: dict[str, Any] = {}  # this and `flags` as in RunConfig
    flags: dict[str, Any] = {}
    found: dict[str, dict[str, Any] | None] = {}  # the policy that each arm's engine started with
    traits: dict[str, dict[str, Any]] = {}  # of each arm's server
    digests: dict[str, str] = {}  # of what each cell read from a file
    earlier: list[Trial] = []  # the trials of --baseline
    notes: list[Note] = []
    also_measure: list[str] = []  # metrics beyond the reported ones
    watched: bool = False  # a recording whose alerts were kept from its first event
    slo: str | None = None  # the limits that its recorder watched
    switchback: Switchback | None = None  # of `ab --live`
    replayed: str | None = None  # the range of `ab --replay`
    replay: ReplaySummary | None = None
    replay_miss: str = ""  # how its baseline differs from the recording, if too much for advice


class StoredRun:
    """A run of any kind, by its id or `last`, or a part of it, as `RUN[/SERVER][@FROM..TO]`.
    Reports and tuning read a run only through this. A part of a recipe's run reads as a recording
    does."""

    def __init__(self, history: History, run: int | str, *, observed: bool = False) -> None:
        """With `observed`, and in any part, `last` is as `Runs.observed` reads it."""
        wanted = parse_range(str(run))
        self.history = history
        self.is_period = bool(wanted.since or wanted.until)
        observed = observed or self.is_period or bool(wanted.server)
        self.record = history.runs.get(
            history.runs.observed(wanted.run) if observed else wanted.run
        )
        self.run_id = self.record.run_id
        self.server: str | None = None  # set only where the run has others too
        self.part: Part = None
        self._enclosed = False
        self.pinned = str(self.run_id)  # the same part in words that will not move, as `last` does
        if wanted.server:
            self._narrow_to_server(wanted.server)
        if self.is_period:
            whole = self.at_any_time()
            self._narrow(wanted.moments(whole.unix_times[1]))
            if not self.part:
                held = f"it runs from {whole.when}" if whole.timed_ranges else "it has no events"
                raise BadInput(f"{whole.name} holds nothing in the range {run}: {held}")

    @classmethod
    def recorded(cls, history: History, run: str) -> "StoredRun":
        """Open a run, where `last` means the newest recording if any, not a later test of it."""
        if (wanted := parse_range(run)).run.strip().lower() == "last":
            for newest in history.runs.list(kind="recording", limit=1):
                run = str(wanted._replace(run=str(newest.run_id)))
        return cls(history, run)

    def at_any_time(self) -> "StoredRun":
        """The same servers, for all of the run's time."""
        return StoredRun(self.history, on_server(str(self.run_id), self.server))

    def enclosed(self, *windows: tuple[float, float]) -> "StoredRun":
        """The run between pairs of Unix times, without the requests that were open at any."""
        found = self.at_any_time()
        found._narrow(*windows)
        found._enclosed = True
        return found

    def enclosed_in(self, part: Sequence[TimedRange]) -> "StoredRun":
        """Like `enclosed`, where each server has times of its own. `pinned` cannot say those."""
        found = self.at_any_time()
        found.part, found.is_period, found._enclosed = part, True, True
        return found

    @cached_property
    def by_server(self) -> "dict[str, StoredRun]":
        """The share of each server that has events here, in order of name."""
        parts: dict[str, list[TimedRange]] = {}
        for each in self.timed_ranges:
            parts.setdefault(self.boots[each.span.boot_id].server, []).append(each)
        if len(self.servers) == 1:
            return dict.fromkeys(parts, self)
        found = {}
        for name in sorted(parts):
            own = found[name] = StoredRun(self.history, self.run_id)
            own.server, own.part, own.pinned = name, parts[name], on_server(self.pinned, name)
            own.is_period, own._enclosed = self.is_period, self._enclosed
            own.windows = self.windows.within(parts[name])
        return found

    @cached_property
    def servers(self) -> list[str]:
        """The names of its servers, in order."""
        return sorted({boot.server for boot in self.boots.values()})

    @property
    def is_fleet(self) -> bool:
        """Whether it holds servers that ran side by side."""
        return self.names_servers and len(self.servers) > 1

    @cached_property
    def names_servers(self) -> bool:
        """Whether a report must say which server it means, as the whole run has several."""
        return is_of_fleet(self.history, self.record)

    def _narrow_to_server(self, server: str) -> None:
        spans = self.history.events.ranges(self.run_id, server)
        if len(self.history.events.servers(self.run_id)) > 1:
            self.server, self.part = server, timed_ranges(self.history, spans)
            self.pinned = on_server(self.pinned, server)
            if not self.part:
                raise BadInput(f"{server} was idle for all of run {self.run_id}: it has no events")

    def _narrow(self, *windows: tuple[float | None, float | None]) -> None:
        spans = self.history.events.ranges(self.run_id, self.server)
        if self.server is None and self.names_servers:
            refuse_boot_times(moment for ends in windows for moment in ends)
        self.part = [each for ends in windows for each in timed_ranges(self.history, spans, *ends)]
        self.is_period = True
        outer = windows[0][0], windows[-1][1]
        self.pinned += "@" + "..".join("" if t is None else f"{t:.6f}" for t in outer)

    @property
    def name(self) -> str:
        """Such as `run 3`, or `run 3 on pod-1 from 2026-01-31 14:00:00 to 14:30:00`."""
        where = f" on {self.server}" if self.server else ""
        return f"run {self.run_id}{where}" + (f" from {self.when}" if self.is_period else "")

    @property
    def when(self) -> str:
        start, end = map(date_and_time, self.unix_times)
        return f"{start} to {end.removeprefix(start.split()[0]).strip()}"

    @property
    def unix_times(self) -> tuple[float, float]:
        """The Unix times of the first and last events."""
        times = [moment for each in self.timed_ranges for moment in each.unix_times]
        return min(times, default=self.record.started_unix), max(times, default=time.time())

    @property
    def has_trials(self) -> bool:
        return self.record.kind not in ("recording", "import") and self.part is None

    @property
    def can_add_repeats(self) -> bool:
        """Whether `--until-settled` can add repeats. Under --baseline they would have no
        partners."""
        return self.record.kind == "recipe" and not self.context.earlier

    @cached_property
    def context(self) -> RunContext:
        return from_plain(self.record.context, RunContext)

    @cached_property
    def tuning(self) -> Tuning | None:
        """What `tune` found, if this is the A/B run that tested it."""
        found = self.record.context.get("tuning")
        return msgspec.convert(found, Tuning) if found else None

    @cached_property
    def capacity(self) -> CapacityPlan | None:
        """What `capacity` found, if this is the run of its replica set."""
        found = self.record.context.get("capacity")
        return msgspec.convert(found, CapacityPlan) if found else None

    @cached_property
    def recipe(self) -> "Recipe":
        from recipes.judge.switchback import switchback_recipe
        from recipes.load.schema import Recipe

        if plan := self.context.switchback:
            return switchback_recipe(plan, self.run_id)
        return Recipe.parse(self.record.recipe, f"run {self.run_id}")

    @cached_property
    def windows(self) -> StoredWindows:
        return StoredWindows(self.history, self.run_id, self.part, enclosed=self._enclosed)

    @property
    def spans(self) -> list[Range]:
        """The events that belong to the run or range."""
        return self.windows.spans

    @property
    def timed_ranges(self) -> list[TimedRange]:
        return self.windows.timed_ranges

    @property
    def has_steps(self) -> bool:
        return bool(self.windows.of_steps.sums.steps)

    @cached_property
    def boots(self) -> dict[str, Boot]:
        return {span.boot_id: self.history.events.boot(span.boot_id) for span in self.spans}

    @cached_property
    def switches(self) -> list[PolicySwitch]:
        return policy_switches(self.history, self.run_id, self.spans, of_fleet=self.names_servers)

    def result(self) -> RunResult:
        if self.has_trials:
            return self.result_of(self.trials())
        return self._described(RunResult(trials=[self.as_one_trial()]))

    def _described(self, result: RunResult) -> RunResult:
        record = self.record
        result.run_id, result.name = self.run_id, result.name or record.name
        result.kind, result.status, result.simulated = record.kind, record.state, record.simulated
        result.model, result.device = record.model, record.device
        if self.has_trials:
            result.tuning, result.capacity = map(record.context.get, ("tuning", "capacity"))
        return result

    def trials(self) -> list[Trial]:
        return list(map(self._trial, self.history.trials.of(self.run_id)))

    def _trial(self, row: StoredTrial) -> Trial:
        trial = from_plain(row.detail | {n: getattr(row, n) for n in TRIAL_COLUMNS}, Trial)
        if row.detail.get(LAUNCHES_MISATTRIBUTED):
            from recipes.judge.trial import retime

            steps = list(self.history.events.steps(row.ranges))
            retime(trial, steps, injected_events(self.history, row))
        return trial

    def result_of(self, trials: list[Trial], *, round_ended: bool = False) -> RunResult:
        """The result of a recipe's run that has these trials. `round_ended` marks them as complete
        although the run is not finished."""
        from recipes.judge.result import build_result
        from recipes.judge.rounds import next_round
        from recipes.judge.switchback import switchback_result

        record, context = self.record, self.context
        complete, planned = round_ended or record.state == "finished", context.planned_repeats
        if plan := context.switchback:
            result = switchback_result(plan, trials, complete=complete, ran_on=planned is not None)
        else:
            result = build_result(
                self.recipe,
                trials,
                earlier=context.earlier,
                complete=complete,
                ran_on=planned is not None,
                reworded=lambda question: question._replace(unanswerable=context.replay_miss),
            )
        result.replay = context.replay
        if complete and self.can_add_repeats:
            result.run_on_repeats = next_round(result, planned or context.repeats, context.repeats)
        result.notes = [*context.notes, *result.notes, *map(Note, self._lifecycle_notes(trials))]
        return self._described(result)

    def _lifecycle_notes(self, trials: list[Trial]) -> Iterator[str]:
        record, context = self.record, self.context
        if context.planned_repeats is not None:
            yield (
                f"it ran on from {context.planned_repeats:,} repeats to {context.repeats:,}, so "
                "its advice and criteria go by wider intervals"
            )
        if record.state in ("interrupted", "failed"):
            ended = f"{record.state} after {counted(len(trials), 'trial')} ({record.note})"
            resume = f"{ended}; finish it with `stepdeck run --resume {self.run_id}`"
            yield resume if record.kind in RESUMABLE_KINDS else ended

    def traffic(self) -> "Trace":
        """The requests that arrived, with the lengths that they reached and their own limits."""
        from recipes.load.datasets.traces import stored_requests_trace
        from recipes.load.datasets.trials import COLUMNS

        # A switchback's trials are slices of one traffic, and must not be laid end to end.
        sliced = self.record.kind == "switchback"
        columns = ["NULL" if c == "trial_id" and sliced else c for c in COLUMNS]
        if not (rows := request_rows(self.history, self.run_id, columns, self.part)):
            raise BadInput(
                f"{self.name} has no requests to replay; a recording has them only if "
                "traffic reached a stepdeck engine while it was made"
            )
        return stored_requests_trace(self.name, rows, self.prefixes(self.spans))

    def prefixes(self, spans: Sequence[Range]) -> "PrefixTree":
        """How the requests of these spans shared prefixes. A recipe is taken whole, and each of its
        trials began with an empty cache."""
        from recipes.load.datasets.prefix_tree import PrefixTree
        from storage.inspect.prefixes import admitted_requests

        tree, apart = PrefixTree(), [spans]
        if self.record.kind not in ("recording", "import", "switchback"):
            apart = [trial.ranges for trial in self.history.trials.of(self.run_id)]
        for each in apart:
            tree.add_admitted(admitted_requests(self.history, each))
        return tree

    def first_policy(self) -> dict[str, Any] | None:
        if not self.spans:
            return None
        return self.history.events.policy_at(self.spans[0].boot_id, self.spans[0].first_seq - 1)

    def last_policy(self) -> dict[str, Any] | None:
        if not self.spans:
            return None
        return self.history.events.policy_at(self.spans[-1].boot_id, self.spans[-1].last_seq)

    def current_policy(self) -> dict[str, Any] | None:
        """The policy to test a change against: the last one, or the one that a recipe restored."""
        return self.record.policy if self.has_trials else self.last_policy()

    def longest_gaps(self, limit: int) -> list[TokenGap]:
        return longest_gaps(self.history, self.spans, limit=limit)

    def clients(self) -> "list[Client]":
        from recipes.judge.clients import add_servers, clients

        found = clients(self.windows.digest)
        if self.is_fleet:
            add_servers(found, ((name, own.windows.digest) for name, own in self.by_server.items()))
        return found

    def alerts(self) -> list[Alert]:
        """The stored alerts, in the order in which they began."""
        return alerts_of(self.history, self.run_id, self.part)

    def sampled_figures(self, most: int) -> dict[float, Metrics]:
        return sampled_figures(self.history, self.run_id, most, self.part)

    def as_one_trial(self, *, profiled: bool = True) -> Trial:
        """The whole run as one trial, from the engine's events. A step profile is only of one
        server's short run."""
        from recipes.judge.steps import step_profile

        window = self.windows.whole
        trial = trial_of(window, self.record.kind, "recorded", 0)
        if profiled and not self.is_fleet and window.sums.steps <= _MOST_STEPS_READ:
            trial.profile = step_profile(timed_steps(self.history, self.run_id, self.part))
        return trial


def read_result(path: Path) -> RunResult:
    """Load a file that `run --json` or `show --json` wrote."""
    try:
        from_plain(plain := read_json(path, MAX_RESULT_BYTES), RunResult)
        for trial in plain["trials"]:
            count_replicas(trial)
        result = from_plain(plain, RunResult)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is not a result of `stepdeck run --json`: {error}") from None
    if result.format_version > FORMAT_VERSION:
        raise BadInput(f"{path} has format {result.format_version}; upgrade stepdeck to read it")
    return result
