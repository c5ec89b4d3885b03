"""Simulated trials on all cores.

Workers are forked, so they start in milliseconds and hold the loaded traces and plug-ins already.
The standard pools would not do: neither can both stop a running job and notice a killed worker.
"""

import gc
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

from engine_bridge.protocol.errors import Unavailable
from engine_bridge.sizing.host import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")

_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)
_WAIT_S = 0.1
_AHEAD = 2  # results that may wait for their turn, for each worker


def in_worker() -> bool:
    return multiprocessing.parent_process() is not None


def parallel_map(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    while_waiting: Callable[[], object] = lambda: None,
    most_workers: int | None = None,
) -> Generator[Result, None, None]:
    """Each job's result, in order. A lone job, and any on a lone core, runs in this process.

    Only results and errors are pickled. `work` must not use the history, and what it changes may be
    lost. The workers end when the iterator is closed or `while_waiting` raises.
    """
    count = min(len(jobs), usable_cores(), most_workers or len(jobs))
    if count < 2 or in_worker():
        for job in jobs:
            while_waiting()
            yield work(job)
        return
    with ExitStack() as stack:
        idle: list[Connection] = []
        for _ in range(count):
            idle.append(_fork(lambda place: work(jobs[place]), idle, stack))
        busy: dict[Connection, int] = {}
        done: dict[int, tuple[Result, Exception | None]] = {}
        begun = 0
        for turn in range(len(jobs)):
            while True:
                while idle and begun < len(jobs) and len(done) < _AHEAD * count:
                    busy[worker := idle.pop()] = begun
                    worker.send(begun)
                    begun += 1
                while_waiting()
                if turn in done:
                    break
                for worker in cast(list[Connection], wait(list(busy), _WAIT_S)):
                    done[busy.pop(worker)] = _receive(worker)
                    idle.append(worker)
            result, error = done.pop(turn)
            if error:
                raise error
            yield result


def _fork(work: Callable[[int], object], others: list[Connection], stack: ExitStack) -> Connection:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, theirs, [ours, *others]), daemon=True)
    # A worker inherits the blocked signals, so that Ctrl-C is the parent's alone to act on.
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINAL_SIGNALS)
    try:
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    theirs.close()
    return stack.enter_context(ours)


def _serve(work: Callable[[int], object], parent: Connection, inherited: list[Connection]) -> None:
    for end in inherited:  # or the pipe would stay open after the parent's death
        end.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # a collection would copy every inherited page
    with suppress(EOFError, ConnectionError):
        while True:
            place = parent.recv()
            try:
                answer: tuple[object, Exception | None] = work(place), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = None, error
            sys.stdout.flush()  # what a plug-in printed, since a worker ends by being killed
            parent.send(answer)
            del answer


def _receive(worker: Connection) -> Any:
    try:
        return worker.recv()
    except (EOFError, OSError):
        raise Unavailable("a simulation's process died; the machine may be out of memory") from None
