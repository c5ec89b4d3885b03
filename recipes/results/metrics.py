"""Every metric's name, unit and direction. docs/metrics.md defines them."""

from dataclasses import dataclass
from typing import Literal, get_args

Direction = Literal["higher", "lower"]

# How a request can end for its client. Their counts add up to `requests`.
CallEnding = Literal[
    "completed", "cancelled", "rejected", "failed", "timeout", "oom", "unsupported", "zero_output"
]
ENDINGS: tuple[CallEnding, ...] = get_args(CallEnding)
FAILURES = ENDINGS[2:]

BATCHED_CHUNK_TOKENS = 1.05  # with more `tokens_per_chunk`, ITL is a gap between chunks
LATENCIES = ("ttft", "tpot", "itl", "e2e")
PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


@dataclass(frozen=True)
class Metric:
    label: str
    unit: Literal["", "ms", "s", "tok", "tok/s", "req/s", "share", "bytes"]
    better: Direction | None  # None where neither way is good in itself
    # No client feels it: four short steps may serve better than one long one. So `better` holds
    # only where a criterion, a goal or `decide_by` asks for it.
    on_request: bool = False


CLIENT_METRICS = {
    "requests": Metric("requests", "", None),
    "completed": Metric("completed", "", "higher"),
    "cancelled": Metric("cancelled", "", None),
    **{name: Metric(name.replace("_", " "), "", "lower") for name in FAILURES},
    "prompt_tokens": Metric("prompt tokens", "tok", None),
    "output_tokens": Metric("output tokens", "tok", None),
    "asked_prompt_tokens": Metric("prompt tokens asked", "tok", None),
    "asked_output_tokens": Metric("output tokens asked", "tok", None),
    "duration_s": Metric("duration", "s", "lower"),
    "output_tokens_per_s": Metric("throughput", "tok/s", "higher"),
    "requests_per_s": Metric("request rate", "req/s", "higher"),
    "goodput_per_s": Metric("goodput", "req/s", "higher"),
    "goodput_share": Metric("within limits", "share", "higher"),
    **{
        f"{latency}_{level}_ms": Metric(f"{latency.upper()} {level}", "ms", "lower")
        for latency in LATENCIES
        for level in PERCENTILES
    },
    "injected_ttft_p50_ms": Metric("injected TTFT p50", "ms", "lower"),
    "tokens_per_chunk": Metric("tokens per chunk", "", None),
    "asked_qps": Metric("rate asked", "req/s", None),
    "achieved_qps": Metric("rate achieved", "req/s", None),
    "send_delay_p50_ms": Metric("send delay p50", "ms", "lower"),
    "send_delay_max_ms": Metric("send delay max", "ms", "lower"),
    "peak_concurrency": Metric("peak concurrency", "", None),
}

STEP_METRICS = {
    "steps": Metric("steps", "", "lower", on_request=True),
    "decode_only_steps": Metric("decode-only steps", "", "lower", on_request=True),
    "prefill_steps": Metric("prefill steps", "", "lower", on_request=True),
    "copacked_steps": Metric("co-packed steps", "", None),
    "contended_steps": Metric("contended steps", "", "lower", on_request=True),
    "stall_steps": Metric("stall steps", "", "lower", on_request=True),
    "stall_total_ms": Metric("total stall time", "ms", "lower"),
    "stall_p50_ms": Metric("stall p50", "ms", "lower"),
    "stall_p99_ms": Metric("stall p99", "ms", "lower"),
    "stall_max_ms": Metric("longest stall", "ms", "lower"),
    "decode_step_p50_ms": Metric("decode step p50", "ms", "lower"),
    "decode_step_p99_ms": Metric("decode step p99", "ms", "lower"),
    "schedule_p99_ms": Metric("scheduling p99", "ms", "lower"),
    "prefill_tokens_per_s": Metric("prefill speed", "tok/s", "higher"),
    "decode_tokens_per_s": Metric("decode speed", "tok/s", "higher"),
    "prefill_share": Metric("prefill share", "share", None),
    "retractions": Metric("retractions", "", "lower"),
    "cached_tokens": Metric("cached tokens", "tok", "higher"),
    "acceptance_rate": Metric("drafts accepted", "share", None),
    "tokens_per_decode": Metric("tokens per decode", "", None),
    "peak_running": Metric("peak running", "", "higher", on_request=True),
    "peak_memory_bytes": Metric("peak memory", "bytes", "lower"),
}

METRICS = CLIENT_METRICS | STEP_METRICS

# Measured on the wall clock even in a simulation, so never the same twice.
WALL_CLOCK_METRICS = frozenset({"schedule_p99_ms"})
