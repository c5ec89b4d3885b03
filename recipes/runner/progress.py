"""Reports the progress of a run or a tuning, and is where a cancelled one stops."""

import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from recipes.results.capacity import CapacityPlan
from recipes.results.progress import Progress
from recipes.results.runs import RunResult
from recipes.results.tuning import Tuning

OnProgress = Callable[[Progress], None]

_INTERVAL_S = 0.5
_LEAST_PACED = 0.01  # of the bar, before its pace says anything
_RESULT_SPACING = 20  # partial results take at most one part in this many of a run's time


class Cancelled(Exception):
    """The work was stopped from outside: by the user, unless the message says otherwise."""


class Stage(NamedTuple):
    """One part of a longer job, and its share of the progress bar."""

    start: float
    end: float
    label: str = ""  # goes before each message
    paced: bool = False  # the shares from here on are of time, so the bar tells the time left


_WHOLE_JOB = Stage(0.0, 1.0)


class ProgressReporter:
    """Sends `Progress` updates. A run is the whole job or, after `begin_stage`, one stage of it."""

    def __init__(self, on_progress: OnProgress | None = None) -> None:
        self.cancelled = False  # a signal handler or another thread may set this
        self.run_id: int | None = None
        self.kind: str | None = None  # of the run
        self._on_progress = on_progress
        self._began = self._trial_began = time.monotonic()
        self._sent_at = self._next_result_at = 0.0
        self._topic = self._message = self._trial_name = ""
        self._fraction = 0.0
        self._paced_from: tuple[float, float] | None = None  # a time, and the bar's fraction then
        self.begin_stage(_WHOLE_JOB)

    def begin_stage(self, stage: Stage) -> None:
        self.run_id, self._stage, self._part = None, stage, 0.0
        if stage.paced and not self._paced_from:
            self._paced_from = time.monotonic(), stage.start
        self.plan_trials(0, [])

    def plan_trials(self, done: int, cells_left: list[str]) -> None:
        """`cells_left` names the cell of each trial to come."""
        self._trials_done, self._cells_left = done, cells_left
        if done:  # an extended run has more to do than it seemed
            self._fraction = 0.0
        self._trial_seconds: dict[str, list[float]] = defaultdict(list)

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise Cancelled

    def announce(self, topic: str, part: float = 0.0, detail: str = "") -> None:
        """Say what is going on, or raise Cancelled. A repeated topic is sent twice a second.

        `part` is how much is done of the running trial, or of the stage if it has no trials.
        """
        self.stop_if_cancelled()
        self._part = min(part, 1.0)
        if topic != self._topic or time.monotonic() - self._sent_at > _INTERVAL_S:
            self._topic, self._message = topic, f"{topic} ({detail})" if detail else topic
            self._send()

    def loading(self, text: str, fraction: float | None) -> None:
        """For LocalEngine, as it loads a model."""
        self.announce(text, detail="" if fraction is None else f"{fraction:.0%}")

    def begin_trial(self, name: str) -> None:
        self._trial_name, self._trial_began = name, time.monotonic()
        self.advance_trial(0.0)

    def advance_trial(self, part: float) -> None:
        self.announce(self._trial_name, part)

    def end_trial(self, result_so_far: Callable[[], RunResult]) -> None:
        now = time.monotonic()
        self._trial_seconds[self._cells_left.pop(0)].append(now - self._trial_began)
        self._trials_done, self._part, self._trial_began = self._trials_done + 1, 0.0, now
        if self._on_progress and self._cells_left and now >= self._next_result_at:
            self._send(result_so_far())
            self._next_result_at = now + (time.monotonic() - now) * _RESULT_SPACING

    def finish_run(self, result: RunResult) -> None:
        self._topic = self._message = result.status.capitalize()
        self._send(result)

    def finish_tuning(self, tuning: Tuning) -> None:
        self.begin_stage(Stage(1.0, 1.0))
        self.run_id, self._topic, self._message = tuning.run_id, "Finished", "Finished"
        self._send(tuning=tuning)

    def finish_capacity(self, plan: CapacityPlan, result: RunResult) -> None:
        self.begin_stage(_WHOLE_JOB)
        self.run_id, self._fraction = plan.run_id, 1.0
        self._topic = self._message = "Finished"
        self._send(result, capacity=plan)

    def _send(
        self,
        result: RunResult | None = None,
        tuning: Tuning | None = None,
        capacity: CapacityPlan | None = None,
    ) -> None:
        self._sent_at = now = time.monotonic()
        if not self._on_progress:
            return
        stage, trials = self._stage, self._trials_done + len(self._cells_left)
        of_stage = (self._trials_done + self._part) / max(trials, 1)
        self._fraction = max(self._fraction, stage.start + (stage.end - stage.start) * of_stage)
        label = f"{stage.label}: " if stage.label else ""
        progress = Progress(
            run_id=self.run_id,
            kind=self.kind,
            topic=label + self._topic,
            message=label + self._message,
            trials_done=self._trials_done,
            trials_total=trials,
            fraction=self._fraction,
            elapsed_s=now - self._began,
            remaining_s=self._job_remaining_s(now),
            result=result if stage is _WHOLE_JOB else None,
            tuning=tuning,
            capacity=capacity,
        )
        self._on_progress(progress)

    def _job_remaining_s(self, now: float) -> float | None:
        if self._stage.paced and self._paced_from:
            began, start = self._paced_from
            done = self._fraction - start
            return (now - began) * (1 - self._fraction) / done if done > _LEAST_PACED else None
        return self._remaining_s(now - self._trial_began) if self._stage.end == 1 else None

    def _remaining_s(self, running_s: float) -> float | None:
        """The estimated time left. A cell takes what it took before, and a new cell the others'
        mean."""
        means = {cell: fmean(seconds) for cell, seconds in self._trial_seconds.items()}
        if not means and self._part < 0.1:
            return None
        usual = fmean(means.values()) if means else running_s / self._part
        expected = [means.get(cell, usual) for cell in self._cells_left]
        return sum(expected) - min(running_s, expected[0]) if expected else 0.0
