"""How vLLM was started, in stepdeck's terms: its policy, its ceilings and what cannot change."""

from collections.abc import Mapping

from engine_bridge.protocol.policy import SHARE_KEYS, Ceilings, Policy
from engine_bridge.protocol.status import Capabilities
from engine_bridge.scheduling.pacing.registry import decode_priorities
from engine_bridge.vllm_plugin.interface import Scheduler, VllmConfig
from engine_bridge.vllm_plugin.wire import RankDescription

PACING_KEYS = (
    "prefill_compute_share",
    "prefill_schedule_interval",
    "decode_priority",
    "stretch",
    "step_ms",
)
ORDER_KEYS = ("short_first", *SHARE_KEYS)
# The policy keys that the plug-in can switch. Any other key is fixed until it is listed here.
SUPPORTED_KEYS = ("chunk", "max_num_seqs", *ORDER_KEYS, *PACING_KEYS)

ALWAYS_FIXED = {
    "overlap": "vLLM sets it at start, by --async-scheduling or --no-async-scheduling",
    "prefix_caching": "vLLM sets it at start, by --enable-prefix-caching or its --no- form",
    "admission": "vLLM reserves no output, and preempts when its pool is full",
}


def ranks_are_coupled(config: VllmConfig) -> bool:
    """Whether data-parallel ranks step together, as those of an expert model do. vLLM makes each
    independent rank a data-parallel group of one."""
    return config.parallel_config.data_parallel_size > 1


def has_device_times(config: VllmConfig, collects_stats: bool) -> bool:
    """Whether vLLM times each step on the GPU, in records that can be matched to our steps.

    Its timer also numbers the idle steps of coupled ranks, which never reach the scheduler.
    """
    timed = getattr(config, "gpu_iteration_timing", False)
    return bool(timed and collects_stats and not ranks_are_coupled(config))


def failure_notices(why_failed: Mapping[str, str]) -> list[str]:
    """A sentence for each cause for which supported keys cannot be switched."""
    keys_by_cause: dict[str, list[str]] = {}
    for key, cause in why_failed.items():
        keys_by_cause.setdefault(cause, []).append(key)
    if why_failed.keys() >= set(SUPPORTED_KEYS):
        return [f"Recording only: {'; '.join(keys_by_cause)}"]
    return [f"Cannot switch {', '.join(keys)}: {cause}" for cause, keys in keys_by_cause.items()]


def describe(scheduler: Scheduler, why_unproven: Mapping[str, str]) -> RankDescription:
    """`why_unproven` has the keys that failed the proof at start."""
    config, options = scheduler.vllm_config, scheduler.scheduler_config
    policy = Policy(
        chunk=scheduler.max_num_scheduled_tokens,
        max_num_seqs=getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs),
        prefill_schedule_interval=getattr(options, "prefill_schedule_interval", 1),
        admission="estimate",
        overlap=bool(options.async_scheduling),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
    )
    why_fixed = {
        key: ALWAYS_FIXED.get(key, "the plug-in for vLLM does not support it")
        for key in Policy.model_fields
        if key not in SUPPORTED_KEYS
    }
    why_fixed |= dict(why_unproven) | _fixed_by_flags(scheduler)
    on_device = has_device_times(config, getattr(scheduler, "collect_stats", False))
    return RankDescription(
        stock_policy=policy,
        ceilings=Ceilings(
            max_chunk=policy.chunk,
            max_seats=scheduler.max_num_running_reqs,
            decode_priorities=decode_priorities(),
        ),
        capabilities=Capabilities(
            why_fixed=why_fixed,
            stop_after=False,
            step_time="device" if on_device else "host",
            outside_cache=config.kv_transfer_config is not None,
        ),
        block_tokens=scheduler.block_size,
        notices=failure_notices(why_unproven),
    )


def _fixed_by_flags(scheduler: Scheduler) -> dict[str, str]:
    config, options, fixed = scheduler.vllm_config, scheduler.scheduler_config, {}
    if ranks_are_coupled(config):
        fixed["prefill_compute_share"] = "these ranks step together, and do not share their timings"
    if getattr(scheduler, "cache_aware_window", 0):
        cause = "vLLM orders its queue itself, by --cache-aware-admission-window"
        fixed |= dict.fromkeys(ORDER_KEYS, cause)
    if getattr(options, "enable_prefill_hold", False):
        fixed |= dict.fromkeys(PACING_KEYS, "vLLM paces prompts itself, by --enable-prefill-hold")
    if not options.enable_chunked_prefill:
        fixed |= dict.fromkeys(["chunk", *PACING_KEYS], "vLLM runs without chunked prefill")
    if config.model_config.runner_type == "pooling":
        fixed |= dict.fromkeys(PACING_KEYS, "a pooling model has no decodes to protect")
    return fixed
