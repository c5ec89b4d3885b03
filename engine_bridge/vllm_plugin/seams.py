"""The parts of vLLM that the plug-in relies on. Most are private, so each start checks them.

Run as a program in vLLM's environment, it prints its findings for `stepdeck doctor`.
"""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping

import msgspec

# The plug-in has been run under every rule on these. On others it only records.
TESTED_VERSIONS = ("0.32", "0.35", "0.36")

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_REQUEST = "vllm.v1.request:Request"

Seams = Mapping[str, str]  # for each class, the names that it must have

RECORDING: Seams = {
    _SCHEDULER: "schedule update_from_output add_request finish_requests get_request_counts"
    " finished_req_ids kv_cache_manager block_size max_num_scheduled_tokens max_num_running_reqs",
    _REQUEST: "num_computed_tokens num_prompt_tokens num_tokens num_output_tokens max_tokens"
    " prompt_token_ids output_token_ids status is_finished priority",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens total_num_scheduled_tokens"
    " preempted_req_ids scheduled_spec_decode_tokens",
    "vllm.v1.engine.core:EngineCoreProc": "_invoke_utility_method",  # which awaits a future
    "vllm.v1.core.block_pool:BlockPool": "num_gpu_blocks get_num_free_blocks",
    "vllm.v1.engine:EngineCoreOutput": "request_id new_token_ids",
}
STEERING: Seams = {
    _SCHEDULER: "running waiting current_step max_num_active_reqs max_model_len",
    _REQUEST: "num_tokens_with_spec num_output_placeholders next_decode_eligible_step"
    " arrival_time num_preemptions",
    "vllm.v1.core.sched.request_queue:RequestQueue": "add_request prepend_request remove_request"
    " remove_requests",
}
FRONT_END: Seams = {
    "vllm.v1.engine.async_llm:AsyncLLM": "engine_core output_processor reset_prefix_cache",
    "vllm.v1.engine.core_client:AsyncMPClient": "core_engines _call_utility_async"
    " add_request_async",
    "vllm.v1.engine.output_processor:OutputProcessor": "process_outputs",
    "vllm.v1.engine.output_processor:OutputProcessorOutput": "reqs_to_abort",
    "vllm.v1.engine:EngineCoreRequest": "request_id external_req_id prompt_token_ids",
}


class SeamReport(msgspec.Struct):
    version: str
    cannot_record: str | None
    cannot_steer: str | None


def check(*needed: Seams) -> SeamReport:
    """`needed` are the seams without which this process cannot record."""
    from vllm import __version__ as version

    cannot_record = _complaint(version, [name for seams in needed for name in _missing(seams)])
    cannot_steer = cannot_record or _complaint(version, list(_missing(STEERING)))
    if not cannot_steer and ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        tested = " and ".join(TESTED_VERSIONS)
        cannot_steer = f"vLLM {version} is untested; stepdeck sets policies on {tested}"
    return SeamReport(version, cannot_record, cannot_steer)


def _complaint(version: str, missing: list[str]) -> str | None:
    return f"vLLM {version} has no {', '.join(missing)}" if missing else None


def _missing(seams: Seams) -> Iterator[str]:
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


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(check(RECORDING, FRONT_END)).decode())
