"""Clocks that read seconds from zero, and can be waited on."""

import time
from typing import Protocol


class Clock(Protocol):
    def __call__(self) -> float: ...

    def wait_until(self, moment: float) -> None: ...


class VirtualClock:
    """Waiting takes no real time."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now

    def wait_until(self, moment: float) -> None:
        if moment > self.now:
            self.now = moment


class RealClock:
    """Reads zero at `origin`, a value of time.monotonic(), which processes on a machine share."""

    def __init__(self, origin: float | None = None) -> None:
        self.origin = time.monotonic() if origin is None else origin

    def __call__(self) -> float:
        return time.monotonic() - self.origin

    def wait_until(self, moment: float) -> None:
        if (delay := moment - self()) > 0:
            time.sleep(delay)
