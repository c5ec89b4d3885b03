"""Published measurements with tensor parallelism or quantised weights.

Sources:
- NIM: docs.nvidia.com/nim/benchmarking/llm/1.0.0/performance, Llama 3.3 70B on NIM 1.8.0.
- vLLM's CI: buildkite.com/vllm/performance-benchmark/builds/9515, the latency tests.
- TensorRT-LLM 0.5: github.com/NVIDIA/TensorRT-LLM, docs/source/performance.md at 77d24b5.
- TensorRT-LLM 1.0: the same repository, docs/source/performance/perf-overview.md at 00f3768.
- vLLM 0.8: huggingface.co/QuixiAI/DeepSeek-V3-0324-AWQ, README.md at c922ba7.

NVIDIA's FP8 and FP4 set-ups are taken to have an FP8 cache, which only TensorRT-LLM 0.5 states.
vLLM's launch floors are left out for NVIDIA's engines.
"""

from collections.abc import Iterator

from benchmarks.sizing.configs import CONFIGS
from benchmarks.sizing.figures import Figure, Setup
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork, attended

_CHUNK, _MOST_DECODES = 8192, 2048
_FP8 = {"quantize": "fp8", "kv_cache_dtype": "fp8"}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}


def _setup(source: str, model: str, gpu: str, cards: int, weights: str = "16-bit") -> Setup:
    config = CONFIGS[model] | {"quantization_config": _NVFP4 if weights == "nvfp4" else None}
    flags = {"fp8": _FP8, "int4": {"quantize": "int4"}}.get(weights, {})
    name = f"{model} {weights}, {cards} x {gpu}, {source}"
    return Setup.of(name, config, gpu, tensor_parallel_size=cards, **flags)


def _prompt(setup: Setup, tokens: int, ms: float) -> Figure:
    starts = range(0, tokens, _CHUNK)
    steps = [StepWork(0, 0).with_prompt(start, min(_CHUNK, tokens - start)) for start in starts]
    return Figure(setup, f"prompt of {tokens}", ms, lambda curve: sum(map(curve.device_ms, steps)))


def _stream(setup: Setup, prompt: int, output: int, ms: float) -> Figure:
    work = StepWork(1, prompt + output / 2)
    return Figure(setup, f"1 decode after {prompt}", ms, lambda curve: curve.device_ms(work))


def _batch(setup: Setup, ms: float) -> Figure:
    """vLLM's latency test: 8 requests at once, of 32 tokens in and 128 out."""
    prompts, decodes = StepWork(0, 0, 8, 8 * 32, 8 * attended(0, 32)), StepWork(8, 8 * 96)
    return Figure(
        setup, "8 x 32/128", ms, lambda curve: curve.step_ms(prompts) + 127 * curve.step_ms(decodes)
    )


def _throughput(setup: Setup, prompt: int, output: int, per_s: float, streams: int = 0) -> Figure:
    """The time for each output token. Without `streams`, as many requests run as the pool holds."""
    held = setup.pool.blocks // setup.pool.layout.peak_blocks(prompt + output, _CHUNK)
    running = streams or min(held, _MOST_DECODES)
    decodes = StepWork(running, running * (prompt + output / 2))
    prompts_a_step = running / output
    # Where less than one prompt arrives in a step, that share of the steps carry a whole one.
    share, prompts = min(prompts_a_step, 1), max(prompts_a_step, 1)
    mixed = StepWork(
        running, decodes.decode_context, 1, round(prompts * prompt), prompts * attended(0, prompt)
    )

    def timing(curve: StepCurve) -> float:
        return (share * curve.device_ms(mixed) + (1 - share) * curve.device_ms(decodes)) / running

    return Figure(setup, f"{streams or 'full'} x {prompt}/{output}", 1000 / per_s, timing)


def fitted() -> Iterator[Figure]:
    yield _batch(_setup("vLLM's CI", "llama-3-70b", "h200", 4), 2077.53)
    setup = _setup("NIM", "llama-3-70b", "h100", 2, "fp8")
    yield from (_prompt(setup, 500, 47.77), _prompt(setup, 5000, 406.77))
    yield from (_stream(setup, 500, 2000, 18.91), _throughput(setup, 5000, 500, 623.4, 25))
    setup = _setup("TensorRT-LLM 0.5", "llama-2-7b", "h100", 1, "fp8")
    yield from (_prompt(setup, 128, 7), _prompt(setup, 2048, 36))
    setup = _setup("TensorRT-LLM 0.5", "llama-2-70b", "a100", 4)
    yield from (_prompt(setup, 128, 47), _prompt(setup, 2048, 377))
    setup = _setup("TensorRT-LLM 1.0", "llama-3.1-405b", "h100", 8, "fp8")
    yield from (_throughput(setup, 2048, 128, 453), _throughput(setup, 1000, 1000, 2919))


def held_out() -> Iterator[Figure]:
    yield _batch(_setup("vLLM's CI", "mixtral-8x7b", "h200", 2), 1917.44)
    yield _batch(_setup("vLLM's CI", "llama-3.1-8b", "h200", 1), 833.421)
    setup = _setup("TensorRT-LLM 0.5", "llama-2-70b", "h100", 4, "fp8")
    yield from (_prompt(setup, 128, 26), _prompt(setup, 2048, 109))
    for model, gpu, cards, prompt_heavy, even in (
        ("llama-3.1-8b", "h100", 1, 3450, 15_220),
        ("llama-3-70b", "h200", 1, 442, 2909),
        ("llama-3.1-405b", "h200", 8, 456, 3330),
    ):
        setup = _setup("TensorRT-LLM 1.0", model, gpu, cards, "fp8")
        yield _throughput(setup, 2048, 128, prompt_heavy)
        yield _throughput(setup, 1000, 1000, even)


def unchecked() -> Iterator[Figure]:
    """Single figures for set-ups that estimates call unchecked. They are too few to state an
    error."""
    setup = _setup("TensorRT-LLM 0.5", "llama-2-7b", "l40s", 1, "fp8")
    yield from (_prompt(setup, 128, 14), _prompt(setup, 2048, 73))
    setup = _setup("TensorRT-LLM 1.0", "llama-3-70b", "b200", 1, "nvfp4")
    yield from (_throughput(setup, 2048, 128, 1339), _throughput(setup, 1000, 1000, 7007))
    setup = _setup("vLLM 0.8", "deepseek-v3", "h200", 8, "int4")
    yield from (_stream(setup, 2, 2000, 1000 / 61.5), _stream(setup, 63_000, 2000, 1000 / 54.3))
