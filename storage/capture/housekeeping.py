"""What a recorder deletes as it goes, in a thread of its own so that writing never waits long."""

import threading
from typing import NamedTuple

from engine_bridge.protocol.errors import StepdeckError
from storage.capture.prune import drop_old_recordings, free_pages
from storage.capture.thinning import blocks_to_thin, thin_block
from storage.history import History

EVERY_S = 60.0
_PAUSE_S = 0.02  # between two transactions, for the writer to get its turn


class Keeping(NamedTuple):
    """How long a history keeps what. None is for ever."""

    retention_days: float | None = None
    steps_s: float | None = None


class Housekeeper:
    def __init__(self, history: History, keeping: Keeping) -> None:
        self.problem: str | None = None
        self._history, self._keeping = history, keeping
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="housekeeper", daemon=True)

    def start(self) -> None:
        if any(self._keeping):
            self._thread.start()

    def stop(self) -> None:
        """End with one whole round, so that even the shortest recording does what it was asked."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while True:
            is_last = self._stopping.is_set()
            try:
                self._round()
                self.problem = None
            except Exception as error:
                why = error if isinstance(error, StepdeckError) else repr(error)
                self.problem = f"what is old could not be dropped: {why}"
            if is_last:
                return
            self._stopping.wait(EVERY_S)

    def _round(self) -> None:
        days, steps_s = self._keeping
        if days:
            drop_old_recordings(self._history, days * 86_400)
        if steps_s:
            for boot_id, block in blocks_to_thin(self._history, steps_s):
                thin_block(self._history, boot_id, block)
                self._stopping.wait(_PAUSE_S)
            free_pages(self._history)
