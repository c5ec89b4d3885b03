import pytest

from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.scheduler import Scheduler
from engine_bridge.step.executor import StepOutOfMemory
from tests.engine_bridge.ledger import LAYOUTS, LedgerExecutor, expected_output
from tests.engine_bridge.simulated import Bench


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("call", ["forward", "collect"])
@pytest.mark.parametrize(
    ("error", "outcome"), [(StepOutOfMemory("no room"), "oom"), (ValueError("no room"), "failed")]
)
def test_a_failed_step_fails_its_requests_and_no_others(overlap, call, error, outcome):
    bench = Bench(
        executor=lambda clock: LedgerExecutor(LAYOUTS["full"], 50, clock),
        max_num_seqs=1,
        chunk=16,
        overlap=overlap,
    )
    executor, prompt = bench.executor, list(range(100))
    executor.checking = True
    lost, spared = bench.send(prompt, 5), bench.send(prompt, 5)
    bench.run(2)

    def refuse(plan):
        del executor.forward
        raise error

    if call == "forward":
        executor.forward = refuse
    else:
        executor.fail_next = error
    bench.run()
    assert bench.endings[lost].outcome == outcome
    assert "no room" in bench.endings[lost].error
    assert bench.outputs == {spared: expected_output(prompt, 5)}
    assert bench.endings[spared].cached_tokens == 32  # what the failed steps wrote is not offered
    assert (executor.faults, bench.engine.status().kv_used_blocks) == ([], 0)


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
def test_a_scheduler_that_raises_loses_only_the_seated(overlap):
    bench = Bench(scheduler_cls=f"{__name__}:BreaksOnLongPrompts", max_num_seqs=2, overlap=overlap)
    bench.start_decodes(1)
    bench.send(600), bench.send(10, 3)
    bench.run()
    assert [ending.outcome for ending in bench.endings.values()] == ["failed", "failed", "length"]
    assert "ZeroDivisionError" in bench.endings["r1"].error


@pytest.mark.parametrize("name", ["RefusesAll", "PlansNothing"])
def test_a_useless_scheduler_hangs_nobody(name):
    bench = Bench(scheduler_cls=f"{__name__}:{name}")
    bench.send(10), bench.send(10)
    bench.run(5)
    assert [ending.outcome for ending in bench.endings.values()] == ["failed"] * 2
    assert bench.engine.idle


def test_cadence_needs_the_step_counter():
    with pytest.raises(BadInput, match=r"step_counter.*Counterless"):
        Bench(scheduler_cls=f"{__name__}:Counterless", prefill_schedule_interval=2)
    bench = Bench(scheduler_cls=f"{__name__}:Counterless")
    bench.send(10, 3)
    assert len(bench.run()) == 3
    with pytest.raises(BadInput, match="step_counter"):
        bench.engine.switch(Policy(prefill_schedule_interval=2), 1)


@pytest.mark.parametrize(
    ("name", "cause"), [("no_such:Thing", "cannot be imported"), ("json:loads", "not a subclass")]
)
def test_a_wrong_scheduler_class_is_named(name, cause):
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        Bench(scheduler_cls=name)


def test_a_refused_switch_changes_nothing():
    bench = Bench()
    with pytest.raises(BadInput, match="largest that fits is 4096"):
        bench.engine.switch(Policy(max_num_seqs=5000), 1)
    with pytest.raises(BadInput, match="did you mean 'paced'"):
        bench.engine.switch(Policy(decode_priority="pace"), 1)
    bench.send(10)
    with pytest.raises(Busy, match="1 waiting"):
        bench.engine.switch(Policy(chunk=8), 1)
    assert (bench.engine.policy, bench.engine.policy_version) == (Policy(), 0)
