"""Splits an engine's events into slices of time, and measures each slice as a trial."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.launches import as_worked
from engine_bridge.telemetry.lives import RequestLife, RequestLives
from engine_bridge.telemetry.metrics import METRICS, Metric
from engine_bridge.telemetry.window import Coverage, Window
from recipes.results.notes import Problem
from recipes.results.runs import Trial, trial_of


def is_measured(metric: Metric) -> bool:
    """Whether a slice can measure this metric. Amounts and rates of work depend on the traffic, and
    one request's TPOT and end-to-end latency may span several slices, so those are out."""
    if metric.family:
        return metric.source != "client" and metric.family not in ("tpot", "e2e", "schedule")
    return metric.source != "client" and metric.unit in ("", "ms", "share")


@dataclass(eq=False)
class Slice:
    """An arm is in force from `start`, and measured from `since` to `end`."""

    arm: str
    repeat: int
    start: float
    since: float
    end: float
    policy: dict[str, Any] | None = None
    server: str | None = None
    period: int | None = None
    problems: list[Problem] = field(default_factory=list)
    whole: bool = True
    seqs: tuple[int, int] | None = None  # of its first and last measured steps
    window: Window = field(default_factory=lambda: Window(exact=True))

    def measures(self, moment: float) -> bool:
        return self.since <= moment < self.end

    def trial(self, cell: str, seed: int = 0, also: Iterable[str] = ()) -> Trial:
        self.window.covered = (Coverage(self.since, self.end),)
        trial = trial_of(self.window, cell, self.arm, self.repeat, also)
        trial.seed, trial.policy = seed, self.policy
        trial.server, trial.period = self.server, self.period
        trial.arrivals = round(self.window.totals.get("arrivals", 0)) if self.whole else None
        trial.add_problems(self.problems)
        for metric in map(METRICS.__getitem__, trial.metrics):
            # The totals of a slice that was cut short would compare with no other's.
            if not (is_measured(metric) and (self.whole or metric.family)):
                trial.metrics[metric.name] = None
                trial.distributions.pop(metric.family or "", None)
        return trial


class Slicer:
    """Assigns events, fed in order, to slices. A request's TTFT belongs to the slice in which it
    arrived, and everything else to the slice in which it happened.

    With `by_arm`, each arm also has one window of all its time, the unmeasured parts included.
    """

    def __init__(self, *, by_arm: bool = False, ended_kept: int = 0) -> None:
        self.lives = RequestLives(ended_kept)
        self.slices: list[Slice] = []  # the open slices, in order of their start
        self._arms: defaultdict[str, Window] | None = defaultdict(Window) if by_arm else None

    def feed(self, events: Iterable[AnyEvent]) -> None:
        for event in events:
            if type(event) is StepEvent:
                self._on_step(event)
            elif type(event) is RequestEvent:
                life = self.lives.on_event(event)
                awaited = event.phase == "first_token" or life.first_token is None
                for window in self._windows_at(life.first_seen if awaited else event.time):
                    window.add_request(event, life)

    def waiting(self, owner: Slice) -> list[RequestLife]:
        """The requests that arrived in a slice and have no token yet."""
        live = self.lives.live.values()
        return [r for r in live if r.first_token is None and self._at(r.first_seen) is owner]

    def window_of(self, arm: str, now: float) -> Window:
        """The samples of all of an arm's time so far. Requests that are still decoding count
        towards the arm in force now."""
        assert self._arms is not None
        window = Window.of([self._arms[arm]])
        open_requests = (
            life
            for life in self.lives.live.values()
            if (owner := self._at(life.first_seen if life.first_token is None else now))
            if owner.arm == arm
        )
        window.add_open(open_requests, self.lives, now)
        return window

    def _at(self, moment: float) -> Slice | None:
        for each in reversed(self.slices):
            if each.start <= moment:
                return each
        return None

    def _windows_at(self, moment: float) -> list[Window]:
        if not (owner := self._at(moment)):
            return []
        windows = [owner.window] if owner.measures(moment) else []
        return windows if self._arms is None else [*windows, self._arms[owner.arm]]

    def _on_step(self, step: StepEvent) -> None:
        waits = self.lives.on_step(step)
        if shortened := waits.shortened:
            for window in self._windows_at(shortened.time):
                window.shorten_step(shortened)
                window.sums.measure(as_worked(replace(shortened, lent_ms=None)), -1)
                window.sums.measure(as_worked(shortened))
        for window in self._windows_at(step.time):
            window.add_step(step, waits)
            window.sums.measure(as_worked(step))
        if (owner := self._at(step.time)) and owner.measures(step.time):
            owner.seqs = (owner.seqs[0] if owner.seqs else step.seq), step.seq
