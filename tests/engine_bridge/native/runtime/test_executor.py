"""Loading, overlap, and running out of memory."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engine_bridge.native.runtime.reference.backend import ReferenceBackend
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.step.plan import Plan, Span
from engine_bridge.step.request import Request, Sampling
from tests.engine_bridge.native.runtime.driver import random_tokens
from tests.engine_bridge.native.runtime.serving import serve, start
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint, save_tokenizer

PROMPT = random_tokens(30)


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path / "model", CONFIGS["qwen2"])


@pytest.mark.parametrize("cpus", [1, 2], ids=["no spare core", "a spare core"])
def test_two_steps_are_in_flight_while_the_caller_goes_on(folder, monkeypatch, cpus):
    monkeypatch.setattr("engine_bridge.native.runtime.loading.allowed_cpus", lambda: cpus)
    engine = start(folder)
    (expected,) = serve(engine, [PROMPT], 2).outputs
    begun, gate, embed = threading.Event(), threading.Event(), ReferenceBackend.embed

    def held(*given):
        begun.set()
        gate.wait(60)
        return embed(*given)

    monkeypatch.setattr(ReferenceBackend, "embed", held)
    request = Request.in_slot(3, list(PROMPT), len(PROMPT), Sampling(), [[5, 6]])
    engine.executor.forward(Plan([Span(request, 0, len(PROMPT), samples=True)]))
    engine.executor.sample()
    engine.executor.forward(Plan([Span(request, len(PROMPT))], decodes=1))
    engine.executor.sample()
    assert begun.wait(60) if cpus > 1 else not begun.is_set()
    request.tables[0][:] = [0, 0]
    gate.set()
    assert [engine.executor.collect().tokens[0][0].id for _ in expected] == expected


def test_a_step_out_of_memory_fails_its_requests_and_the_engine_goes_on(folder, monkeypatch):
    engine = start(folder)
    with monkeypatch.context() as patch:
        patch.setattr(ReferenceBackend, "gated", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert serve(engine, [PROMPT, PROMPT[:5]], 4).outcomes == ["oom", "oom"]
    assert serve(engine, [PROMPT], 4).outputs == serve(start(folder), [PROMPT], 4).outputs


def test_peak_memory_counts_the_pool_and_what_a_step_frees_again(folder, monkeypatch):
    engine = start(folder, kv_cache_memory_bytes="512MiB", max_seats=16)
    (quiet,) = serve(engine, [PROMPT], 1).steps
    embed = ReferenceBackend.embed
    monkeypatch.setattr(
        ReferenceBackend, "embed", lambda *given: torch.ones(2**25).sum() and embed(*given)
    )
    (hungry,) = serve(engine, [PROMPT], 1).steps
    assert quiet.memory_bytes == pytest.approx(512 * 2**20, rel=0.1)
    assert hungry.memory_bytes - quiet.memory_bytes == pytest.approx(128 * 2**20, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "dtype", "notice"),
    [
        ({"dtype": "float32"}, "float32", "because of --dtype float32"),
        ({"dtype": "auto", "kernels": "reference"}, "float32", "because of --kernels reference"),
        ({"dtype": "bfloat16", "kernels": "reference"}, "bfloat16", "because of --kernels"),
        ({"dtype": "auto"}, "float32", "no compiler"),
    ],
    ids=str,
)
def test_the_slow_path_is_announced(folder, monkeypatch, flags, dtype, notice):
    def not_compiled():
        raise Unavailable("no compiler")

    monkeypatch.setattr("engine_bridge.native.runtime.cpu.library.runnable_variants", not_compiled)
    info = start(folder, **flags).executor.info
    assert (info.kernels, info.dtype) == ("reference", dtype)
    assert notice in info.notices[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"device": "tpu"}, "must be auto"),
        ({"device": "cuda:999"}, "CUDA"),
        ({"threads": 10**6}, "at most"),
    ],
    ids=str,
)
def test_hardware_that_is_not_there(folder, flags, cause):
    with pytest.raises(BadInput, match=cause):
        start(folder, **flags)


def test_a_stored_head_of_its_own_overrules_tying(folder):
    expected = serve(start(folder), [PROMPT], 8).outputs
    (folder / "config.json").write_text(
        json.dumps(CONFIGS["qwen2"] | {"tie_word_embeddings": True})
    )
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert not torch.equal(theirs.lm_head.weight, theirs.model.embed_tokens.weight)
    assert serve(start(folder), [PROMPT], 8).outputs == expected


def test_shards_give_the_same_model(folder):
    expected = serve(start(folder), [PROMPT], 8).outputs
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{place % 3}.safetensors" for place, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t.float() for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert serve(start(folder), [PROMPT], 8).outputs == expected


SIGHT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WRAPPED = {
    "gemma3": ("gemma3", SIGHT | {"image_size": 28, "patch_size": 14}),
    "mistral3": ("mistral", SIGHT | {"image_size": 28, "patch_size": 14, "model_type": "pixtral"}),
    "qwen3_5": (
        "qwen3_5",
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    ),
}


@pytest.mark.parametrize("model_type", WRAPPED)
def test_the_text_half_of_a_multimodal_model(model_type, tmp_path):
    family, vision = WRAPPED[model_type]
    text = CONFIGS[family] | {"initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    (output,) = serve(start(tmp_path), [PROMPT], 8).outputs
    with torch.inference_mode():
        logits = model(torch.tensor([PROMPT + output[:-1]])).logits
    assert output == logits[0, -8:].argmax(1).tolist()
