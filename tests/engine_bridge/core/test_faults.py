import pytest

from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.scheduler import Scheduler
from engine_bridge.step.executor import StepOutOfMemory
from tests.engine_bridge.ledger import LAYOUTS, LedgerExecutor, expected_output
from tests.engine_bridge.simulated import SimulatedEngine


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("call", ["forward", "collect"])
@pytest.mark.parametrize(
    ("error", "outcome"), [(StepOutOfMemory("no room"), "oom"), (ValueError("no room"), "failed")]
)
def test_a_failed_step_fails_its_requests_and_no_others(overlap, call, error, outcome):
    sim = SimulatedEngine(
        executor=lambda clock: LedgerExecutor(LAYOUTS["full"], 50, clock),
        max_num_seqs=1,
        chunk=16,
        overlap=overlap,
    )
    executor, prompt = sim.executor, list(range(100))
    executor.checking = True
    lost, spared = sim.send(prompt, 5), sim.send(prompt, 5)
    sim.run(2)

    def refuse(plan):
        del executor.forward
        raise error

    if call == "forward":
        executor.forward = refuse
    else:
        executor.fail_next = error
    sim.run()
    assert sim.endings[lost].outcome == outcome
    assert "no room" in sim.endings[lost].error
    (recorded,) = filter(None, (event.error for event in sim.request_events))
    assert recorded in ("out of memory: no room", "the step failed: ValueError")
    assert sim.outputs == {spared: expected_output(prompt, 5)}
    assert sim.endings[spared].cached_tokens == 32  # what the failed steps wrote is not offered
    assert (executor.faults, sim.engine.status().kv_used_blocks) == ([], 0)


class BreaksOnLongPrompts(Scheduler):
    def schedule(self, now):
        step = super().schedule(now)
        if step and step.prefill_tokens > 500:
            raise ZeroDivisionError
        return step


class RefusesAll(Scheduler):
    def add(self, request):
        raise KeyError("full")


class PlansNothing(Scheduler):
    def schedule(self, now):
        return None


class Counterless(Scheduler):
    step_counter = None


@pytest.mark.parametrize("overlap", [False, True])
def test_a_scheduler_that_raises_loses_only_the_running(overlap):
    sim = SimulatedEngine(
        scheduler_cls=f"{__name__}:BreaksOnLongPrompts", max_num_seqs=2, overlap=overlap
    )
    sim.start_decodes(1)
    sim.send(600), sim.send(10, 3)
    sim.run()
    assert [ending.outcome for ending in sim.endings.values()] == ["failed", "failed", "length"]
    assert "ZeroDivisionError" in sim.endings["r1"].error


@pytest.mark.parametrize("name", ["RefusesAll", "PlansNothing"])
def test_a_useless_scheduler_hangs_nobody(name):
    sim = SimulatedEngine(scheduler_cls=f"{__name__}:{name}")
    sim.send(10), sim.send(10)
    sim.run(5)
    assert [ending.outcome for ending in sim.endings.values()] == ["failed"] * 2
    assert sim.engine.idle


def test_cadence_needs_the_step_counter():
    with pytest.raises(BadInput, match=r"step_counter.*Counterless"):
        SimulatedEngine(scheduler_cls=f"{__name__}:Counterless", prefill_schedule_interval=2)
    sim = SimulatedEngine(scheduler_cls=f"{__name__}:Counterless")
    sim.send(10, 3)
    assert len(sim.run()) == 3
    with pytest.raises(BadInput, match="step_counter"):
        sim.engine.switch(Policy(prefill_schedule_interval=2), 1)


@pytest.mark.parametrize(
    ("name", "cause"), [("no_such:Thing", "cannot be imported"), ("json:loads", "not a subclass")]
)
def test_a_wrong_scheduler_class_is_named(name, cause):
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        SimulatedEngine(scheduler_cls=name)


def test_a_refused_switch_changes_nothing():
    sim = SimulatedEngine()
    with pytest.raises(BadInput, match="largest that fits is 4096"):
        sim.engine.switch(Policy(max_num_seqs=5000), 1)
    with pytest.raises(BadInput, match="did you mean 'paced'"):
        sim.engine.switch(Policy(decode_priority="pace"), 1)
    sim.send(10)
    with pytest.raises(Busy, match="1 waiting"):
        sim.engine.switch(Policy(chunk=8), 1)
    assert (sim.engine.policy, sim.engine.policy_version) == (Policy(), 0)
