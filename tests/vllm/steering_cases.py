"""Unusual models, requests and releases on vLLM's real scheduler. It runs in vLLM's Python, and
prints what happened as JSON for test_steering.py."""

import json
import os
import random
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock, patch

from tests.vllm.in_process import Core  # isort: skip  (it sets variables that vLLM reads)

import torch
from stand_in_worker import StandInWorker
from vllm import PoolingParams, SamplingParams
from vllm.config import KVTransferConfig, LoRAConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.metrics.stats import SchedulerIterationDetails

from engine_bridge.protocol.events import StepEvent
from engine_bridge.vllm_plugin import QUIET_VARIABLE, rank, wire
from engine_bridge.vllm_plugin.units import SmallestUnits

FLAGS = {"max_model_len": 8192, "max_num_batched_tokens": 2048, "max_num_seqs": 128}
POLICIES = {
    "chunk": {"chunk": 24},
    "cadence": {"chunk": 24, "prefill_schedule_interval": 3},
    "share": {"chunk": 24, "prefill_compute_share": 0.5},
    "auto": {"decode_priority": "auto"},
    "paced": {"decode_priority": "paced", "stretch": 4},
    "step_ms": {"step_ms": 0.001},
    "plug-in": {"decode_priority": "sixteen"},
    "short_first": {"chunk": 24, "short_first": 3},
}
MOST_STEPS = 600
_draw, _numbers = random.Random(0), count()


def text(tokens):
    return _draw.choices(range(2000, 9000), k=tokens)


def run(core, steps):
    for _ in range(steps):
        core.step()


def events(core):
    report = core.ask(wire.Poll())
    assert not report.fault, report.fault
    return report.events


def steps_of(core):
    return [each for each in events(core) if isinstance(each, StepEvent)]


def clear(core):
    """End every request, and go back to no policy."""
    core.core.abort_requests(list(core.scheduler.requests))
    while core.scheduler.has_requests() or core.core.batch_queue:
        core.step()
    core.switch()
    events(core)


def start_decodes(core, decodes):
    for _ in range(decodes):
        core.add(f"decode {next(_numbers)}", text(4), 8000)
    run(core, 4)


def steps_to_serve(core, prompt, **fields):
    """The steps until a new request has its first token, or None if it starves."""
    core.add(name := f"prompt {next(_numbers)}", prompt, 1, **fields)
    for steps in range(MOST_STEPS):
        if core.tokens.get(name):
            return steps
        core.step()
    return None


def hybrid(block_tokens, **state):
    """A core for a model with one attention layer and three recurrent ones."""
    sizes = {"block_size": block_tokens}
    attention = AttentionSpec(**sizes, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
    recurrent = MambaSpec(**sizes, shapes=((block_tokens, 128),), dtypes=(torch.bfloat16,))
    caching = "prefill_chunk_alignment" not in state
    layers = {"layers.0.attn": FullAttentionManager.layer_config(attention)} | {
        f"layers.{layer}.mixer": MambaManager.layer_config(
            recurrent, enable_prefix_caching=caching, **state
        )
        for layer in (1, 2, 3)
    }
    with patch.object(StandInWorker, "get_kv_cache_layer_configs", lambda worker: layers):
        return Core(
            True, num_gpu_blocks_override=4000, enable_prefix_caching=caching, **sizes, **FLAGS
        )


def with_images():
    core = Core(True, disable_chunked_mm_input=True, **FLAGS)
    core.scheduler.max_num_encoder_input_tokens = 2048
    core.scheduler.encoder_cache_manager = EncoderCacheManager(2048)
    return core


def image_prompt():
    place = PlaceholderRange(offset=10, length=256)
    image = MultiModalFeatureSpec(None, "image", f"image {next(_numbers)}", place)
    return {"prompt": text(300), "mm_features": [image]}


def without_units():
    """The plug-in as it would be if any allowance could be spent."""

    def as_asked(units, front, asked, *_):
        units.front = front
        return asked

    return patch.object(SmallestUnits, "grant", as_asked)


def with_units_unknown():
    return patch.object(SmallestUnits, "_known_unit", lambda *_: 1)


def under_each_policy(core, decodes, request, starving):
    """The steps that a prompt takes beside decodes. `starving` is a policy that needs units."""
    cases = {name: (policy, nullcontext) for name, policy in POLICIES.items()}
    cases |= {"no units": (starving, without_units), "unknown": (starving, with_units_unknown)}
    found = {}
    for name, (policy, change) in cases.items():
        start_decodes(core, decodes)
        core.switch(**policy)
        with change():
            found[name] = steps_to_serve(core, **request())
        clear(core)
    return found


def ticking_clock():
    """Each look at it takes a millisecond, so rules that go by time do the same on any machine."""
    ticks = count()
    return patch.object(rank, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 1000))


@ticking_clock()
def smallest_units():
    found = {}
    blocks = hybrid(64)
    found["hybrid"] = under_each_policy(blocks, 64, lambda: {"prompt": text(300)}, {"chunk": 24})
    found["images"] = under_each_policy(with_images(), 2, image_prompt, {"chunk": 128})
    drafts = {"method": "ngram", "num_speculative_tokens": 4}
    core = Core(True, speculative_config=drafts, async_scheduling=False, **FLAGS)
    cached = text(core.scheduler.block_size * 2 + 1)
    steps_to_serve(core, cached)
    found["drafts"] = under_each_policy(
        core, 2, lambda: {"prompt": cached}, {"decode_priority": "auto"}
    )
    start_decodes(core, 2)
    core.switch(chunk=8, short_first=3)
    core.add("long", text(4000), 1)
    run(core, 2)
    found["cached prompt passes"] = steps_to_serve(core, cached)
    if "prefill_chunk_alignment" in MambaManager.Params.__slots__:
        aligned = hybrid(64, prefill_chunk_alignment=64)
        found["aligned"] = under_each_policy(
            aligned, 2, lambda: {"prompt": text(321)}, {"chunk": 24}
        )
    return found


def closed_loop(core, **policy):
    """Output tokens a step, for 64 clients that each send 1,000 tokens and ask for 200."""
    core.switch(**policy)
    before = sum(core.tokens.values())
    for step in range(900):
        before = sum(core.tokens.values()) if step == 300 else before
        for _ in range(64 - len(core.scheduler.requests)):
            core.add(f"client {next(_numbers)}", text(1000), 200)
        core.step()
    rate = (sum(core.tokens.values()) - before) / 600
    clear(core)
    return rate


def hybrid_blocks():
    core = hybrid(528)
    found = {"stock": closed_loop(core), "chunk 512": closed_loop(core, chunk=512)}
    with without_units():
        found["no units"] = closed_loop(core, chunk=512)
    start_decodes(core, 100)
    core.switch(chunk=440)
    events(core)
    steps_to_serve(core, text(528 * 12))
    found["steps"] = [(s.prefill_tokens, s.reason) for s in steps_of(core) if s.contended]
    status = core.ask(wire.Poll()).status
    found["is hybrid"] = status.kv_hybrid
    found["pool"] = status.kv_total_blocks * core.description.block_tokens
    found["vllm's pool"] = core.scheduler.cache_config.kv_cache_size_tokens
    found["usage"] = status.kv_used_blocks / status.kv_total_blocks
    found["vllm's usage"] = core.scheduler.kv_cache_manager.usage
    return found


def reasons_while_waiting(core, block, **fields):
    """With no policy and under `chunk` 16: the reasons while a prompt is blocked, whether those
    steps count as contended, and the prompt's largest chunk afterwards.
    `block` returns the function that releases it."""
    found = []
    for policy in ({}, {"chunk": 16}):
        core.add("holder", text(4), 8000, lora_request=LoRARequest("first", 1, "first"))
        run(core, 4)
        core.switch(**policy)
        release = block(core)
        core.add(name := f"blocked {next(_numbers)}", text(200), 1, **fields)
        run(core, 20)
        blocked = steps_of(core)[-8:]
        release(name)
        run(core, 20)
        chunks = [dict(plan).get(name, 0) for plan in core.plans]
        found.append([sorted({(s.reason, s.contended) for s in blocked}), max(chunks)])
        clear(core)
    return found


class Remote(KVConnectorBase_V1):
    """A connector whose answer to every lookup is `answer`."""

    answer = 0, False

    def get_num_new_matched_tokens(self, request, computed):
        return self.answer

    def build_connector_meta(self, plan):
        return KVConnectorMetadata()

    def _nothing(self, *arguments, **options):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = _nothing


def obstacles():
    def lookup(core):
        Remote.answer = None, False
        return lambda name: setattr(Remote, "answer", (0, False))

    def transfer(core):
        Remote.answer = 128, True

        def arrive(name):
            Remote.answer = 0, False
            core.scheduler.finished_recving_kv_req_ids.add(name)

        return arrive

    def memory(core):
        pool = core.scheduler.kv_cache_manager.block_pool
        held = pool.get_new_blocks(pool.get_num_free_blocks() - 100 // core.scheduler.block_size)
        return lambda name: pool.free_blocks(held)

    def adapter(core):
        return lambda name: core.core.abort_requests(["holder"])

    def grammar(core):
        def compile_for_ever(request):
            request.structured_output_request.grammar = Future()

        def drop_grammar(name):
            request = core.scheduler.requests[name]
            request.structured_output_request, request.status = None, type(request.status).WAITING

        core.core.structured_output_manager.grammar_init = compile_for_ever
        return drop_grammar

    def one_adapter(config):
        config.lora_config = LoRAConfig(max_loras=1)

    connector = {"kv_connector": "Remote", "kv_connector_module_path": __name__}
    with patch.object(
        StandInWorker, "get_kv_connector_handshake_metadata", lambda _: None, create=True
    ):
        core = Core(
            True,
            one_adapter,
            kv_transfer_config=KVTransferConfig(kv_role="kv_both", **connector),
            **FLAGS,
        )
    choice = SamplingParams(max_tokens=1, structured_outputs=StructuredOutputsParams(choice=["a"]))
    return {
        "lookup": reasons_while_waiting(core, lookup),
        "transfer": reasons_while_waiting(core, transfer),
        "memory": reasons_while_waiting(core, memory),
        "adapter": reasons_while_waiting(core, adapter, lora_request=LoRARequest("b", 2, "b")),
        "grammar": reasons_while_waiting(core, grammar, sampling_params=choice),
    }


def session():
    core, found = Core(True, **FLAGS), {}
    core.switch(decode_priority="sixteen")
    core.add("session", text(40), 3, resumable=True)
    core.add("session", text(10), 1, resumable=True)  # which waits for the first turn's end
    run(core, 12)
    report = core.ask(wire.Poll())
    found["between turns"] = [report.status.idle, report.status.waiting]
    core.add("other", text(500), 1)
    run(core, 4)
    found["other's chunks"] = [dict(plan)["other"] for plan in core.plans if "other" in dict(plan)]
    core.add("session", text(20), 2, resumable=True)
    run(core, 8)
    core.add("session", [0], 1)  # which closes it
    run(core, 3)
    start_decodes(core, 1)
    run(core, 4)
    last = core.ask(wire.Poll())
    steps = [each for each in report.events + last.events if isinstance(each, StepEvent)]
    found["after closing"] = [last.status.waiting, steps[-1].reason, last.fault]
    found["events"] = [
        (each.request_id, each.phase, each.prompt_tokens, each.output_tokens, each.outcome)
        for each in report.events + last.events
        if getattr(each, "request_id", "").startswith("session")
    ]
    return found


def pooling():
    def as_pooling(config):
        config.model_config.runner_type = "pooling"

    core = Core(True, as_pooling, **FLAGS)
    update = core.scheduler.update_from_output

    def with_embeddings(plan, output):
        output.pooler_output = [
            torch.ones(1) if each else None for each in output.sampled_token_ids
        ]
        output.sampled_token_ids = [[] for _ in output.req_ids]
        return update(plan, output)

    core.scheduler.update_from_output = with_embeddings
    core.core.is_pooling_model = False  # the stand-in gives its result as a generator does
    core.core.get_supported_tasks = lambda: ("embed",)
    found = {"why_fixed": core.description.capabilities.why_fixed}
    for name, policy in (("stock", {}), ("chunk", {"chunk": 100})):
        core.switch(**policy)
        for _ in range(10):
            asked = {"sampling_params": None, "pooling_params": PoolingParams(task="embed")}
            core.add(f"embed {next(_numbers)}", text(100), 1, **asked)
            core.step()
        run(core, 4)
        found[name] = [(s.prefill_tokens, s.contended, s.reason) for s in steps_of(core)]
    return found


def ignoring(name):
    """vLLM's scheduler as it would be if a release stopped reading that limit of its own."""
    schedule = Scheduler.schedule

    def ignoring_schedule(scheduler, *arguments):
        if name == "next_decode_eligible_step":
            for request in scheduler.running:
                request.next_decode_eligible_step = 0
        else:
            setattr(scheduler, name, {"max_num_active_reqs": 8}.get(name, 256))
        return schedule(scheduler, *arguments)

    return patch.object(Scheduler, "schedule", ignoring_schedule)


def disobeying():
    found = {}
    policies = {
        "max_num_scheduled_tokens": {"chunk": 100},
        "max_num_active_reqs": {"max_num_seqs": 1},
        "next_decode_eligible_step": {"chunk": 100, "short_first": 3},
    }
    for name, policy in policies.items():
        with ignoring(name):
            told = Core(True, **FLAGS).description
        core = Core(True, **FLAGS)
        core.switch(**policy)
        core.add("long", text(8000), 1)
        with ignoring(name):
            for number in range(150):
                core.add(f"short {number}", text(80), 1)
                core.step()
        run(core, 300)
        report = core.ask(wire.Poll())
        again = core.ask(wire.Prepare(core.description.stock_policy.merged(policy)))
        found[name] = {
            "at start": [told.capabilities.fixed_keys, told.notices],
            "later": [list(report.why_fixed), report.fault, again and again.cause],
            "served": len(core.tokens),
        }
    return found


def prefill_hold():
    """The hold needs several ranks to decide, so here the test decides for it."""

    def with_hold(config):
        config.scheduler_config.enable_prefill_hold = True

    core = Core(True, with_hold, **FLAGS)
    start_decodes(core, 1)
    core.switch(chunk=50)
    core.scheduler.prefill_hold = Mock(hold=True)
    core.add("held", text(200), 1)
    run(core, 20)
    held = {step.reason for step in steps_of(core)[-8:]}
    core.scheduler.prefill_hold.hold = False
    run(core, 8)
    chunks = [dict(plan)["held"] for plan in core.plans if "held" in dict(plan)]
    return [core.description.capabilities.why_fixed, sorted(held), chunks]


def device_times():
    """vLLM's own records, as its GPU worker hands them over: each with the next step's result."""
    found = {}
    for quiet in ("1", ""):
        with (
            patch.dict(os.environ, {QUIET_VARIABLE: quiet}),
            patch.object(VllmConfig, "gpu_iteration_timing", True),
        ):
            core = Core(True, enable_logging_iteration_details=True, **FLAGS)
            update, numbers, logged = core.scheduler.update_from_output, count(-1), []

            def timed(plan, output, update=update, numbers=numbers, logged=logged):
                if plan.total_num_scheduled_tokens and (number := next(numbers)) >= 0:
                    record = SchedulerIterationDetails(number, 0, 0, 0, 0, elapsed_ms=number + 1.0)
                    output.iteration_records = [record]
                results = update(plan, output)
                stats = filter(None, (each.scheduler_stats for each in results.values()))
                logged += [record for each in stats for record in each.iteration_records]
                return results

            core.scheduler.update_from_output = timed
            core.switch(chunk=100, short_first=3)
            steps_to_serve(core, text(600))
            run(core, 2)
        times = [step.execute_ms for step in steps_of(core)]
        found[quiet] = [core.description.capabilities.step_time, times, len(logged)]
    with patch.dict(os.environ, {QUIET_VARIABLE: "1"}):
        core = Core(True, enable_logging_iteration_details=True, **FLAGS)
    core.add("untimed", text(10), 3)
    results = [core.core.step_fn()[0] or {} for _ in range(5)]
    stats = [each.scheduler_stats for batch in results for each in batch.values()]
    logged = sum(len(each.iteration_records) for each in stats)
    return found | {"untimed": [core.description.capabilities.step_time, len(stats), logged]}


CASES = [smallest_units, hybrid_blocks, obstacles, session, pooling, disobeying, device_times]
if hasattr(SchedulerConfig, "enable_prefill_hold"):
    CASES.append(prefill_hold)

if __name__ == "__main__":
    print("\n" + json.dumps({case.__name__: case() for case in CASES}))
