"""One stream of progress over a tune's stages, and the place where a cancelled one stops."""

import threading
import time
from collections.abc import Callable

from recipes.results.runs import Progress
from recipes.results.tuning import TuneProgress, Tuning

OnTuneProgress = Callable[[TuneProgress], None]

# Each stage's part of the bar. The A/B run takes most of the time.
ENGINE, CALIBRATION, SEARCH, CAPACITY, PROOF = (
    (0, 0.03),
    (0.03, 0.2),
    (0.2, 0.32),
    (0.32, 0.4),
    (0.4, 1),
)
_INTERVAL_S = 0.5

Stage = tuple[float, float]


class Stages:
    def __init__(self, on_progress: OnTuneProgress | None, cancel: threading.Event | None) -> None:
        self.cancel = cancel
        self._on_progress = on_progress
        self._began = time.monotonic()
        self._told_at = 0.0
        self._topic = ""
        self._fraction = 0.0

    def stop_if_cancelled(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise KeyboardInterrupt

    def say(self, stage: Stage, topic: str, part: float = 0.0, detail: str = "") -> None:
        self.stop_if_cancelled()
        if topic != self._topic or time.monotonic() - self._told_at > _INTERVAL_S:
            self._topic = topic
            self._tell(f"{topic} ({detail})" if detail else topic, _within(stage, part))

    def relay(self, stage: Stage, label: str) -> Callable[[Progress], None]:
        """Passes on the progress of a run that is a whole stage."""

        def tell(inner: Progress) -> None:
            self._tell(
                f"{label}: {inner.message}", _within(stage, inner.fraction), inner, stage is PROOF
            )

        return tell

    def finish(self, tuning: Tuning) -> None:
        if self._on_progress:
            last = self._progress("Finished", 1.0)
            last.run_id, last.remaining_s, last.tuning = tuning.run_id, 0.0, tuning
            self._on_progress(last)

    def _tell(
        self, message: str, fraction: float, run: Progress | None = None, is_last: bool = False
    ) -> None:
        self._told_at = time.monotonic()
        if self._on_progress:
            self._fraction = max(self._fraction, fraction)
            progress = self._progress(message, self._fraction)
            if run:
                progress.run_id = run.run_id
                progress.trials_done, progress.trials_total = run.trials_done, run.trials_total
                progress.remaining_s = run.remaining_s if is_last else None
            self._on_progress(progress)

    def _progress(self, message: str, fraction: float) -> TuneProgress:
        return TuneProgress(
            run_id=None,
            message=message,
            trials_done=0,
            trials_total=0,
            fraction=fraction,
            elapsed_s=time.monotonic() - self._began,
            remaining_s=None,
        )


def _within(stage: Stage, part: float) -> float:
    return stage[0] + (stage[1] - stage[0]) * min(part, 1.0)
