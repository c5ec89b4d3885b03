"""Times a command, a console's screens and the control routes."""

import os
import pty
import resource
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
import psutil

from benchmarks.console.terminal import Terminal
from console.widgets.bars import OF_ONE_SERVER, TABS

PROGRESS_BY_S = 2.0
_IDLE_SHARE, _LOOK_S, _LONGEST_S = 0.15, 0.2, 120
_ROUTE_CALLS = 20
_ROUTES = (
    ("GET", "/health", None),
    ("GET", "/metrics", None),
    ("GET", "/status", None),
    ("GET", "/telemetry", None),
    ("GET", "/policy", None),
    ("POST", "/policy?live=true", {"chunk": 256}),
    ("GET", "/prefill_fairness", None),
    ("POST", "/prefill_fairness?live=true", {"prefill_compute_share": 0.5}),
    ("POST", "/reset_prefix_cache", None),
    ("POST", "/lease", {"holder": "benchmark", "ttl_s": 10}),
    ("DELETE", "/lease?holder=benchmark", None),
)


class Timed(NamedTuple):
    seconds: float  # of CPU time, but for a route
    silent: bool = False  # it worked for over PROGRESS_BY_S before its terminal showed anything


def command(*words: object) -> Timed:
    """With stderr on a terminal, where progress goes. Its child processes count too."""
    ours, theirs = pty.openpty()
    before = _children_cpu_s()
    process = psutil.Popen(
        [sys.executable, "-P", "-m", "console", *map(str, words)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "HF_HUB_OFFLINE": "1"},
    )
    os.close(theirs)
    select.select([ours], [], [])
    unseen_s, said = _cpu_s(process), b""
    with suppress(OSError):  # as the other end closes
        while data := os.read(ours, 2**16):
            said += data
    os.close(ours)
    if process.wait() not in (0, 1, 3) or b"Traceback" in said:  # 1 and 3 are verdicts
        raise RuntimeError(f"stepdeck {words} failed: {said.decode()[-2000:]}")
    return Timed(_children_cpu_s() - before, unseen_s > PROGRESS_BY_S)


def screens(db: Path, at: str | None) -> Iterator[tuple[str, Timed]]:
    """A paused replay's work from its start, and from each tab's key, until it is idle again."""
    with Terminal("replay", "1", *(["--at", at] if at else []), "--db", db) as terminal:
        process = psutil.Process(terminal.process.pid)
        terminal.wait_for("1 ?(Live|Servers)")
        time.sleep(1.5)  # the other tabs are built out of sight by then
        yield "`replay`, until every tab is ready", Timed(done := _until_idle(process))
        # On a fleet, the tabs of one server enter it, so they come last.
        for name in [*(tab for tab in reversed(TABS) if tab not in OF_ONE_SERVER), *OF_ONE_SERVER]:
            terminal.press(str(list(TABS).index(name) + 1))
            before, done = done, _until_idle(process)
            yield f"console: {TABS[name]}", Timed(done - before)


def routes(url: str) -> Iterator[tuple[str, float]]:
    """The median wait for each reply, in seconds."""
    with httpx.Client(base_url=url) as client:
        for method, path, body in _ROUTES:
            replies = (client.request(method, path, json=body) for _ in range(_ROUTE_CALLS))
            waits = [reply.raise_for_status().elapsed.total_seconds() for reply in replies]
            yield f"`{method} {path.partition('?')[0]}`", median(waits)


def _until_idle(process: psutil.Process) -> float:
    """Its CPU seconds so far, once it has stopped working."""
    deadline, used = time.monotonic() + _LONGEST_S, _cpu_s(process)
    while time.monotonic() < deadline:
        time.sleep(_LOOK_S)
        before, used = used, _cpu_s(process)
        if used - before < _IDLE_SHARE * _LOOK_S and not _wants_a_core(process):
            return used
    raise TimeoutError("the console never came to rest")


def _wants_a_core(process: psutil.Process) -> bool:
    """On a loaded machine, a process that gets little CPU time may yet have work."""
    with suppress(psutil.NoSuchProcess):  # a thread has just ended
        threads = (psutil.Process(thread.id) for thread in process.threads())
        return any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
    return True


def _cpu_s(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
