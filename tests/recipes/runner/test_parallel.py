import itertools
import multiprocessing
import os
import signal
import time

import pytest

from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.options import EngineOptions
from recipes.kinds.recipe import resume_run, run_recipe
from recipes.runner import parallel
from recipes.runner.parallel import parallel_map
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.testbed import RunConfig
from storage.history import History
from tests.recipes.shortcuts import COST, closed, rate, recipe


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


SIX_TRIALS = recipe(
    rate(20, 30, prompt=900, output=12, name="rate"),
    closed(300, 40, 8, name="closed"),
    arms={"a": {}, "b": {"chunk": 256}, "c": {"prefill_compute_share": 0.3}},
)


def stored(history, run_id):
    """Each trial's outputs and events, less the one field that is wall-clock time."""
    found = []
    for trial in history.trials.of(run_id):
        events = list(history.events.scan(*trial.ranges))
        for step in (event for event in events if hasattr(event, "schedule_ms")):
            step.schedule_ms = 0.0
        metrics = trial.metrics | {"schedule_p99_ms": None}
        found.append((trial.cell, trial.arm, trial.output_hash, metrics, events))
    return found


def test_simulated_trials_side_by_side_store_what_they_would_in_turn(tmp_path, monkeypatch):
    workers = []
    config = RunConfig(simulate=COST, engine=EngineOptions(served_model_name="mine"))

    def run():
        progress = ProgressReporter(
            lambda _: workers.append(len(multiprocessing.active_children()))
        )
        return run_recipe(SIX_TRIALS, history, config, progress).run_id

    with History(tmp_path / "history.db") as history:
        together = stored(history, run())
        assert max(workers) == 3
        workers.clear()
        monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
        assert (stored(history, run()), max(workers)) == (together, 0)
        assert (len(together), history.runs.get(1).model) == (6, "mine")


def test_a_run_that_is_cancelled_among_its_workers_can_be_resumed(tmp_path):
    def cancel_after_two(progress):
        reporter.cancelled = progress.trials_done >= 2

    reporter, config = ProgressReporter(cancel_after_two), RunConfig(simulate=COST)
    with History(tmp_path / "history.db") as history:
        result = run_recipe(SIX_TRIALS, history, config, reporter)
        assert (result.status, len(result.trials)) == ("interrupted", 2)
        assert not multiprocessing.active_children()
        assert len(resume_run(result.run_id, history, config).trials) == 6


def test_a_worker_does_not_keep_its_parents_run_alive(tmp_path):
    history = History(tmp_path / "history.db")
    run_id = history.runs.create("recipe", "doomed")
    results = parallel_map(lambda _: time.sleep(0.05), range(3))
    list(itertools.islice(results, 3))  # so each of the three has started, and none has ended
    history.close()
    with History(tmp_path / "history.db") as later:
        assert later.runs.get(run_id).state == "interrupted"
    assert len(multiprocessing.active_children()) == 3
    results.close()
