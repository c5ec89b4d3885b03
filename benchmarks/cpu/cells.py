"""What is measured, and the ratio to llama.cpp that each cell must reach."""

import random
from dataclasses import dataclass
from typing import Literal

DECODE_STEPS = 32


@dataclass(frozen=True)
class Cell:
    kind: Literal["decode", "prefill", "serve"]
    streams: int
    prompt: int
    target: float
    output: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.streams}x{self.prompt}"


_CELLS = [
    Cell("decode", 1, 256, 1.1, DECODE_STEPS),
    Cell("decode", 1, 1024, 1.1, DECODE_STEPS),
    Cell("decode", 8, 256, 2.0, DECODE_STEPS),
    Cell("decode", 16, 256, 2.0, DECODE_STEPS),
    Cell("decode", 8, 1024, 2.0, DECODE_STEPS),
    Cell("decode", 16, 1024, 2.0, DECODE_STEPS),
    Cell("prefill", 1, 512, 1.2),
    Cell("prefill", 1, 2048, 1.5),
    Cell("serve", 16, 512, 1.3, 128),
]


@dataclass(frozen=True)
class Race:
    """One of our weight formats against the peer's of like size."""

    peer_weights: tuple[str, ...]
    cells: list[Cell]
    bandwidth_target: float | None  # of the limit, for one stream


def _quantized_cells(one_stream: float, prefill: float) -> list[Cell]:
    return [
        Cell("decode", 1, 256, one_stream, DECODE_STEPS),
        Cell("decode", 8, 256, 2.0, DECODE_STEPS),
        Cell("decode", 16, 256, 2.0, DECODE_STEPS),
        Cell("prefill", 1, 512, prefill),
    ]


# By the value of --quantize.
RACES: dict[Literal["int8", "int4"] | None, Race] = {
    None: Race(("bf16", "f16"), _CELLS, 0.8),
    "int8": Race(("Q8_0",), _quantized_cells(1.3, 1.5), 0.75),
    "int4": Race(("Q4_K_M",), _quantized_cells(1.2, 1.3), None),
}


def random_prompt(length: int) -> list[int]:
    """Never the same twice, so that no prefix cache helps."""
    return random.choices(range(100, 10_000), k=length)
