"""An engine core: load the model, then step until the API server leaves."""

import gc
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from engine_bridge.core.guided import GuidedEngine
from engine_bridge.native.engine_core.channel import ApiServerGone, Channel
from engine_bridge.native.engine_core.lockstep import Lockstep
from engine_bridge.native.engine_core.loop import (
    CompileGuide,
    Independent,
    StepLoop,
    Stepping,
    longest_request,
)
from engine_bridge.native.engine_core.wire import BrokenLink, EngineCoreConfig, GpuReading, Ready
from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.protocol.launch import Ended, Loading
from engine_bridge.step.executor import Executor, ExecutorInfo
from engine_bridge.support.children import read_config, when_parent_leaves
from engine_bridge.support.clocks import RealClock

GPU_READING_SECONDS = 1.0


def _load(config: EngineCoreConfig, channel: Channel) -> tuple[Executor, str | None]:
    """The executor, and the folder of its tokenizer."""
    options, policy = config.options, config.policy
    if options.simulate:
        from engine_bridge.simulator.estimate import simulated_cost
        from engine_bridge.simulator.executor import SimulatedExecutor

        cost = simulated_cost(options, policy)
        return SimulatedExecutor(cost, options, policy, RealClock()), None
    if options.target == "vllm":
        raise BadInput("--target vllm does not apply to our engine; give --vllm, or --simulate GPU")

    def progress(text: str, fraction: float | None) -> None:
        channel.send(Loading(text, fraction))

    progress("Loading torch", None)
    from engine_bridge.checkpoint.locate import locate_offline
    from engine_bridge.native.runtime.loading import load_executor

    # Cores and GPUs are shared out among this machine's replicas only.
    local = options.model_copy(update={"replicas": config.local_replicas})
    executor = load_executor(local, policy, progress, config.local_replica)
    return executor, str(locate_offline(options.model, weights=False))


def _guide_compiler(folder: str, info: ExecutorInfo) -> CompileGuide:
    from engine_bridge.checkpoint.vocabulary import read_tokenizer
    from engine_bridge.native.grammar.guides import GuideMaker

    return GuideMaker(read_tokenizer(Path(folder)), info.vocab_size, info.eos_tokens).start


def _report_gpu(device: str, channel: Channel) -> None:
    from engine_bridge.native.runtime.gpu_status import gpu_readings

    with suppress(ApiServerGone):
        for reading in gpu_readings(device):
            channel.send(GpuReading(reading))
            time.sleep(GPU_READING_SECONDS)


def _serve(config: EngineCoreConfig, channel: Channel) -> None:
    executor, folder = _load(config, channel)
    options, info = config.options, executor.info
    policy = config.policy.over(info.defaults)
    tokenizer = load_tokenizer(folder, info.vocab_size)
    compile_guide = _guide_compiler(folder, info) if folder else None
    engine = GuidedEngine(
        executor, policy, RealClock(config.origin), config.replica, options.scheduler_cls
    )
    engine.record_prefixes()
    stepping: Stepping = Independent(engine)
    if options.lockstep:
        from engine_bridge.native.runtime.group import Group

        channel.send(Loading("Waiting for the other replicas", None))
        group = Group(config.rendezvous, config.replica, options.replicas, info.device)
        stepping = Lockstep(engine, group.gather, config, options.share_timings)
    channel.send(Ready(info, engine.ceilings, folder, longest_request(engine), engine.status()))
    if info.device.startswith("cuda"):
        threading.Thread(target=_report_gpu, args=(info.device, channel), daemon=True).start()
    # A full collection would otherwise walk all of torch in the middle of some step.
    gc.collect()
    gc.freeze()
    try:
        StepLoop(engine, stepping, channel, tokenizer, compile_guide).run()
    except (ApiServerGone, StepdeckError, BrokenLink):
        raise
    except Exception as error:  # its message may quote a request, and the cause goes into events
        sys.excepthook(type(error), error, error.__traceback__)
        raise StepdeckError(f"{type(error).__name__}; the engine's log has more") from None


def main() -> int:
    # A service manager signals every process; this one must go on while the API server drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    config = read_config(EngineCoreConfig)
    when_parent_leaves(lambda: os._exit(0))
    channel = Channel(socket.socket(fileno=config.fd), config.link_key)
    try:
        _serve(config, channel)
    except ApiServerGone:
        return 0
    except (StepdeckError, BrokenLink) as error:
        ended = Ended(str(error), bad_input=isinstance(error, BadInput))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        ended = Ended(f"{type(error).__name__}: {error}")
    with suppress(ApiServerGone):
        channel.send(ended)
    return 1


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    # Teardown could wait for a step that hangs, or for a replica that is gone.
    os._exit(code)
