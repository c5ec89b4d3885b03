"""Where and how one replica runs, as far as that is known without torch."""

import re
from dataclasses import dataclass

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions, Quantization


@dataclass(frozen=True, kw_only=True)
class Placement:
    device: str
    dtype: str
    kernels: str
    free_bytes: int
    notices: tuple[str, ...] = ()
    quantize: Quantization | None = None

    def __post_init__(self) -> None:
        if self.quantize and self.device != "cpu":
            raise BadInput(
                f"--quantize is for CPUs, and this engine would run on {self.device}: serve a "
                "quantised checkpoint with --vllm, or give --device cpu"
            )
        if self.quantize and self.kernels != "cpu":
            raise BadInput("; ".join(["--quantize needs the tuned CPU kernels", *self.notices]))


def named_device(name: str) -> tuple[str, int | None]:
    """auto, cpu or cuda, and the index if one is named."""
    match = re.fullmatch(r"(auto|cpu|cuda)|(cuda):([0-9]{1,4})", name.strip().lower())
    if match is None:
        raise BadInput(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return (match[1], None) if match[1] else (match[2], int(match[3]))


def tuned_kernels(options: EngineOptions, device_type: str) -> str:
    """The kernels that these options get on a complete install."""
    if options.kernels == "reference" or options.dtype == "float32":
        return "reference"
    return "cpu" if device_type == "cpu" else "triton"


def settle_dtype(options: EngineOptions, device_type: str, kernels: str) -> str:
    if options.dtype != "auto":
        return options.dtype
    # torch's own 16-bit products are ten times slower on a CPU without instructions for them.
    return "float32" if (device_type, kernels) == ("cpu", "reference") else "bfloat16"
