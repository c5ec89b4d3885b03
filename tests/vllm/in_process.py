"""vLLM's engine core in this process, with steps that take no time. It runs in vLLM's Python.

As a program, it plays one fixed workload in several ways, and prints what happened as JSON.
"""

import json
import os
import random
import time

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "STAND_IN_MS": "0,0,0"}

from vllm import EngineArgs, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from engine_bridge.protocol.options import DEFAULT_MODEL
from engine_bridge.vllm_plugin import SCHEDULER, seams, wire


class Core:
    def __init__(self, plugged, adjust=lambda config: None, **flags):
        config = EngineArgs(
            model=DEFAULT_MODEL,
            enforce_eager=True,
            scheduler_cls=SCHEDULER if plugged else None,
            **flags,
        ).create_engine_config()
        adjust(config)
        self.core = EngineCore(config, Executor.get_class(config), True)
        self.scheduler, self.plans, self.tokens = self.core.scheduler, [], {}
        self.description = self.ask(wire.Attach(0, 0.0)) if plugged else None
        self._execute = self.core.model_executor.execute_model
        self.core.model_executor.execute_model = self._note_plan

    def ask(self, command):
        return wire.read_reply(getattr(self.core, wire.UTILITY)(wire.as_text(command)))

    def switch(self, **change):
        assert self.ask(wire.Prepare(self.description.stock_policy.merged(change))) is None
        self.ask(wire.Commit(1))

    def add(self, name, prompt, max_tokens, priority=0, **fields):
        plain = {
            "mm_features": None,
            "sampling_params": SamplingParams(max_tokens=max_tokens, ignore_eos=True),
            "pooling_params": None,
            "lora_request": None,
            "cache_salt": None,
        }
        request = EngineCoreRequest(
            request_id=name,
            prompt_token_ids=prompt,
            arrival_time=time.time(),
            data_parallel_rank=None,
            priority=priority,
            **plain | fields,
        )
        self.core.add_request(*self.core.preprocess_add_request(request))

    def step(self):
        results, executed = self.core.step_fn()
        self.core.post_step(executed)
        for each in (each for batch in (results or {}).values() for each in batch.outputs):
            self.tokens[each.request_id] = self.tokens.get(each.request_id, 0) + len(
                each.new_token_ids
            )

    def _note_plan(self, plan, **options):
        self.plans.append(list(plan.num_scheduled_tokens.items()))
        return self._execute(plan, **options)


def play(core, midway=lambda core: None):
    """Arrivals over 120 steps, with shared prefixes, a cancellation and too small a pool."""
    draw = random.Random(0)
    for number in range(40):
        prompt = [7] * 64 * (number % 2) + draw.choices(range(2000, 9000), k=draw.randrange(1, 400))
        core.add(f"r{number}", prompt, draw.randrange(1, 200))
        for _ in range(3):
            core.step()
        if number == 20:
            core.core.abort_requests(["r19"])
            midway(core)
    while core.scheduler.has_requests() or core.core.batch_queue:
        core.step()
    outcome = {"plans": core.plans, "tokens": core.tokens}
    if isinstance(core.description, wire.Refusal):
        return outcome | {"refusal": core.description.cause}
    if core.description:
        report = core.ask(wire.Poll())
        outcome["fault"] = report.fault
        outcome["retractions"] = sum(getattr(event, "retracted", 0) for event in report.events)
        outcome["steps"] = sum(hasattr(event, "decode_reqs") for event in report.events)
    return outcome


def passes(core, long, short, priority=0, **policy):
    """The prompt tokens of each step after a second prompt has come behind a started one."""
    core.switch(chunk=100, **policy)
    names = [f"{name} {len(core.plans)}" for name in ("long", "short")]
    draw = random.Random(len(core.plans))
    core.add(names[0], draw.choices(range(2000, 9000), k=long), 1)
    core.step()
    before = len(core.plans)
    core.add(names[1], draw.choices(range(2000, 9000), k=short), 1, priority)
    while core.scheduler.has_requests() or core.core.batch_queue:
        core.step()
    plans = [{name.split()[0]: count for name, count in plan} for plan in core.plans[before:]]
    return list(filter(None, plans))


def orders(core):
    core.plans, core.tokens = [], {}
    found = {
        "arrival": passes(core, 400, 30),
        "cut": passes(core, 400, 30, short_first=3),
        "sits out": passes(core, 400, 80, short_first=3),
        "urgent": passes(core, 400, 200, priority=-1),
        "less urgent": passes(core, 400, 30, priority=1, short_first=3),
    }
    pool = core.scheduler.kv_cache_manager.block_pool
    held = pool.get_new_blocks(pool.get_num_free_blocks() - 1500 // core.scheduler.block_size)
    found["no memory"] = passes(core, 1000, 1000, priority=-1)
    pool.free_blocks(held)
    core.ask(wire.Poll())
    core.plans, core.tokens = [], {}
    core.switch(chunk=32, short_first=3, prefill_compute_share=0.3)
    return found | {"mixed": play(core, lambda core: core.switch(short_first=1, step_ms="auto"))}


def abandoned_step(core):
    """Whether the core is idle, and the steps that it reports, while a step outlives its only
    request and after that step."""
    core.add("abandoned", [5] * 40, 10)
    core.step()
    core.core.abort_requests(["abandoned"])
    reports = [core.ask(wire.Poll())]
    while core.core.batch_queue:
        core.step()
    reports.append(core.ask(wire.Poll()))
    return [
        (each.status.idle, sum(hasattr(event, "decode_reqs") for event in each.events))
        for each in reports
    ]


def break_the_observer(core):
    core.scheduler.stepdeck._observer.requests.open = None


def main():
    flags = {"max_model_len": 1024, "max_num_batched_tokens": 256, "max_num_seqs": 16}
    flags["num_gpu_blocks_override"] = 80
    found = {}
    for mode, asynchronous in (("sync", False), ("async", True)):
        for plugged in (False, True):
            core = Core(plugged, async_scheduling=asynchronous, **flags)
            found[f"{mode} {'plugged' if plugged else 'stock'}"] = play(core)
            if plugged and not asynchronous:
                found["fcfs"] = orders(core)
            if plugged and asynchronous:
                core.plans, core.tokens = [], {}
                found["abandoned step"] = abandoned_step(core)
    found["priority"] = orders(Core(True, scheduling_policy="priority", **flags))
    core = Core(True, **flags)
    core.switch(chunk=32, prefill_schedule_interval=4, short_first=3)
    found["broken"] = play(core, break_the_observer)
    seams.RECORDING["vllm.v1.request:Request"] += " renamed_since"
    found["seam gone"] = play(Core(True, **flags))
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    main()
