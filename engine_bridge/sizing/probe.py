"""Finds what the engine would run on, in a child process so that this one imports no torch."""

from importlib.util import find_spec

import msgspec

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.sizing.placement import Placement
from engine_bridge.support.children import Child


class ProbeRequest(msgspec.Struct):
    shape: ModelShape
    options: EngineOptions


class Gpu(msgspec.Struct):
    name: str
    memory_bytes: int


class ProbeResult(msgspec.Struct):
    torch: str
    cuda: str | None  # the version that torch was built for
    gpus: list[Gpu]
    placement: Placement | None = None
    refusal: str = ""  # why there is no placement
    instructions: str | None = None  # the variant of the CPU kernels


class NoTorch(Unavailable):
    """This is an install without our engine, such as the Dockerfile's."""


def require_torch(otherwise: str) -> None:
    if find_spec("torch") is None:
        raise NoTorch(
            "stepdeck's own engine needs torch, which is not installed. Run `pip install torch`, "
            f"or {otherwise}"
        )


def probe(shape: ModelShape, options: EngineOptions) -> ProbeResult:
    require_torch("plan for another machine with --device and --memory")
    lines: list[bytes] = []
    child = Child("engine_bridge.native.runtime.probe", ProbeRequest(shape, options), lines.append)
    if child.wait():
        cause = next(filter(None, reversed(child.last_lines)), f"it {child.how_it_ended}")
        raise Unavailable(f"the runtime does not start ({cause}); reinstall stepdeck and torch")
    return msgspec.json.decode(lines[-1], type=ProbeResult)
