"""A boot's events, measured in slices of time on its clock."""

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
    """Whether a slice tells of it. The traffic sets the amounts and rates of work, and one
    request's TPOT and end-to-end latency may span several slices."""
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
        trial.add_problems(self.problems)
        for metric in map(METRICS.__getitem__, trial.metrics):
            # The totals of a slice that was cut short would compare with no other's.
            if not (is_measured(metric) and (self.whole or metric.family)):
                trial.metrics[metric.name] = None
                trial.distributions.pop(metric.family or "", None)
        return trial


class Slicer:
    """Feed it a boot's events in order. A request's wait for its first token belongs to the slice
    in which it arrived, and all else to the slice in which it happened.

    With `by_arm`, each arm also has one window of all its time, the unmeasured parts included.
    """

    def __init__(self, *, by_arm: bool = False, ended_kept: int = 0) -> None:
        self.lives = RequestLives(ended_kept)
        self.slices: list[Slice] = []  # those still open, by their start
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

    def waiting(self, home: Slice) -> list[RequestLife]:
        """The requests that arrived in a slice and have no token yet."""
        live = self.lives.live.values()
        return [r for r in live if r.first_token is None and self._at(r.first_seen) is home]

    def window_of(self, arm: str, now: float) -> Window:
        """All of an arm's time so far. The requests that have tokens are the arm's in force."""
        assert self._arms is not None
        window = Window.of([self._arms[arm]])
        open_requests = (
            life
            for life in self.lives.live.values()
            if (home := self._at(life.first_seen if life.first_token is None else now))
            if home.arm == arm
        )
        window.add_open(open_requests, self.lives, now)
        return window

    def _at(self, moment: float) -> Slice | None:
        for each in reversed(self.slices):
            if each.start <= moment:
                return each
        return None

    def _windows_at(self, moment: float) -> list[Window]:
        if not (home := self._at(moment)):
            return []
        windows = [home.window] if home.measures(moment) else []
        return windows if self._arms is None else [*windows, self._arms[home.arm]]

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
        if (home := self._at(step.time)) and home.measures(step.time):
            home.seqs = (home.seqs[0] if home.seqs else step.seq), step.seq
