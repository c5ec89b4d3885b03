"""vLLM's KV pool, in blocks that each hold `block_size` tokens of all the model's layers."""

from engine_bridge.vllm_plugin.interface import Scheduler

_PARTIAL_SPECS = ("SlidingWindow", "ChunkedLocal", "Mamba")  # they do not keep every token


class KvPool:
    """In a model with several KV cache groups, one of vLLM's blocks serves only one group. Its
    counts are then scaled, so that the pool has the size in tokens that vLLM itself logs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._vllm_blocks = self._pool.num_gpu_blocks - 1  # vLLM keeps one back for padding
        self.total_blocks = self._vllm_blocks
        tokens = getattr(scheduler.vllm_config.cache_config, "kv_cache_size_tokens", None)
        groups = scheduler.kv_cache_config.kv_cache_groups
        kinds = [type(getattr(group, "kv_cache_spec", None)).__name__ for group in groups]
        self.is_hybrid = len(groups) > 1 or any(kind.startswith(_PARTIAL_SPECS) for kind in kinds)
        if tokens and len(groups) > 1:
            self.total_blocks = tokens // scheduler.block_size

    def free_blocks(self) -> int:
        return self._pool.get_num_free_blocks() * self.total_blocks // max(1, self._vllm_blocks)

    def used_blocks(self) -> int:
        return self.total_blocks - self.free_blocks()
