"""Trials in virtual time, each on engines of its own."""

import random
import time
import uuid

from engine_bridge.core.repeating import RepeatingEngine
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.routing import Routing
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.simulator.extrapolation import extrapolation
from engine_bridge.support.clocks import VirtualClock
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_index import PrefixIndex
from recipes.judge.observation import Observation
from recipes.load.targets.virtual import Delays, VirtualReplica, VirtualTarget
from recipes.load.workloads.calls import OnFraction
from recipes.load.workloads.load import Load
from recipes.runner.testbed import Changes, EngineLimits, ServerInfo
from recipes.runner.traits import pool_tokens


class VirtualTestbed:
    def __init__(
        self, cost: CostModel, options: EngineOptions, found: Policy, routing: Routing = "prefix"
    ) -> None:
        if options.lockstep:
            raise BadInput(
                "lockstep replicas do not run in virtual time; start them with "
                "`stepdeck serve --simulate` and give --url"
            )
        self._cost = cost
        self._options = options
        self._routing = routing
        self._checked: set[Policy] = set()
        info = SimulatedExecutor(cost, options, found, VirtualClock()).info
        kinds = [group.kind for group in info.layout.groups]
        self.identity = ServerInfo(
            model=options.served_model_name or info.model,
            device=info.device,
            simulated=True,
            deterministic=not cost.noise,
            max_model_len=info.max_model_len,
            room=EngineLimits(
                max_chunk=info.max_chunk,
                max_seats=info.max_seats,
                pool_tokens=pool_tokens(info.blocks, info.layout.page_tokens, kinds),
                replicas=options.replicas,
            ),
            policy=found.over(info.defaults).model_dump(),
            notes=list(info.notices),
        )

    def check(self, policy: Policy, changes: Changes) -> None:
        if policy not in self._checked:
            self._replica(0, policy, 1.0)
            self._checked.add(policy)

    def warm_up(self, load: Load, on_fraction: OnFraction) -> None:
        """A simulation is never cold."""

    def run_trial(
        self, load: Load, policy: Policy, noise_key: str, on_fraction: OnFraction
    ) -> Observation:
        factor = random.Random(f"{load.seed} {noise_key}").lognormvariate(0, self._cost.noise)
        replicas = self.replicas(policy, factor)
        prefixes = PrefixIndex(HashKey())
        for replica in replicas:
            replica.engine.record_prefixes(prefixes.add)
        workload = load.workload()
        target = VirtualTarget(
            replicas, workload, load.cell.timeout_s, Delays.of(self._cost), self._routing
        )
        events = target.run(on_fraction)
        for seq, event in enumerate(events, 1):
            event.seq = seq
        layout = replicas[0].engine.executor.info.layout
        boot = Boot(
            boot_id=uuid.uuid4().hex,
            started_unix=time.time(),
            model=self.identity.model,
            device=self.identity.device,
            simulated=True,
            kv_total_blocks=sum(replica.engine.executor.info.blocks for replica in replicas),
            kv_block_tokens=layout.page_tokens,
            kv_group_kinds=[group.kind for group in layout.groups],
            replicas=len(replicas),
            policy=policy.model_dump(),
        )
        observed = Observation(
            cell=load.cell, calls=workload.calls, policy=boot.policy, events=[*events], boot=boot
        )
        observed.extrapolation = extrapolation(self._cost.seen, observed.all_steps)
        return observed

    def replicas(self, policy: Policy, factor: float = 1.0) -> list[VirtualReplica]:
        return [self._replica(n, policy, factor) for n in range(self._options.replicas)]

    def _replica(self, number: int, policy: Policy, factor: float) -> VirtualReplica:
        clock = VirtualClock()
        executor = SimulatedExecutor(self._cost, self._options, policy, clock, factor)
        engine = RepeatingEngine(executor, policy, clock, number, self._options.scheduler_cls)
        return VirtualReplica(engine, clock)
