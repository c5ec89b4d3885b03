"""A platform with no kernels, on which vLLM's real API server, engine core and scheduler run."""

from stand_in_costs import stand_in_cost
from vllm.platforms.cpu import CpuPlatform


def _nothing(cls, *arguments):
    pass


class StandInPlatform(CpuPlatform):
    import_kernels = classmethod(_nothing)
    register_triton_kernel_overrides = classmethod(_nothing)
    update_block_size_for_backend = classmethod(_nothing)

    @classmethod
    def get_device_communicator_cls(cls):
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def check_and_update_config(cls, config):
        """The CPU platform would turn asynchronous scheduling off."""
        config.parallel_config.worker_cls = "stand_in_worker.StandInWorker"
        if block_tokens := stand_in_cost().chunk_block_tokens:
            config.cache_config.block_size = block_tokens
