"""vLLM's KV pool, in blocks that each hold `block_size` tokens of all the model's layers."""

from engine_bridge.vllm_plugin.interface import Scheduler


class KvPool:
    """In a model with several KV cache groups, one of vLLM's blocks serves only one group. Its
    counts are then scaled, so that the pool has the size in tokens that vLLM itself logs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._vllm_blocks = self._pool.num_gpu_blocks - 1  # vLLM keeps one back for padding
        self.total_blocks = self._vllm_blocks
        tokens = getattr(scheduler.vllm_config.cache_config, "kv_cache_size_tokens", None)
        if tokens and len(scheduler.kv_cache_config.kv_cache_groups) > 1:
            self.total_blocks = tokens // scheduler.block_size

    def free_blocks(self) -> int:
        return self._pool.get_num_free_blocks() * self.total_blocks // max(1, self._vllm_blocks)

    def used_blocks(self) -> int:
        return self.total_blocks - self.free_blocks()
