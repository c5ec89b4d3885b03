"""The whole engine on a GPU, from a checkpoint's folder."""

import time
from collections import defaultdict

import pytest
import torch
import triton

from engine_bridge.core.engine import Engine
from engine_bridge.native.runtime.cuda import model
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.plan import Plan, Span
from engine_bridge.step.request import NewRequest, Request, Sampling
from tests.engine_bridge.native.runtime.cuda.devices import NEEDS_GPU
from tests.engine_bridge.native.runtime.driver import Driver, random_tokens
from tests.engine_bridge.native.runtime.tiny import CONFIGS, TINY, make_backend, save_checkpoint

pytestmark = NEEDS_GPU

OUTPUT = 24
SHARED = random_tokens(200, seed=99)
# Those that wait for a batch slot find the shared prefix in the cache.
PROMPTS = [random_tokens(n, n) for n in (1, 17, 900, 800, 700, 600)]
PROMPTS += [SHARED + random_tokens(n, n) for n in range(1, 40, 3)]


def load(folder, family, draft_tokens=0):
    options = EngineOptions(
        model=str(save_checkpoint(folder, CONFIGS[family])),
        device="cuda",
        threads=1,
        kv_cache_memory_bytes=64 << 20,
        max_chunk=4096,
        max_seats=16,
        draft_tokens=draft_tokens,
    )
    return load_executor(options, Policy())


@pytest.fixture(scope="module")
def executors(tmp_path_factory):
    loaded = {}

    def get(family):
        if family not in loaded:
            loaded[family] = load(tmp_path_factory.mktemp(family), family)
            assert loaded[family].info.kernels == "triton", loaded[family].info.notices
        return loaded[family]

    return get


def serve(executor, prompts=PROMPTS, sampling=None, **policy):
    engine = Engine(executor, Policy(**policy), time.monotonic)
    return finish(engine, prompts, sampling or Sampling())


def finish(engine, prompts, sampling):
    for index, prompt in enumerate(prompts):
        engine.add(NewRequest(str(index), prompt, OUTPUT, sampling))
    tokens, endings = defaultdict(list), []
    while not engine.idle:
        output = engine.step()
        endings += output.endings
        for request_id, token in zip(output.request_ids, output.tokens, strict=True):
            tokens[request_id].append(token.id)
    return [tokens[str(index)] for index in range(len(prompts))], endings


def assert_greedy(family, outputs):
    """Each token is the reference's choice after the same tokens, or within rounding of it."""
    sequences = [prompt + output[:-1] for prompt, output in zip(PROMPTS, outputs, strict=True)]
    reference = make_backend(TINY[family], blocks=4096, max_seats=len(PROMPTS))
    logits = torch.stack(Driver(reference).logits(sequences, 1024, OUTPUT - 1))
    behind = logits.amax(2) - logits.gather(2, torch.tensor(outputs)[:, :, None])[:, :, 0]
    assert (behind / logits.std(2)).max() < 0.2
    assert (behind == 0).float().mean() > 0.9


@pytest.mark.parametrize("family", TINY)
def test_greedy_output_in_small_steps_and_large(executors, family):
    for policy in ({"chunk": 100, "overlap": True}, {"chunk": 4096, "overlap": False}):
        outputs, endings = serve(executors(family), max_num_seqs=8, **policy)
        assert_greedy(family, outputs)
        assert any(ending.cached_tokens for ending in endings)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
def test_greedy_output_with_drafts(tmp_path, overlap):
    engine = Engine(load(tmp_path, "llama", 7), Policy(chunk=100, overlap=overlap), time.monotonic)
    assert engine.executor.info.kernels == "triton", engine.executor.info.notices
    assert_greedy("llama", finish(engine, PROMPTS, Sampling())[0])
    assert any(getattr(event, "draft_tokens", 0) for event in engine.take_events())


def test_a_seed_gives_one_output_with_overlap_on_or_off(executors):
    def output(seed, overlap):
        sampling = Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.3, seed=seed)
        return serve(executors("llama"), PROMPTS[1:2], sampling, overlap=overlap)[0]

    assert output(1, False) == output(1, True) != output(2, True)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_serving_compiles_nothing_and_never_waits_in_torch(executors, monkeypatch, family):
    executor, compiled = executors(family), []
    hook = lambda **call: compiled.append(call["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    sampling = Sampling(temperature=1.0, top_k=9, repetition_penalty=1.1, min_tokens=3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        endings = [serve(executor, sampling=sampling, chunk=n)[1] for n in (33, 2500, 4096)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {ending.outcome for some in endings for ending in some} == {"length"}
    assert not compiled


def test_submit_returns_while_the_device_is_busy_and_times_only_its_own_step(executors):
    executor = executors("llama")
    request = Request.in_slot(0, [1, 2, 3], 3, Sampling(), [[1]])
    began, busy = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    torch.cuda._sleep(4 * 10**9)
    busy.record()
    executor.forward(Plan([Span(request, 0, 3, True)]))
    executor.sample()
    executor.forward(Plan([Span(request, 3)], decodes=1))
    executor.sample()
    assert not busy.query()
    for result in (executor.collect(), executor.collect()):
        assert [len(tokens) for tokens in result.tokens] == [1]
        assert 0 < result.execute_ms < began.elapsed_time(busy) / 2


def test_serving_takes_no_device_memory(executors):
    executor = executors("qwen3_5")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    serve(executor, sampling=Sampling(repetition_penalty=1.1), chunk=4096)
    assert torch.cuda.max_memory_allocated() == before


def test_out_of_memory_fails_one_step_and_the_next_runs(executors, monkeypatch):
    def too_much(self, batch, masks):
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    engine = Engine(executors("llama"), Policy(), time.monotonic)
    with monkeypatch.context() as patch:
        patch.setattr(model.DeviceSampler, "send", too_much)
        _, endings = finish(engine, PROMPTS[:2], Sampling())
    assert [ending.outcome for ending in endings] == ["oom", "oom"]
    assert_greedy("llama", finish(engine, PROMPTS, Sampling())[0])


def test_a_failed_check_falls_back_to_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(model.rows, "gated", lambda gates, values, gate: gates * values)
    executor = load(tmp_path, "llama")
    assert executor.info.kernels == "reference"
    assert "FAILED THEIR START-UP CHECK" in executor.info.notices[0]
    assert_greedy("llama", serve(executor)[0])
