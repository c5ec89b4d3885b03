"""How stepdeck's processes start one another.

A child reads its config from standard input, so keys never show in a process list, and it ends
when that pipe closes, so it never outlives its parent. SIGHUP is the parent's to act on.
"""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from engine_bridge.protocol.validation import from_wire, to_wire

T = TypeVar("T")

# After an engine's last request, its routes stay up this long for the parent to read the events.
LINGER_SECONDS = 30
_LINES_KEPT = 8
_LAST_OUTPUT_S = 1.0  # a grandchild may hold the pipes open after the child has ended


def spawn(
    module: str, config: msgspec.Struct, *, capture: bool = False, fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run `module`. Unless its output is captured, all of it goes to our standard error."""
    # -P keeps the working folder off the child's path, and with it a checkout run in place.
    root = str(Path(__file__).parents[2])
    start = (
        "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN); "
        "import runpy, sys; sys.path.append(sys.argv[2]); "
        "runpy.run_module(sys.argv[1], run_name='__main__')"
    )
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", start, module, root],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if capture else 2,
        stderr=subprocess.PIPE if capture else None,
        pass_fds=fds,
        process_group=0,
    )
    assert child.stdin
    child.stdin.write(msgspec.json.encode(config, enc_hook=to_wire) + b"\n")
    child.stdin.flush()
    return child


class Child:
    """A child process whose output is read in threads, so that it never blocks on a pipe.

    `on_line` gets each line of its standard output and `on_log` each of its standard error.
    `on_exit` is called once all of both are in.
    """

    def __init__(
        self,
        module: str,
        config: msgspec.Struct,
        on_line: Callable[[bytes], object],
        on_log: Callable[[str], object] | None = None,
        on_exit: Callable[["Child"], object] | None = None,
    ) -> None:
        self.exit_code: int | None = None
        self.last_lines: deque[str] = deque(maxlen=_LINES_KEPT)  # of its standard error
        self._process = spawn(module, config, capture=True)
        self.pid = self._process.pid
        self._reader = threading.Thread(
            target=self._read, args=(on_line, on_log, on_exit), name=module, daemon=True
        )
        self._reader.start()

    @property
    def how_it_ended(self) -> str:
        code = self.exit_code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def signal(self, number: int) -> None:
        self._process.send_signal(number)
        self._process.send_signal(signal.SIGCONT)  # a stopped process acts on no signal

    def kill(self) -> None:
        """Kill the child and all below it, which a child that hangs would not end."""
        import psutil  # slow to import, and seldom needed

        with suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
        self._process.kill()

    def hang_up(self) -> None:
        """Close the child's standard input, which ends it as the parent's death would."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def wait(self) -> int | None:
        self._reader.join()
        return self.exit_code

    def stop(self, patience_s: float) -> None:
        """Hang up, and kill the child if it has not ended in that time."""
        self.hang_up()
        self._process.send_signal(signal.SIGCONT)
        try:
            self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            self.kill()
            self._process.wait()
        self._reader.join(2 * _LAST_OUTPUT_S)

    def _read(
        self,
        on_line: Callable[[bytes], object],
        on_log: Callable[[str], object] | None,
        on_exit: Callable[["Child"], object] | None,
    ) -> None:
        assert self._process.stdout
        log_reader = threading.Thread(target=self._read_log, args=[on_log], daemon=True)
        log_reader.start()
        with self._process.stdout as lines:
            for line in lines:
                on_line(line)
        code = self._process.wait()
        log_reader.join(_LAST_OUTPUT_S)
        self.hang_up()
        self.exit_code = code
        if on_exit:
            on_exit(self)

    def _read_log(self, on_log: Callable[[str], object] | None) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for raw in lines:
                self.last_lines.append(line := raw.decode(errors="replace").rstrip())
                if on_log:
                    with suppress(OSError):  # a closed terminal must not stop the reading
                        on_log(line)


def read_config(kind: type[T]) -> T:
    if not (line := sys.stdin.buffer.readline()):
        sys.exit(1)
    return msgspec.json.decode(line, type=kind, dec_hook=from_wire)


def notifier() -> Callable[[msgspec.Struct], None]:
    """Gives a call that sends the parent a line. Other output goes to standard error."""
    pipe = os.dup(1)
    os.dup2(2, 1)

    def notify(message: msgspec.Struct) -> None:
        with suppress(BrokenPipeError):  # the parent died
            os.write(pipe, msgspec.json.encode(message) + b"\n")

    return notify


def when_parent_leaves(act: Callable[[], object]) -> None:
    """Call `act`, in a thread, once the parent closes our standard input or dies."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        act()

    threading.Thread(target=watch, name="parent", daemon=True).start()
