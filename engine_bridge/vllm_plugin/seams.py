"""The names in vLLM without which the plug-in cannot record, checked at each start.

What steering needs is not listed: `proof.py` tries it.
"""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping

import msgspec

RequiredNames = Mapping[str, str]  # for each class, the names that it must have

RECORDING: RequiredNames = {
    "vllm.v1.core.sched.scheduler:Scheduler": "schedule update_from_output add_request"
    " finish_requests get_request_counts requests running finished_req_ids kv_cache_manager"
    " kv_cache_config block_size max_num_scheduled_tokens max_num_running_reqs connector"
    " finished_recving_kv_req_ids pause_state",
    "vllm.v1.request:Request": "num_computed_tokens num_prompt_tokens num_tokens num_output_tokens"
    " max_tokens prompt_token_ids output_token_ids status is_finished priority resumable"
    " lora_request structured_output_request trace_headers"
    " _all_token_ids cache_salt prompt_embeds mm_features",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens total_num_scheduled_tokens"
    " preempted_req_ids scheduled_spec_decode_tokens",
    "vllm.v1.engine.core:EngineCoreProc": "_invoke_utility_method",  # which awaits a future
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "allocate_slots block_pool",
    "vllm.v1.core.block_pool:BlockPool": "num_gpu_blocks get_num_free_blocks",
    "vllm.v1.engine:EngineCoreOutput": "request_id new_token_ids finish_reason",
}
FRONT_END: RequiredNames = {
    "vllm.v1.engine.async_llm:AsyncLLM": "engine_core output_processor reset_prefix_cache",
    "vllm.v1.engine.core_client:AsyncMPClient": "core_engines _call_utility_async"
    " add_request_async engine_ranks_managed",
    "vllm.v1.engine.output_processor:OutputProcessor": "process_outputs",
    "vllm.v1.engine.output_processor:OutputProcessorOutput": "reqs_to_abort",
    "vllm.v1.engine:EngineCoreRequest": "request_id external_req_id prompt_token_ids"
    " priority trace_headers",
}


class CompatibilityReport(msgspec.Struct):
    version: str
    cannot_record: str | None


def check(*needed: RequiredNames) -> CompatibilityReport:
    """Whether the installed vLLM has all these seams."""
    from vllm import __version__ as version

    missing = [name for seams in needed for name in _missing(seams)]
    return CompatibilityReport(
        version, f"vLLM {version} has no {', '.join(missing)}" if missing else None
    )


def _missing(seams: RequiredNames) -> Iterator[str]:
    for place, names in seams.items():
        module, _, class_name = place.partition(":")
        try:
            kind = getattr(importlib.import_module(module), class_name)
            # An instance's own attributes show only in the source of its class's module.
            homes = {inspect.getmodule(base) for base in kind.__mro__ if "vllm" in base.__module__}
            source = "".join(inspect.getsource(home) for home in homes if home)
        except (ImportError, AttributeError, OSError):
            yield f"{module}.{class_name}"
            continue
        assigned = set(re.findall(r"self\.(\w+)(?::[^=\n]+)? =", source))
        known = {*dir(kind), *inspect.get_annotations(kind), *assigned}
        yield from (f"{class_name}.{name}" for name in names.split() if name not in known)
