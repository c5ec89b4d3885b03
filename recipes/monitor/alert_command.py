"""Runs `--on-alert`'s command for each alert, one at a time and in a thread of its own."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Full, Queue

from engine_bridge.client.keys import environment_without_keys

TIME_LIMIT_S = 30.0
RETRY_AFTER_S = (1.0, 5.0, 25.0)
_WAITING = 100
_LAST_WAIT_S = 5.0
_ERROR_BYTES = 300


class AlertCommand:
    """The shell runs `command` as it was typed. An alert reaches it only on standard input."""

    def __init__(self, command: str, complain: Callable[[str], object]) -> None:
        self._command = command
        self._complain = complain
        self._queue: Queue[bytes | None] = Queue(_WAITING)
        self._running: subprocess.Popen[bytes] | None = None
        self._abandoned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="on-alert", daemon=True)
        self._thread.start()

    def send(self, message: bytes) -> None:
        try:
            self._queue.put_nowait(message)
        except Full:
            self._complain(f"--on-alert is {_WAITING} alerts behind, so it misses this one")

    def close(self) -> None:
        """Wait a few seconds for the queued alerts, then kill the command."""
        self._closing.set()
        with suppress(Full):
            self._queue.put_nowait(None)
        self._thread.join(_LAST_WAIT_S)
        if self._thread.is_alive():
            self._abandoned = True
            self._kill()
            self._complain("--on-alert was stopped with the recorder, and missed some alerts")

    def _work(self) -> None:
        while (message := self._queue.get()) is not None and not self._abandoned:
            problem = self._try(message)
            for pause_s in RETRY_AFTER_S:  # later alerts wait, so that no end precedes its start
                if not problem or self._abandoned:
                    break
                self._closing.wait(pause_s)
                problem = self._try(message)
            if problem and not self._abandoned:
                tries = 1 + len(RETRY_AFTER_S)
                self._complain(f"--on-alert {problem}; the alert is dropped after {tries} tries")

    def _try(self, message: bytes) -> str | None:
        try:
            return self._run(message)
        except (OSError, ValueError) as error:
            return f"could not start: {error}"

    def _run(self, message: bytes) -> str | None:
        # A file, unlike a pipe, is not held open by what the command leaves in the background.
        with tempfile.TemporaryFile() as errors:
            self._running = process = subprocess.Popen(
                self._command,
                shell=True,
                env=environment_without_keys(),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is not for it, and it cannot take the terminal
            )
            try:
                process.communicate(message + b"\n", TIME_LIMIT_S)
            except subprocess.TimeoutExpired:
                self._kill()
                process.wait()
                return f"took over {TIME_LIMIT_S:g} s, and was killed"
            if not process.returncode:
                return None
            errors.seek(max(errors.seek(0, os.SEEK_END) - _ERROR_BYTES, 0))
            last_lines = errors.read().decode(errors="replace").strip().splitlines()[-1:]
            return ": ".join([f"ended with code {process.returncode}", *last_lines])

    def _kill(self) -> None:
        if self._running and self._running.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._running.pid, signal.SIGKILL)
