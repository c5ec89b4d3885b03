"""Asks a child process, which may import torch, what the engine would run on."""

import subprocess
import sys
from typing import Any

import msgspec

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.sizing.placement import Placement


class ProbeRequest(msgspec.Struct):
    shape: ModelShape
    options: dict[str, Any]


class Gpu(msgspec.Struct):
    name: str
    memory_bytes: int


class ProbeResult(msgspec.Struct):
    torch: str
    cuda: str | None  # the version that torch was built for
    gpus: list[Gpu]
    target: Placement | None = None
    refusal: str = ""  # why there is no target
    instructions: str | None = None  # the variant of the CPU kernels


def probe(shape: ModelShape, options: EngineOptions) -> ProbeResult:
    question = ProbeRequest(shape, options.model_dump(mode="json", exclude_unset=True))
    child = subprocess.run(
        [sys.executable, "-P", "-m", "engine_bridge.native.runtime.probe"],
        input=msgspec.json.encode(question),
        capture_output=True,
        check=False,
    )
    if child.returncode:
        complaint = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = complaint or f"exit status {child.returncode}"
        raise Unavailable(f"the runtime does not start ({cause}); reinstall stepdeck and torch")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=ProbeResult)
