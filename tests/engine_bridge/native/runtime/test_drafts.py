"""Output with drafts equals output without, through the whole engine."""

from functools import cache

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.request import Sampling
from tests.engine_bridge.native.runtime.driver import random_tokens
from tests.engine_bridge.native.runtime.serving import mostly_right, serve, start, switch
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint

PROMPTS = [random_tokens(length, seed=length) for length in (3, 15, 40)]
OUTPUT = 40
SAMPLINGS = {
    "greedy": Sampling(),
    "seeded": Sampling(0.9, top_p=0.9, min_p=0.05, logit_bias=((9, 2.0),), logprobs=2, seed=11),
    "penalties": Sampling(repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=-0.3),
    "min_tokens": Sampling(
        temperature=0.7, stop_tokens=frozenset(range(100)), min_tokens=21, seed=5
    ),
}
PATHS = {"reference": "float32", "cpu": "auto"}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    @cache
    def started(family, path, drafts):
        folder = save_checkpoint(tmp_path_factory.mktemp(family), CONFIGS[family])
        engine = start(folder, dtype=PATHS[path], kv_tokens=1024, draft_tokens=drafts)
        if engine.executor.info.kernels != path:
            pytest.skip("the CPU kernels are not built")
        engine.scheduler.costs.draft_price = lambda *_: 0.0  # whatever this machine's timings
        return engine

    return started


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
@pytest.mark.parametrize("path", PATHS)
def test_any_drafts_change_nothing(engines, monkeypatch, path, sampling):
    """Gemma 3 has both window and full layers."""
    plain, engine = engines("gemma3", path, 0), engines("gemma3", path, 5)
    expected = serve(plain, PROMPTS, OUTPUT, sampling=sampling)
    monkeypatch.setattr(engine.executor, "guesser", mostly_right(expected.outputs))
    for policy in ({}, {"overlap": True, "chunk": 4, "admission": "estimate"}):
        switch(engine, **policy)
        served = serve(engine, PROMPTS, OUTPUT, sampling=sampling)
        assert (served.outputs, served.outcomes) == (expected.outputs, expected.outcomes)
        assert served.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert 30 < served.total("accepted_tokens") < served.total("draft_tokens")


def test_lookup_drafts_a_reply_that_repeats_itself_and_the_next_turn_finds_it_cached(engines):
    plain, engine = engines("llama", "cpu", 0), engines("llama", "cpu", 7)
    served = serve(engine, PROMPTS, 200)
    assert served.outputs == serve(plain, PROMPTS, 200).outputs
    assert served.total("accepted_tokens") > 30
    turns = [prompt + output for prompt, output in zip(PROMPTS, served.outputs, strict=True)]
    switch(plain)
    again = serve(engine, turns, 8)
    assert again.total("cached_tokens") > 550
    assert again.outputs == serve(plain, turns, 8).outputs


def test_a_recurrent_model_refuses_them(engines):
    with pytest.raises(BadInput, match=r"--draft-tokens does not apply to qwen3_5.*recurrent"):
        engines("qwen3_5", "reference", 4)
