"""The stepdeck program in a real pseudo-terminal, with an emulator that reads its screen."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Self

import pyte

KEYS = {
    "enter": "\r",
    "backspace": "\x7f",
    "escape": "\x1b",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
}


class Terminal:
    def __init__(self, *arguments: object, size: tuple[int, int] = (80, 24), **env: str) -> None:
        self.screen = pyte.Screen(*size)
        self.output = bytearray()  # all that the emulator has read
        self._stream = pyte.ByteStream(self.screen)
        self._unread: deque[tuple[float, bytes]] = deque()
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")
        }
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "console", *map(str, arguments)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=inherited | {"TERM": "xterm-256color", "COLORTERM": "truecolor"} | env,
            process_group=0,
        )
        os.close(slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait(90)
        self._reader.join()
        os.close(self._master)

    @property
    def text(self) -> str:
        """The screen now."""
        while self._unread:
            self._emulate()
        return "\n".join(self.screen.display)

    def press(self, key: str) -> float:
        """A key by name, or text to type. Returns when it was sent."""
        sent = time.perf_counter()
        os.write(self._master, KEYS.get(key, key).encode())
        return sent

    def wait_for(self, pattern: str, seconds: float = 120) -> float:
        """Returns when the output came that put `pattern` on the screen."""
        deadline, came = time.monotonic() + seconds, time.perf_counter()
        while not re.search(pattern, "\n".join(self.screen.display)):
            while not self._unread:
                if time.monotonic() > deadline or not (self._reader.is_alive() or self._unread):
                    raise TimeoutError(f"{pattern!r} never showed:\n{self.text}")
                time.sleep(0.02)
            came = self._emulate()
        return came

    def _emulate(self) -> float:
        came, data = self._unread.popleft()
        self.output += data
        self._stream.feed(data)
        return came

    def _read(self) -> None:
        with suppress(OSError):  # as the other end closes
            while data := os.read(self._master, 2**16):
                self._unread.append((time.perf_counter(), data))
