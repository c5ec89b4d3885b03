"""Loads a model and builds its executor, from the engine's options."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.eos import read_eos_tokens
from engine_bridge.checkpoint.locate import locate
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import tensor_sizes
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.meters import is_out_of_memory, return_freed_memory
from engine_bridge.native.runtime.placement import choose_placement, replica_device
from engine_bridge.native.runtime.sources import TensorSource, as_stored, file_source
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.launch import OnLoading
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.budget import MemoryPlan, plan_memory
from engine_bridge.sizing.host import allowed_cpus, usable_cores
from engine_bridge.sizing.placement import Placement
from engine_bridge.step.executor import Executor, ExecutorInfo
from engine_bridge.support.display import byte_size

_THREADS_PER_CPU = 16  # far more than can help, and far fewer than make OpenMP abort


def load_executor(
    options: EngineOptions, policy: Policy, progress: OnLoading | None = None, replica: int = 0
) -> Executor:
    report = progress or (lambda text, fraction: None)
    folder = locate(options.model, weights=True, progress=report)
    threads = options.threads or max(1, usable_cores() // options.replicas)
    if threads > (most := _THREADS_PER_CPU * (os.cpu_count() or 1)):
        raise BadInput(f"--threads must be at most {most} on this machine, not {threads}")
    on_cpu = replica_device(options.device, replica).type == "cpu"
    load = partial(_load, folder, options, policy, report, replica, threads)
    if on_cpu and threads * options.replicas >= allowed_cpus():
        return load(None)  # no core is left to plan on, and a hand-off would only cost time
    # OpenMP keeps a team for each thread that calls it, and two teams slow each other down. So the
    # thread that will run the steps does the loading too.
    thread = ThreadPoolExecutor(1, "steps")
    return thread.submit(load, thread).result()


def _load(
    folder: Path,
    options: EngineOptions,
    policy: Policy,
    progress: OnLoading,
    replica: int,
    threads: int,
    thread: ThreadPoolExecutor | None,
) -> Executor:
    torch.set_num_threads(threads)
    shape = as_stored(folder, read_shape(folder))
    eos_tokens = frozenset(t for t in read_eos_tokens(folder) if 0 <= t < shape.vocab_size)
    source = _reporting(file_source(folder, shape), shape, progress)
    progress("Checking the kernels", None)
    placement, backend_class = choose_placement(shape, options, replica)
    plan = plan_memory(shape, placement, options, policy)
    info = executor_info(options.model, shape, eos_tokens, placement, plan)
    try:
        backend = backend_class(BackendConfig.of(shape, info), source)
        progress("Preparing steps", None)
        executor = backend.executor(info, thread)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise BadInput(
            f"{placement.device} ran out of memory for {byte_size(plan.weights_bytes)} of weights "
            f"and a KV pool of {byte_size(plan.pool_bytes)}; lower --kv-cache-memory-bytes"
        ) from None
    return_freed_memory()
    return executor


def executor_info(
    model: str,
    shape: ModelShape,
    eos_tokens: frozenset[int],
    placement: Placement,
    plan: MemoryPlan,
) -> ExecutorInfo:
    return ExecutorInfo(
        model=model,
        device=placement.device,
        dtype=placement.dtype,
        kernels=placement.kernels,
        quantize=placement.quantize,
        vocab_size=shape.vocab_size,
        eos_tokens=eos_tokens,
        max_model_len=plan.max_model_len,
        max_chunk=plan.max_chunk,
        max_seats=plan.max_seats,
        draft_tokens=plan.draft_tokens,
        layout=plan.layout,
        blocks=plan.blocks,
        notices=placement.notices + plan.notices,
        defaults=plan.defaults,
    )


def _reporting(source: TensorSource, shape: ModelShape, progress: OnLoading) -> TensorSource:
    total, reads = len(tensor_sizes(shape)), count(1)

    def read(name: str) -> Tensor:
        if (done := next(reads)) % 16 == 1 or done == total:
            progress("Loading weights", min(done / total, 1))
        return source(name)

    return read
