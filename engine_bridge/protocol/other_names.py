"""Names that users bring from vLLM or from earlier schedulers, each with the key that we have."""

from collections.abc import Callable

# Fields of earlier fairness schedulers, each with the key that took over its job.
RETIRED = {
    "fairness_engine": "prefill_compute_share",
    "max_num_prefill_tokens_per_step": "chunk",
    "max_num_partial_prefills": "chunk",
    "decode_prefill_min_decode_steps": "prefill_schedule_interval",
    "decode_prefill_max_wait_ms": "prefill_compute_share",
}

_SAME = "means the same"
_PROMPT_TOKENS_ONLY = "counts only a step's prompt tokens, not its decodes"
_NGRAM_ONLY = "is the number of speculative tokens; the only method is ngram"

# vLLM's name, with our nearest key and how that differs. They are refused, not translated, because
# the same value would seldom have the same effect.
VLLM_NAMES = {
    "max_num_batched_tokens": ("chunk", _PROMPT_TOKENS_ONLY),
    "max_num_scheduled_tokens": ("chunk", _PROMPT_TOKENS_ONLY),
    "long_prefill_token_threshold": (
        "chunk",
        "limits all of a step's prompts together, not each one; short_first lets short ones pass",
    ),
    "enable_chunked_prefill": ("chunk", "sizes the chunks; prefill is always chunked"),
    "max_num_active_seqs": ("max_num_seqs", "can be switched while the engine runs"),
    "enable_prefix_caching": ("prefix_caching", _SAME),
    "async_scheduling": ("overlap", _SAME),
    "scheduling_policy": (
        "short_first",
        "orders prompts by length, and fair_share by tenant; 0 is first come, first served",
    ),
    "scheduler_reserve_full_isl": ("admission", "reserves blocks for the output too"),
    "data_parallel_size": ("replicas", "steps each rank alone, unless lockstep is on"),
    "quantization": ("quantize", "names a precision, not a method"),
    "gpu_memory_utilization": (
        "kv_cache_memory_bytes",
        "is the size of the KV pool alone, not a share of the GPU",
    ),
    "num_gpu_blocks_override": ("kv_tokens", "counts tokens, not blocks"),
    "speculative_config": ("draft_tokens", _NGRAM_ONLY),
    "spec_tokens": ("draft_tokens", _NGRAM_ONLY),
    "num_speculative_tokens": ("draft_tokens", _NGRAM_ONLY),
    "max_num_queued_reqs": ("max_queue", "does not count the requests that fit the batch slots"),
    "max_num_queued_tokens": (
        "max_queued_tokens",
        "counts all tokens of open requests, not only prompts that wait for prefill",
    ),
}


def our_name_for(key: str, spelt: Callable[[str], str] = str) -> str | None:
    """What to use in place of `key`, if it is one of these names. `spelt` writes a key out."""
    if key in RETIRED:
        return f"{spelt(key)} is retired; use {spelt(RETIRED[key])}"
    if key not in VLLM_NAMES:
        return None
    ours, difference = VLLM_NAMES[key]
    return f"{spelt(key)} is vLLM's name; use {spelt(ours)}, which {difference}"
