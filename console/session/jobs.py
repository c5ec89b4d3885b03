"""Recipes, tuning and demo traffic run as child processes, so load never shares our event loop."""

import os
import runpy
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from console.session.settings import PREFIX, Settings
from engine_bridge.support.children import read_config, spawn, when_parent_leaves

STOP_SECONDS = 60  # a cancelled run first puts the engine's policy back


class _Orders(msgspec.Struct):
    module: str
    arguments: list[str]
    environment: dict[str, str]


class Job:
    """Runs `python -m module arguments`. It is interrupted, as by Ctrl-C, when the console ends."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        settings: Settings,
        on_line: Callable[[bytes], object] = lambda line: None,
    ) -> None:
        """`on_line` gets each line of its standard output, in a thread."""
        self.cancelled = False
        self.exit_code: int | None = None  # set once all of its output is in
        self._on_line = on_line
        self._notes: deque[str] = deque(maxlen=8)
        keys = {"API_KEY": settings.api_key, "ADMIN_KEY": settings.admin_key}
        environment = {PREFIX + name: key for name, key in keys.items() if key}
        self._child = spawn(
            "console.session.jobs", _Orders(module, list(arguments), environment), capture=True
        )
        self._reader = threading.Thread(target=self._read, name="job", daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self.exit_code is None

    @property
    def complaint(self) -> str:
        """The last that it wrote to standard error."""
        notes = "\n".join(self._notes)
        return notes.rpartition("stepdeck: ")[2] or f"it ended with code {self.exit_code}"

    def wait(self) -> int | None:
        self._reader.join()
        return self.exit_code

    def cancel(self) -> None:
        self.cancelled = True
        self._hang_up()

    def stop(self) -> None:
        self.cancel()
        try:
            self._child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
        self._reader.join(1)

    def _hang_up(self) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.close()

    def _read(self) -> None:
        assert self._child.stdout
        notes = threading.Thread(target=self._read_notes, daemon=True)
        notes.start()
        with self._child.stdout as lines:
            for line in lines:
                self._on_line(line)
        notes.join()
        self._hang_up()
        self.exit_code = self._child.wait()

    def _read_notes(self) -> None:
        assert self._child.stderr
        with self._child.stderr as lines:
            for line in lines:
                self._notes.append(line.decode(errors="replace").rstrip())


def _obey() -> None:
    orders = read_config(_Orders)
    os.environ.update(orders.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    when_parent_leaves(lambda: os.kill(os.getpid(), signal.SIGINT))
    sys.argv[1:] = orders.arguments
    runpy.run_module(orders.module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _obey()
