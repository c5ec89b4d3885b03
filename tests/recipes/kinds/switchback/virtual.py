"""A switchback in virtual time, by which the method is checked against a known truth."""

import random
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Protocol

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.judge.slices import Slice
from recipes.judge.switchback import switchback_result
from recipes.kinds.switchback.lane import BusyServer, EventsRead
from recipes.kinds.switchback.turns import PolicyAlternator
from recipes.load.targets.virtual import VirtualReplica, VirtualTarget
from recipes.load.workloads.load import Load
from recipes.results.runs import RunResult
from recipes.results.switchback import CELL, Switchback
from recipes.runner.virtual_testbed import VirtualTestbed

_READING_S = 1.0

Balancer = Callable[[Sequence[VirtualReplica]], VirtualReplica]


def round_robin() -> Balancer:
    turns = count()
    return lambda replicas: replicas[next(turns) % len(replicas)]


def at_random() -> Balancer:
    return random.Random(0).choice


def least_loaded() -> Balancer:
    ties = random.Random(0)
    return lambda replicas: min(replicas, key=lambda each: (each.open_requests, ties.random()))


class VirtualFleet(Protocol):
    servers: Mapping[str, BusyServer]

    def wait(self, seconds: float) -> float: ...


class SimulatedServer:
    has_returned = False

    def __init__(self, replicas: Sequence[VirtualReplica]) -> None:
        self.engines = [replica.engine for replica in replicas]
        self.found = self.engines[0].policy
        self.now, self.switches = 0.0, 0
        self.unread: list[AnyEvent] = []

    def switch(self, policy: Policy) -> None:
        self.switches += 1
        for engine in self.engines:
            engine.switch(policy, engine.policy_version + 1, live=True)

    def read(self) -> EventsRead | None:
        events, self.unread = self.unread, []
        return EventsRead(self.now, events, all(each.idle for each in self.engines), self.switches)


class SimulatedFleet:
    """Servers, each a list of replicas, that share `load` through a balancer. By default that is
    the router that replicas have."""

    def __init__(
        self,
        servers: Sequence[Sequence[VirtualReplica]],
        load: Load,
        balancer: Balancer | None = None,
    ) -> None:
        self.servers = {f"pod-{n}": SimulatedServer(own) for n, own in enumerate(servers)}
        self._server_of = [each for each in self.servers.values() for _ in each.engines]
        replicas = [replica for own in servers for replica in own]
        self._target = VirtualTarget(replicas, load.workload(), load.cell.timeout_s)
        if balancer:
            self._target._route = lambda prompt: balancer(replicas)
        self.now = self._origin = max(replica.clock.now for replica in replicas)

    @classmethod
    def of(
        cls, policies: Sequence[Policy], load: Load, balancer: Balancer, cost: CostModel
    ) -> "SimulatedFleet":
        """A server for each policy. Their steps take from 0.8 to 1.2 times as long as `cost`."""
        testbed, last = VirtualTestbed(cost, EngineOptions(), policies[0]), len(policies) - 1
        servers = [
            [testbed._replica(n, policy, 0.8 + 0.4 * n / last if last else 1.0)]
            for n, policy in enumerate(policies)
        ]
        return cls(servers, load, balancer)

    def wait(self, seconds: float) -> float:
        self.now += min(seconds, _READING_S)
        for event in self._target.run(lambda _: None, until=self.now - self._origin):
            self._server_of[event.replica].unread.append(event)
        for server in self.servers.values():
            server.now = self.now
        return self.now


class Playback:
    """A fleet's simulation with no switch, from `start`. Where no arm changes anything, any number
    of switchbacks can share it."""

    def __init__(self, tapes: Mapping[str, "Tape"], start: float) -> None:
        self.now = start
        self.servers = {name: _PlayedServer(self, tape) for name, tape in tapes.items()}

    def wait(self, seconds: float) -> float:
        self.now += seconds
        return self.now


class Tape:
    """A server's events, and when each became known."""

    def __init__(self, found: Policy) -> None:
        self.found = found
        self.events: list[AnyEvent] = []
        self.times: list[float] = []


def taped(fleet: SimulatedFleet, seconds: float) -> dict[str, Tape]:
    tapes = {name: Tape(server.found) for name, server in fleet.servers.items()}
    while fleet.now < seconds:
        fleet.wait(seconds - fleet.now)
    for name, tape in tapes.items():
        tape.events, known_at = fleet.servers[name].unread, 0.0
        tape.times = [known_at := max(known_at, event.time) for event in tape.events]
    return tapes


class _PlayedServer:
    has_returned = False

    def __init__(self, playback: Playback, tape: Tape) -> None:
        self.found, self._playback, self._tape = tape.found, playback, tape
        self._read, self._switches = bisect_right(tape.times, playback.now), 0

    def switch(self, policy: Policy) -> None:
        self._switches += 1

    def read(self) -> EventsRead:
        now, first = self._playback.now, self._read
        self._read = bisect_right(self._tape.times, now)
        return EventsRead(now, self._tape.events[first : self._read], False, self._switches)


def simulate_switchback(plan: Switchback, fleet: VirtualFleet) -> RunResult:
    slices: list[Slice] = []
    turns = PolicyAlternator(plan, fleet.servers, fleet.wait, slices.append)
    plan.checks = turns.take()
    turns.end_round()
    return switchback_result(plan, [each.trial(CELL, plan.seed) for each in slices])
