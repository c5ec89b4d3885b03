"""What the plug-in reads and sets on vLLM's objects, as types. Most of it is private to vLLM.

A name that only some releases have is not here: it is read with `getattr` where it is used.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Protocol


class Placeholder(Protocol):
    offset: int
    length: int


class MultimodalInput(Protocol):
    identifier: str
    mm_position: Placeholder


class LoraRequest(Protocol):
    lora_int_id: int
    lora_name: str


class StructuredOutput(Protocol):
    grammar: object | None  # None while it compiles


class Request(Protocol):
    request_id: str
    status: Enum
    priority: int
    arrival_time: float
    trace_headers: Mapping[str, str] | None
    max_tokens: int
    resumable: bool  # a streaming-input session
    prompt_token_ids: Sequence[int] | None
    output_token_ids: Sequence[int]
    _all_token_ids: Sequence[int]  # in newer releases an array, which hashes without a copy
    prompt_embeds: object | None
    cache_salt: str | None
    num_prompt_tokens: int
    num_output_tokens: int
    num_tokens: int
    num_tokens_with_spec: int
    num_computed_tokens: int
    num_output_placeholders: int
    num_preemptions: int
    next_decode_eligible_step: int
    mm_features: Sequence[MultimodalInput]
    lora_request: LoraRequest | None
    structured_output_request: StructuredOutput | None

    def is_finished(self) -> bool: ...


class RequestQueue(Protocol):
    def add_request(self, request: Request) -> None: ...
    def prepend_request(self, request: Request) -> None: ...
    def remove_request(self, request: Request) -> None: ...
    def remove_requests(self, requests: Iterable[Request]) -> None: ...
    def __iter__(self) -> Iterator[Request]: ...


class SchedulerOutput(Protocol):
    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_spec_decode_tokens: dict[str, list[int]]
    scheduled_new_reqs: Sequence[object]
    preempted_req_ids: set[str] | None


class RequestOutput(Protocol):
    request_id: str
    new_token_ids: list[int]
    finish_reason: Enum | None


class EngineCoreOutputs(Protocol):
    outputs: list[RequestOutput]


StepResults = Mapping[int, EngineCoreOutputs]  # by API server


class IterationRecord(Protocol):
    iteration_index: int
    elapsed_ms: float


class BlockPool(Protocol):
    num_gpu_blocks: int

    def get_num_free_blocks(self) -> int: ...


class KVCacheManager(Protocol):
    block_pool: BlockPool


class KVCacheConfig(Protocol):
    kv_cache_groups: Sequence[object]


class SchedulerConfig(Protocol):
    scheduler_cls: object
    async_scheduling: bool
    enable_chunked_prefill: bool
    disable_chunked_mm_input: bool
    long_prefill_token_threshold: int


class CacheConfig(Protocol):
    block_size: int
    enable_prefix_caching: bool


class ParallelConfig(Protocol):
    pipeline_parallel_size: int
    data_parallel_size: int


class ModelConfig(Protocol):
    runner_type: str


class SpeculativeConfig(Protocol):
    num_speculative_tokens: int


class LoraConfig(Protocol):
    max_loras: int


class ObservabilityConfig(Protocol):
    enable_logging_iteration_details: bool


class VllmConfig(Protocol):
    model_config: ModelConfig
    scheduler_config: SchedulerConfig
    cache_config: CacheConfig
    parallel_config: ParallelConfig
    observability_config: ObservabilityConfig
    speculative_config: SpeculativeConfig | None
    lora_config: LoraConfig | None
    kv_transfer_config: object | None


class Scheduler(Protocol):
    vllm_config: VllmConfig
    scheduler_config: SchedulerConfig
    kv_cache_config: KVCacheConfig
    kv_cache_manager: KVCacheManager
    connector: object | None
    requests: dict[str, Request]
    running: list[Request]
    waiting: RequestQueue
    finished_req_ids: set[str]
    finished_recving_kv_req_ids: set[str]
    pause_state: Enum
    current_step: int
    block_size: int
    max_model_len: int
    max_num_running_reqs: int
    max_num_active_reqs: int
    max_num_scheduled_tokens: int

    def get_request_counts(self) -> tuple[int, int]: ...


class CoupledEngineCore(Protocol):
    step_counter: int  # the same on all ranks that step together


def tokens_per_decode(config: VllmConfig) -> int:
    """The most tokens that one decode takes of a step's budget."""
    drafts = config.speculative_config
    return 1 + (drafts.num_speculative_tokens if drafts else 0)
