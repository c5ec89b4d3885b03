import json
from pathlib import Path

import pytest

from benchmarks.sizing import published, recorded
from benchmarks.sizing.configs import CONFIGS
from benchmarks.sizing.figures import Setup
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import GPUS
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.estimate import parallel_sizes, simulated_cost
from engine_bridge.simulator.vllm_estimate import PUBLISHED_ERROR, RECORDED_ERROR
from engine_bridge.step.work import StepWork
from tests.recipes.shortcuts import closed, recipe, run, trial_of

FIGURES = json.loads(Path(__file__).with_name("h100_figures.json").read_text())
FP8 = {"quantization_config": {"quant_method": "fp8"}}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
    },
}


def compressed(kind, bits, **more):
    group = {"weights": {"type": kind, "num_bits": bits}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return {"quantization_config": scheme | more}


@pytest.fixture
def options(tmp_path):
    def made(model, changes=None, gpu="h100", name="model", **flags):
        (path := tmp_path / f"{name}.json").write_text(json.dumps(CONFIGS[model] | (changes or {})))
        return EngineOptions.parse({"simulate": gpu, "model": str(path), **flags})

    return made


def cost_of(options):
    return simulated_cost(options, Policy())


def pool_tokens(options):
    estimate = cost_of(options).estimate
    return estimate.blocks * estimate.layout.page_tokens


@pytest.mark.parametrize("model", recorded.RECORDINGS)
def test_decodes_lone_prompts_and_the_pool_are_near_the_recordings(model):
    setup = recorded.setup_of(model, CONFIGS[model])
    errors = [figure.error() for figure in recorded.figures_of(setup, FIGURES[model])]
    assert len(errors) > 10 and max(map(abs, errors)) <= RECORDED_ERROR
    assert abs(recorded.pool_error(setup)) <= 0.05


def test_the_stated_error_covers_the_published_figures():
    figures = [*published.fitted(), *published.held_out()]
    assert max(abs(figure.error()) for figure in figures) <= PUBLISHED_ERROR


@pytest.mark.parametrize(
    ("config", "gigabytes"),
    [
        (CONFIGS["llama-3-70b"], 2 * 70.55),
        (CONFIGS["mixtral-8x7b"], 2 * 46.7),
        (CONFIGS["qwen3-30b-a3b"], 2 * 30.5),
        (CONFIGS["llama-3-70b"] | FP8, 72.7),
        (CONFIGS["llama-3-70b"] | compressed("int", 4), 40),
        (CONFIGS["llama-3-70b"] | compressed("int", 4, ignore=["re:.*self_attn.*"]), 58),
        (GPT_OSS_120B, 65.2),
    ],
)
def test_the_weights_have_the_checkpoints_size(config, gigabytes):
    shard = Setup.of("", config, "b200", tensor_parallel_size=1).shard
    assert shard.weights_bytes == pytest.approx(gigabytes * 1e9, rel=0.01)


def test_kv_heads_divide_until_each_card_has_one_and_a_latent_cache_never_does():
    def token_bytes(config, cards, **flags):
        return Setup.of("", config, "b200", tensor_parallel_size=cards, **flags).shard.token_bytes

    experts, latent = CONFIGS["qwen3-30b-a3b"], CONFIGS["deepseek-v3"] | compressed("int", 4)
    assert [token_bytes(experts, cards) for cards in (1, 2, 4, 8)] == [2048, 1024, 512, 512]
    assert token_bytes(latent, 4) == token_bytes(latent, 8) == 2 * (512 + 64)
    assert token_bytes(latent, 8, kv_cache_dtype="fp8") == 512 + 64


def test_an_fp8_cache_doubles_the_pool_by_flag_or_by_config(options):
    plain = pool_tokens(options("llama-3.1-8b", compressed("float", 8)))
    flagged = options("llama-3.1-8b", compressed("float", 8), kv_cache_dtype="fp8")
    assert pool_tokens(flagged) == pytest.approx(2 * plain, rel=0.001)
    stored = compressed("float", 8, kv_cache_scheme={"num_bits": 8})
    assert pool_tokens(options("llama-3.1-8b", stored)) == pytest.approx(2 * plain, rel=0.001)


def test_more_cards_speed_a_prompt_less_than_in_proportion_and_least_over_pcie(options):
    def gain(gpu):
        one, four = (
            cost_of(options("llama-3.1-8b", gpu=gpu, target="vllm", tensor_parallel_size=cards))
            for cards in (1, 4)
        )
        return one.step_ms(prompt := StepWork(0, 0).with_prompt(0, 8192)) / four.step_ms(prompt)

    assert gain("l40s") < 2 < gain("h100") < 3.6


def test_the_sizes_that_fit(options):
    def sizes(*arguments, **flags):
        return parallel_sizes(options(*arguments, **flags), Policy())

    assert sizes("llama-3.1-8b") == [1]
    assert sizes("llama-3.1-8b", target="vllm") == [1, 2, 4, 8]
    assert sizes("llama-3-70b", max_model_len=65536) == [4, 8]
    assert sizes("llama-3-70b", FP8) == [2, 4, 8]
    assert sizes("llama-3-70b", FP8, max_model_len=4096) == [1, 2, 4, 8]
    assert sizes("llama-3-70b", FP8, tensor_parallel_size=4) == [4]
    assert sizes("llama-3-70b", FP8, kv_tokens=1_000_000) == [8]
    assert sizes("deepseek-v3", FP8, "h200") == [8]


def test_an_estimate_says_what_it_is_of_and_how_vllm_would_run_it(options):
    estimate = cost_of(options("llama-3-70b", quantize="fp8", tensor_parallel_size=4)).estimate
    assert estimate.device == "4 x h100 (vLLM estimate, ±30%)"
    assert estimate.vllm_flags == ("--tensor-parallel-size", "4", "--quantization", "fp8")
    assert cost_of(options("llama-3-70b", FP8, tensor_parallel_size=1)).estimate.vllm_flags == (
        *("--max-model-len", "-1"),
    )
    latent = cost_of(options("deepseek-v3", FP8, "h200")).estimate
    assert latent.error is None and "unknown for latent attention" in latent.notices[0]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "qwen3.5-9b", "gemma-3-4b"])
def test_an_estimate_survives_being_stored(options, gpu, model):
    cost = cost_of(options(model, gpu=gpu, target="vllm"))
    assert CostModel.parse(json.loads(cost.model_dump_json())) == cost


@pytest.mark.parametrize(
    ("model", "changes", "flags", "cause"),
    [
        ("llama-3-70b", {"model_type": "jamba"}, {}, "'jamba' cannot be estimated"),
        ("deepseek-v3", {"index_topk": 2048}, {}, "sparse attention"),
        ("deepseek-v3", {"kv_lora_rank": None}, {}, "kv_lora_rank is missing"),
        ("deepseek-v3", FP8, {}, "on 8 x h100, .* no room for a KV pool"),
        ("qwen3-30b-a3b", {"num_experts_per_tok": 200}, {}, "cannot choose 200 of 128"),
        ("qwen3-30b-a3b", {}, {"target": "stepdeck"}, "'qwen3_moe' is not supported"),
        ("qwen3-30b-a3b", {}, {"cache_groups": "uniform"}, "cache_groups does not apply"),
        ("llama-3-70b", compressed("int", 8), {}, "compressed-tensors int8 cannot be estimated"),
        ("llama-3-70b", compressed("int", 4, ignore=["re:("]), {}, "model.json: missing \\)"),
        ("llama-3-70b", FP8, {"quantize": "int4"}, "weights are fp8 already"),
        ("llama-3-70b", {}, {"name": "Llama-70B-FP8"}, "name says fp8"),
        ("llama-3-70b", {}, {"tensor_parallel_size": 3}, "these do: 1, 2, 4, 8"),
        ("llama-3-70b", {}, {"tensor_parallel_size": 1}, "a larger --tensor-parallel-size"),
        ("llama-3-70b", {}, {"quantize": "int8"}, "int8 is for CPUs"),
        ("llama-3-70b", {}, {"quantize": "fp8", "target": "stepdeck"}, "no --quantize fp8"),
    ],
)
def test_what_cannot_be_priced_is_refused(options, model, changes, flags, cause):
    with pytest.raises(BadInput, match=cause):
        cost_of(options(model, changes, **flags))


@pytest.mark.parametrize(
    ("key", "value"), [("tensor_parallel_size", 2), ("quantize", "fp8"), ("kv_cache_dtype", "fp8")]
)
def test_only_an_estimate_takes_these_flags(key, value):
    with pytest.raises(BadInput, match=f"our engine has no --{key.replace('_', '-')} {value}"):
        EngineOptions.parse({key: value})
    for other in ({"vllm": "vllm"}, {"simulate": "h100-dense"}):
        with pytest.raises(BadInput, match=f"{key} does not apply"):
            EngineOptions.parse({key: value, **other})


def test_a_run_on_a_cost_model_has_no_target(tmp_path):
    arms = {"vllm": {"engine": {"target": "vllm"}}}
    with pytest.raises(BadInput, match="target does not apply"):
        run(tmp_path, recipe(closed(8, 8, 1), arms=arms), simulate="h100-dense")


def test_a_cpus_saved_quantisation_stays_out_of_an_estimate():
    assert EngineOptions(quantize="int4").merged({"simulate": "h100"}).quantize is None


def test_a_run_has_the_speed_that_vllm_had(tmp_path, options):
    arms = {"vllm": {"engine": {"model": options("llama-3.1-8b").model, "target": "vllm"}}}
    result = run(tmp_path, recipe(closed(512, 256, 32, concurrency=32), arms=arms), simulate="h100")
    assert result.device == "h100 (vLLM estimate, ±20%)"
    assert trial_of(result, "vllm").metrics["output_tokens_per_s"] == pytest.approx(3547, rel=0.2)
