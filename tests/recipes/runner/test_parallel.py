import multiprocessing
import os
import signal
import time

import pytest

from engine_bridge.protocol.errors import BadInput, Unavailable
from recipes.runner import parallel
from recipes.runner.parallel import parallel_map
from recipes.runner.progress import Cancelled


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 3)
    yield
    assert not multiprocessing.active_children()


def test_results_come_in_order_from_other_processes():
    def work(job):
        time.sleep(0.05 * (job == 0))
        return job * job, os.getpid()

    squares, pids = zip(*parallel_map(work, range(20)), strict=True)
    assert squares == tuple(job * job for job in range(20))
    assert len(set(pids) - {os.getpid()}) == 3


def refuse(job):
    raise BadInput(f"job {job} is wrong")


def cancel():
    raise Cancelled


ENDS = {
    "a job's error": (refuse, lambda: None, BadInput),
    "a killed worker": (lambda _: os.kill(os.getpid(), signal.SIGKILL), lambda: None, Unavailable),
    "a cancellation": (lambda _: time.sleep(600), cancel, Cancelled),
}


@pytest.mark.parametrize(("work", "while_waiting", "error"), ENDS.values(), ids=ENDS)
def test_every_worker_ends_with(work, while_waiting, error):
    with pytest.raises(error):
        list(parallel_map(work, range(5), while_waiting))
