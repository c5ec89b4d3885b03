"""How vLLM was started, in stepdeck's words: its policy, its ceilings and what cannot change."""

from typing import Any

from engine_bridge.protocol.policy import PACING_OFF, Ceilings, Policy
from engine_bridge.protocol.status import Capabilities
from engine_bridge.scheduling.pacing.registry import decode_priorities
from engine_bridge.vllm_plugin.wire import RankDescription

ALWAYS_FIXED = {
    "overlap": "vLLM sets it at start, by --async-scheduling or --no-async-scheduling",
    "prefix_caching": "vLLM sets it at start, by --enable-prefix-caching or its --no- form",
    "admission": "vLLM reserves no output, and preempts when its pool is full",
}


def ranks_are_coupled(config: Any) -> bool:
    """Data-parallel ranks of an expert model step together. vLLM makes each of the others a
    data-parallel group of one."""
    return bool(config.parallel_config.data_parallel_size > 1)


def describe(scheduler: Any, config: Any, cannot_steer: str | None) -> RankDescription:
    options, fixed = config.scheduler_config, dict(ALWAYS_FIXED)
    policy = Policy(
        chunk=scheduler.max_num_scheduled_tokens,
        max_num_seqs=getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs),
        prefill_schedule_interval=getattr(options, "prefill_schedule_interval", 1),
        admission="estimate",
        overlap=bool(options.async_scheduling),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
    )
    if ranks_are_coupled(config):
        fixed["prefill_compute_share"] = "these ranks step together, and do not share their timings"
    if not options.enable_chunked_prefill:
        fixed |= dict.fromkeys(["chunk", *PACING_OFF], "vLLM runs without chunked prefill")
    if cannot_steer:
        fixed = dict.fromkeys(Policy.model_fields, cannot_steer)
    # vLLM's timer also counts coupled ranks' idle steps, which never reach the scheduler.
    on_device = getattr(config, "gpu_iteration_timing", False) and not ranks_are_coupled(config)
    return RankDescription(
        stock_policy=policy,
        ceilings=Ceilings(
            max_chunk=policy.chunk,
            max_seats=scheduler.max_num_running_reqs,
            decode_priorities=decode_priorities(),
        ),
        capabilities=Capabilities(
            fixed_keys=list(fixed),
            why_fixed=fixed,
            stop_after=False,
            step_time="device" if on_device else "host",
            outside_cache=config.kv_transfer_config is not None,
        ),
        block_tokens=scheduler.block_size,
        notices=[f"Recording only: {cannot_steer}"] if cannot_steer else [],
    )
