"""Run as a program, it tells a process that must not import torch what the engine would choose.

It reads a `Question` on stdin and prints an `Answer` as the last line of stdout.
"""

import sys

import msgspec
import torch

from engine_bridge.native.runtime.cpu.library import runnable_variants
from engine_bridge.native.runtime.placement import choose_placement
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.sizing.probe import Gpu, ProbeRequest, ProbeResult


def answer(question: ProbeRequest) -> ProbeResult:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found = ProbeResult(
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        gpus=[Gpu(gpu.name, gpu.total_memory) for gpu in gpus],
    )
    try:
        found.target, _ = choose_placement(question.shape, EngineOptions.parse(question.options))
    except BadInput as error:
        found.refusal = str(error)
    if found.target and found.target.kernels == "cpu":
        found.instructions = runnable_variants()[0]
    return found


if __name__ == "__main__":
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=ProbeRequest)
    print("\n" + msgspec.json.encode(answer(asked)).decode())
