"""Starts grammar workers: the only processes in which llguidance reads what a client sent.

llguidance is native code that recurses and allocates as a grammar dictates, so a thread of ours
could neither survive it nor stop it. A fork server makes a fresh worker in a millisecond or two.
"""

import heapq
import itertools
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from engine_bridge.native.grammar.jobs import (
    Checked,
    CheckGrammar,
    Compiled,
    CompileGrammar,
    ForkServerConfig,
    GrammarJob,
    Refused,
)
from engine_bridge.support.children import spawn

# CPU time. A job that outlasts the first starts again among the slow ones, which run one at a
# time, so that they never hold up the usual ones.
QUICK_SECONDS = 1.0
SLOW_SECONDS = 20.0
WORKER_BYTES = 2**30

_QUICK_JOBS = 3
_STUCK_SECONDS = 300  # on the wall clock, for a worker that uses no CPU
_TOO_COSTLY = (
    f"it is nested too deeply, or needs over {SLOW_SECONDS:g} s or {WORKER_BYTES >> 30} GiB"
)


class Done(NamedTuple):
    result: Checked | Compiled | Refused
    link: Connection | None = None  # to the worker that holds a compiled grammar


class Workers:
    """Runs each job in a worker of its own, the shortest first. `before_job` may block."""

    def __init__(
        self, config: ForkServerConfig, before_job: Callable[[], object] = lambda: None
    ) -> None:
        self._config = config
        self._before_job = before_job
        self._quick = ThreadPoolExecutor(_QUICK_JOBS, "grammars")
        self._slow = ThreadPoolExecutor(1, "slow grammars")
        self._waiting: list[tuple[int, int, CheckGrammar | CompileGrammar, Future[Done]]] = []
        self._numbers = itertools.count()
        self._queue_lock, self._fork_lock = threading.Lock(), threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None

    def start_server(self) -> None:
        """Start the fork server, unless it runs. It ends when our end of its socket closes."""
        if self._server and self._server.poll() is None:
            return
        self._control, theirs = socket.socketpair()
        with theirs:
            config = replace(self._config, fd=theirs.fileno())
            self._server = spawn(f"{__package__}.worker", config, fds=[config.fd])
        assert self._server.stdin
        self._server.stdin.close()

    def submit(self, work: CheckGrammar | CompileGrammar, size: int) -> Future[Done]:
        done: Future[Done] = Future()
        with self._queue_lock:
            heapq.heappush(self._waiting, (size, next(self._numbers), work, done))
        self._quick.submit(self._run_shortest)
        return done

    def _run_shortest(self) -> None:
        self._before_job()
        with self._queue_lock:
            *_, work, done = heapq.heappop(self._waiting)
        if done.set_running_or_notify_cancel():
            self._run(GrammarJob(work, QUICK_SECONDS), done)

    def _run(self, job: GrammarJob, done: Future[Done]) -> None:
        began = time.monotonic()
        try:
            outcome = self._in_worker(job)
        except Exception as error:  # no process or file could be had
            done.set_exception(error)
            return
        if outcome is None and job.cpu_seconds < min(SLOW_SECONDS, time.monotonic() - began):
            self._slow.submit(self._run, GrammarJob(job.work, SLOW_SECONDS), done)
        else:
            done.set_result(outcome or Done(Refused(_TOO_COSTLY)))

    def _in_worker(self, job: GrammarJob) -> Done | None:
        """None if the worker died of the job."""
        ours, theirs = socket.socketpair()
        link = Connection(ours.detach())
        with theirs, self._fork_lock:
            self.start_server()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        try:
            link.send_bytes(msgpack.encode(job))
            if not link.poll(_STUCK_SECONDS):
                raise TimeoutError
            result = msgpack.decode(link.recv_bytes(), type=Checked | Compiled | Refused)
        except (EOFError, OSError):
            link.close()
            return None
        if isinstance(result, Compiled):
            return Done(result, link)
        link.close()
        return Done(result)
