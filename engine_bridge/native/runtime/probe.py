"""The child process of sizing/probe.py: it prints a ProbeResult as its last line."""

import msgspec
import torch

from engine_bridge.native.runtime.cpu.library import runnable_variants
from engine_bridge.native.runtime.placement import choose_placement
from engine_bridge.protocol.errors import BadInput
from engine_bridge.sizing.probe import Gpu, ProbeRequest, ProbeResult
from engine_bridge.support.children import read_config


def probe_here(request: ProbeRequest) -> ProbeResult:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found = ProbeResult(
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        gpus=[Gpu(gpu.name, gpu.total_memory) for gpu in gpus],
    )
    try:
        found.placement, _ = choose_placement(request.shape, request.options)
    except BadInput as error:
        found.refusal = str(error)
    if found.placement and found.placement.kernels == "cpu":
        found.instructions = runnable_variants()[0]
    return found


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(probe_here(read_config(ProbeRequest))).decode())
