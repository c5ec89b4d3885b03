"""Tells of a run's progress, and is where a cancelled run stops."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from recipes.results.runs import Progress, RunResult

OnProgress = Callable[[Progress], None]

_INTERVAL_S = 0.5
_RESULT_SPACING = 20  # a partial result is built at most once in this many times its own cost


class Cancelled(Exception):
    pass


class Reporter:
    def __init__(self, on_progress: OnProgress | None, cancel: threading.Event | None) -> None:
        self.run_id: int | None = None
        self._on_progress = on_progress
        self._cancel = cancel
        self._began = self._trial_began = time.monotonic()
        self._told_at = self._next_result_at = 0.0
        self._label = self._message = ""
        self._done = 0
        self._cells_left: list[str] = []  # one for each trial, the running one first
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._part = 0.0

    def plan(self, done: int, cells_left: list[str]) -> None:
        self._done, self._cells_left = done, cells_left

    def say(self, message: str) -> None:
        """Raises Cancelled, as `watch` does."""
        if self._cancel and self._cancel.is_set():
            raise Cancelled
        if message != self._message or time.monotonic() - self._told_at > _INTERVAL_S:
            self._message = message
            self._tell()

    def begin_trial(self, label: str) -> None:
        self._label, self._trial_began = label, time.monotonic()
        self.watch(0.0)

    def watch(self, part: float) -> None:
        self._part = part
        self.say(self._label)

    def end_trial(self, result: Callable[[], RunResult]) -> None:
        now = time.monotonic()
        self._seconds[self._cells_left.pop(0)].append(now - self._trial_began)
        self._done, self._part, self._trial_began = self._done + 1, 0.0, now
        if self._on_progress and self._cells_left and now >= self._next_result_at:
            self._tell(result())
            self._next_result_at = now + (time.monotonic() - now) * _RESULT_SPACING

    def finish(self, result: RunResult) -> None:
        self._message = result.status.capitalize()
        self._tell(result)

    def _tell(self, result: RunResult | None = None) -> None:
        self._told_at = now = time.monotonic()
        if self._on_progress:
            total = self._done + len(self._cells_left)
            progress = Progress(
                run_id=self.run_id,
                message=self._message,
                trials_done=self._done,
                trials_total=total,
                fraction=(self._done + self._part) / total if total else 0.0,
                elapsed_s=now - self._began,
                remaining_s=self._remaining_s(now - self._trial_began),
                result=result,
            )
            self._on_progress(progress)

    def _remaining_s(self, running_s: float) -> float | None:
        """A cell is expected to take what it took before, and a new one what the others took."""
        means = {cell: fmean(seconds) for cell, seconds in self._seconds.items()}
        if not means and self._part < 0.1:
            return None
        usual = fmean(means.values()) if means else running_s / self._part
        expected = [means.get(cell, usual) for cell in self._cells_left]
        return sum(expected) - min(running_s, expected[0]) if expected else 0.0
