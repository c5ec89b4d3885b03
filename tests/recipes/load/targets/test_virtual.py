"""Like steps taken together must give just what single steps give."""

import random

import pytest
from msgspec.structs import replace

from engine_bridge.core.repeating import RepeatingEngine
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.load.schema import Recipe
from recipes.load.targets.virtual import Delays, VirtualTarget
from recipes.load.workloads.load import synthetic_load
from recipes.runner.virtual_testbed import VirtualTestbed

ONE_BY_ONE = "engine_bridge.scheduling.scheduler:Scheduler"
PACINGS = [
    {},
    {"prefill_schedule_interval": 3},
    {"prefill_compute_share": "auto"},
    {"decode_priority": "paced"},
    {"step_ms": 20},
]


def random_case(seed):
    pick = random.Random(seed).choice
    # Round costs make steps end just as requests arrive or time out.
    cost = {"base_ms": pick([10, 7.3]), "decode_ms": pick([0, 0.27]), "prefill_base_ms": 0}
    cost |= {"prefill_token_ms": pick([0, 0.06]), "decode_context_ms": pick([0, 0.004])}
    cost |= {"gap_ms": pick([0, 2, 15]), "transit_ms": pick([0, 1])}
    options = {"kv_tokens": pick([480, 800, 100_000]), "replicas": pick([1, 1, 3])}
    policy = {"chunk": pick([32, 512]), "max_num_seqs": pick([2, 8]), "short_first": pick([0, 3])}
    policy |= {"overlap": pick([False, True]), "admission": pick(["reserve", "estimate"])}
    cell = {"prompt_tokens": pick([40, 100]), "output_tokens": pick([30, 90]), "count": 8}
    cell |= pick(
        [
            {"kind": "rate", "qps": pick([2, 20]), "arrivals": pick(["uniform", "poisson"])},
            {"kind": "rate", "qps": 10, "output_tokens": {"min": 1, "max": 150}, "max_tokens": 160},
            {"kind": "closed", "concurrency": 5, "turns": 2, "shared_prefix_tokens": 32},
            {"kind": "inject", "background": 2, "background_output_tokens": 200, "qps": 8},
        ]
    )
    cell |= pick([{}, {}, {"timeout_s": 0.75}])
    if seed % 2:
        policy |= {"fair_share": True, "tenant_weights": {"tenant-2": 3}}
        cell |= {"tenants": 3}
    cell = Recipe.parse({"name": "any", "cells": [cell]}).cells[0]
    if seed % 3 == 0:
        cost |= {"tokens_ms": [[2, 0], [8, 3], [64, 4]], "launch_ms": [[0, 15], [32, 40]]}
        cost |= {"intake_ms": 2, "intake_token_ms": 0.01, "chunk_block_tokens": 48}
        cost |= {"transit_stream_ms": 0.3}
    return CostModel(**cost), options, Policy(**policy | pick(PACINGS)), cell, pick([0.13, 1000])


def outcome(seed, scheduler_cls):
    cost, options, policy, cell, turn_s = random_case(seed)
    options = EngineOptions(**options, scheduler_cls=scheduler_cls)
    replicas = VirtualTestbed(cost, options, policy).replicas(policy)
    workload = synthetic_load(cell, seed).workload()
    target = VirtualTarget(replicas, workload, cell.timeout_s, Delays.of(cost))
    turns = []
    while not turns or not all(call.ending for call in workload.calls):
        events = target.run(lambda _: None, until=(len(turns) + 1) * turn_s)
        turns.append([replace(e, schedule_ms=0) if type(e) is StepEvent else e for e in events])
        for engine in (replica.engine for replica in replicas):
            engine.switch(policy.merged({"chunk": 32 << len(turns) % 2}), len(turns), live=True)
    calls = [(c.name, c.sent, c.chunk_times, c.tokens, c.ended, c.ending) for c in workload.calls]
    schedulers = [replica.engine.scheduler for replica in replicas]
    left = [
        (s.step_counter, s.costs.fit(), [*map(set, s.allocator.pool.index)]) for s in schedulers
    ]
    return turns, calls, left


@pytest.mark.parametrize("seed", range(30))
def test_repeated_steps_give_the_same_events_tokens_times_and_cache(seed):
    assert outcome(seed, None) == outcome(seed, ONE_BY_ONE)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_reply_is_planned_a_few_times_unless_the_scheduler_is_custom(overlap, monkeypatch):
    cost, policy = random_case(0)[0], Policy(overlap=overlap)
    cell = {"kind": "closed", "concurrency": 1, "count": 1, "prompt_tokens": 8}
    cell = Recipe.parse({"name": "any", "cells": [cell | {"output_tokens": 500}]}).cells[0]
    starts, start = [], RepeatingEngine.start
    monkeypatch.setattr(RepeatingEngine, "start", lambda self: starts.append(self) or start(self))

    def planned(scheduler_cls):
        starts.clear()
        testbed = VirtualTestbed(cost, EngineOptions(scheduler_cls=scheduler_cls), policy)
        observed = testbed.run_trial(synthetic_load(cell, 0), policy, "", lambda _: None)
        assert len(observed.steps) == 500
        return len(starts)

    assert planned(None) <= 4
    assert planned(ONE_BY_ONE) == 500
