"""Greedy float32 output through the whole engine equals transformers', whatever the schedule."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_bridge.checkpoint.locate import locate
from engine_bridge.protocol.options import DEFAULT_MODEL
from engine_bridge.step.request import Sampling
from tests.engine_bridge.native.runtime.driver import random_tokens
from tests.engine_bridge.native.runtime.serving import serve, start, switch
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint

SHARED = random_tokens(70, seed=99)
PROMPTS = [
    random_tokens(1),
    random_tokens(16, seed=1),
    SHARED + random_tokens(9, seed=2),
    random_tokens(33, seed=3),
    SHARED + random_tokens(40, seed=4),
]
OUTPUT = 24
POLICIES = {
    "one chunk": {},
    "one slot": {"max_num_seqs": 1},
    "small chunks, no cache": {"chunk": 5, "prefix_caching": False},
    "cadence": {"chunk": 16, "prefill_schedule_interval": 3},
    "share": {"chunk": 24, "prefill_compute_share": 0.3},
    "auto share, overlap": {"chunk": 24, "prefill_compute_share": "auto", "overlap": True},
    "decode priority": {"chunk": 31, "decode_priority": "auto"},
    "paced, estimate": {"chunk": 32, "decode_priority": "paced", "admission": "estimate"},
    "overlap": {"chunk": 17, "overlap": True},
}


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.inference_mode()
    def assert_greedy(self, prompts, served, length):
        """Each token is transformers' choice after those before it, so its whole output is ours."""
        for prompt, output in zip(prompts, served.outputs, strict=True):
            assert len(output) == length
            logits = self.theirs(torch.tensor([prompt + output[:-1]]), logits_to_keep=length).logits
            assert output == logits[0].argmax(1).tolist()

    @torch.inference_mode()
    def assert_logprobs(self, prompts, served, top):
        """Of each token after the first. docs/models.md states the same bound for logits."""
        for prompt, scores, tokens in zip(
            prompts, served.prompt_logprobs, served.tokens, strict=True
        ):
            whole = torch.tensor(prompt + [token.id for token in tokens])
            theirs = self.theirs(whole[None]).logits[0, :-1].log_softmax(1)
            ours = scores + [token.logprobs for token in tokens]
            for row, token, found in zip(theirs, whole[1:], ours, strict=True):
                assert found.logprob == pytest.approx(row[token].item(), abs=2e-4)
                ahead = row - row[token]
                assert (ahead > 4e-4).sum() < found.rank <= (ahead > -4e-4).sum()
                ids, values = zip(*found.top, strict=True)
                assert values == pytest.approx(row.topk(top).values.tolist(), abs=2e-4)
                assert values == pytest.approx(row[list(ids)].tolist(), abs=2e-4)


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    return Model(save_checkpoint(tmp_path_factory.mktemp("model"), CONFIGS[request.param]))


@pytest.fixture(scope="module")
def engine(model):
    return start(model.folder, kv_tokens=2048)


def test_every_policy_gives_transformers_output(model, engine):
    switch(engine)
    first = serve(engine, PROMPTS, OUTPUT)
    model.assert_greedy(PROMPTS, first, OUTPUT)
    assert len({token for output in first.outputs for token in output}) > OUTPUT
    for name, policy in POLICIES.items():
        switch(engine, **policy)
        assert serve(engine, PROMPTS, OUTPUT).outputs == first.outputs, name


@pytest.mark.parametrize("chunk", [13, 1024])
def test_prefix_hits_change_nothing(model, engine, chunk):
    switch(engine, chunk=chunk)
    prompt = random_tokens(101, seed=5)
    answer = serve(engine, [prompt], 20).outputs[0]
    for again in (prompt, prompt + answer + [7, 8], [*prompt[:97], 1, 2, 3]):
        served = serve(engine, [again, again], 6)
        assert served.total("cached_tokens") >= 2 * 96
        model.assert_greedy([again, again], served, 6)


def test_a_recurrent_model_reuses_what_prompts_share_from_the_third_on(tmp_path):
    config = CONFIGS["qwen3_5"] | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 1,
        "head_dim": 16,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "max_position_embeddings": 2048,
    }
    model = Model(save_checkpoint(tmp_path, config))
    engine = start(model.folder, kv_tokens=16_384)
    assert engine.executor.info.layout.page_tokens == 512
    reused = []
    for seed in range(6):
        prompt = random_tokens(1000, seed=99) + random_tokens(300, seed)
        served = serve(engine, [prompt], 8)
        model.assert_greedy([prompt], served, 8)
        reused.append(served.total("cached_tokens"))
    assert reused == [0, 0, 512, 512, 512, 512]


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "cached"])
def test_preemptions_change_nothing(model, engine, overlap, caching):
    switch(engine, chunk=16, overlap=overlap, prefix_caching=caching, admission="estimate")
    # Room for two whole requests, and an admission that expects no output at all.
    blocks = 2 * engine.scheduler.allocator.blocks_needed(66)
    memory = blocks * engine.executor.info.layout.block_bytes
    small = start(model.folder, engine.policy.model_dump(), kv_cache_memory_bytes=memory)
    small.scheduler.admission.MOST_EXPECTED = 0
    prompts = [random_tokens(6 + seed, seed) for seed in range(5)]
    served = serve(small, prompts, 56)
    assert served.total("retracted") > 0
    model.assert_greedy(prompts, served, 56)


def test_logprobs_are_transformers_across_chunks_and_hits(model, engine):
    sampling = Sampling(0.8, frequency_penalty=1.0, logprobs=3, prompt_logprobs=3)
    switch(engine, chunk=37, overlap=True)
    scored = serve(engine, PROMPTS[:3], 0, sampling=sampling)
    model.assert_logprobs(PROMPTS[:3], scored, 3)
    assert (scored.outputs, set(scored.outcomes)) == ([[]] * 3, {"length"})
    served = serve(engine, PROMPTS[2:3], 4, sampling=sampling)  # a prefix hit would skip logits
    model.assert_logprobs(PROMPTS[2:3], served, 3)


def test_a_seed_gives_one_output_under_any_schedule(engine):
    sampling = Sampling(temperature=0.9, top_p=0.9, repetition_penalty=1.3, seed=11)
    outputs = []
    for name in ("one slot", "overlap"):
        switch(engine, **POLICIES[name])
        outputs.append(serve(engine, PROMPTS[:3], 12, sampling=sampling).outputs)
    assert outputs[0] == outputs[1] != serve(engine, PROMPTS[:3], 12).outputs


def test_repetition_penalty_equals_transformers(model, engine):
    switch(engine, overlap=True)
    (ours,) = serve(engine, PROMPTS[1:2], 16, sampling=Sampling(repetition_penalty=1.5)).outputs
    theirs = model.theirs.generate(
        torch.tensor(PROMPTS[1:2]), max_new_tokens=16, repetition_penalty=1.5, eos_token_id=None
    )
    assert ours == theirs[0, -16:].tolist()


@pytest.mark.real_model
def test_the_real_model_under_every_policy_and_preemptions():
    model = Model(locate(DEFAULT_MODEL))
    engine = start(DEFAULT_MODEL, {"chunk": 16}, kv_tokens=48, max_model_len=48)
    prompts = [[1, *range(500 + 40 * row, 512 + 40 * row)] for row in range(3)]
    switch(engine, chunk=16)
    first = serve(engine, prompts, 6)
    model.assert_greedy(prompts, first, 6)
    for pacing in (
        {"prefill_schedule_interval": 2},
        {"prefill_compute_share": 0.5, "overlap": True},
        {"decode_priority": "auto"},
        {"decode_priority": "paced", "overlap": True},
    ):
        switch(engine, chunk=12, admission="estimate", **pacing)
        engine.scheduler.admission.MOST_EXPECTED = 0
        served = serve(engine, prompts, 6)
        assert served.total("retracted") > 0
        assert served.outputs == first.outputs, pacing
