"""A switchback in virtual time, by which the method is checked against a known truth."""

from engine_bridge.protocol.policy import Policy
from recipes.judge.slices import Slice
from recipes.judge.switchback import switchback_result
from recipes.kinds.switchback.turns import BusyEngine, PolicyAlternator, Reading
from recipes.load.targets.virtual import VirtualTarget
from recipes.load.workloads.load import Load
from recipes.results.runs import RunResult
from recipes.results.switchback import CELL, Switchback
from recipes.runner.virtual_testbed import VirtualTestbed

_READING_S = 1.0


class SimulatedBusyEngine:
    """Simulated engines that serve `load`, on a clock that starts with it."""

    def __init__(self, testbed: VirtualTestbed, load: Load, policy: Policy) -> None:
        replicas = testbed.replicas(policy)
        self._engines = [replica.engine for replica in replicas]
        self._target = VirtualTarget(replicas, load.workload(), load.cell.timeout_s)
        self._now = self._origin = max(replica.clock.now for replica in replicas)

    def switch(self, policy: Policy) -> None:
        for engine in self._engines:
            engine.switch(policy, engine.policy_version + 1, live=True)

    def read(self, until: float) -> Reading:
        self._now = max(self._now, min(until, self._now + _READING_S))
        events = self._target.run(lambda _: None, until=self._now - self._origin)
        return Reading(self._now, events, all(engine.idle for engine in self._engines))


def simulate_switchback(plan: Switchback, found: Policy, engine: BusyEngine) -> RunResult:
    slices: list[Slice] = []
    turns = PolicyAlternator(plan, found, engine, slices.append)
    plan.checks = turns.take()
    engine.switch(found)
    turns.await_first_tokens()
    turns.close()
    trials = [each.trial(CELL, plan.seed) for each in slices]
    return switchback_result(plan, trials)
