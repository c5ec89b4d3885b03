"""Fits `--simulate GPU` to the H200's figures in docs/performance.md, and predicts the H100's.

Goal: every H100 figure of the 9B and 4B shapes within 20%.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.gpu.models import shape_named
from engine_bridge.protocol.gpus import GPUS
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.native_estimate import (
    H200_SLOWDOWNS,
    KNOWN_ERROR,
    Slowdowns,
    estimate_cost,
    step_terms,
)
from engine_bridge.step.work import StepWork, attended

FIGURES = Path(__file__).parents[1] / "docs" / "performance.md"
FITTED, HELD_OUT = "llama-3.1-8b", ("qwen3.5-9b", "gemma-3-4b")
_DECODED = 40  # tokens that a stream has, midway through the timed steps

Timing = Callable[[CostModel], float]


class Figure(NamedTuple):
    name: str
    ms: float
    timing: Timing


def _table(first_columns: str) -> list[list[str]]:
    text = FIGURES.read_text().partition(f"\n| {first_columns} |")[2].partition("\n\n")[0]
    rows = [line.strip("|").split("|") for line in text.splitlines()[2:]]
    return [[cell.strip(" `*").replace(",", "") for cell in row] for row in rows]


def _decode(streams: int, prompt: int, *, device: bool = True, host: bool = False) -> Timing:
    work = StepWork(streams, streams * (prompt + _DECODED))
    return lambda cost: device * cost.step_ms(work) + host * cost.host_ms(work)


def _prefill(prompt: int, chunk: int) -> Timing:
    sizes = {start: min(chunk, prompt - start) for start in range(0, prompt, chunk)}
    steps = [StepWork(0, 0, 1, size, attended(start, size)) for start, size in sizes.items()]
    return lambda cost: sum(map(cost.step_ms, steps))


def h200_figures() -> tuple[list[Figure], list[Figure], list[Figure]]:
    """A decode's time on the device, the host's time beside it, and the time of a prompt."""
    device, host, prompts = [], [], []
    for streams, prompt, ms, off, on, *_ in _table("streams | prompt | device ms a step"):
        if streams.isdigit():  # greedy
            count, name = int(streams), f"{streams} x {prompt}"
            device.append(Figure(f"decode {name}", float(ms), _decode(count, int(prompt))))
            gap_ms = 1000 * count * (1 / float(off) - 1 / float(on))
            timing = _decode(count, int(prompt), device=False, host=True)
            host.append(Figure(f"host {name}", gap_ms, timing))
    for prompt, chunk, ms, _ in _table("prompt | `chunk` | TTFT ms"):
        timing = _prefill(int(prompt), int(chunk))
        prompts.append(Figure(f"prefill {prompt} by {chunk}", float(ms), timing))
    return device, host, prompts


def h100_figures(model: str) -> Iterator[Figure]:
    row = next(row for row in _table("shape | 1 stream, `overlap` off") if row[0] == model)
    for streams, off, on in ((1, *row[1:3]), (32, *row[4:6])):
        for overlap, rate in (("off", off), ("on", on)):
            timing = _decode(streams, 512, host=overlap == "off")
            yield Figure(f"decode {streams}, overlap {overlap}", 1000 * streams / int(rate), timing)
    yield Figure("prefill", 1000 * 4096 / int(row[6]), _prefill(4096, 1024))


def _cost(model: str, gpu: str) -> CostModel:
    return estimate_cost(shape_named(model), gpu, EngineOptions(), Policy())


def fit() -> Slowdowns:
    """Least squares on relative errors, for one kind of figure after another."""
    cost, shape = _cost(FITTED, "h200"), shape_named(FITTED)
    assert cost.estimate
    layout, zero = cost.estimate.layout, Slowdowns(*[0.0] * len(Slowdowns._fields))

    def ratios(figures: Sequence[Figure], slow: Slowdowns) -> np.ndarray:
        tried = cost.model_copy(update=step_terms(shape, GPUS["h200"], layout, slow))
        return np.array([figure.timing(tried) / figure.ms for figure in figures])

    unknowns = (
        ("reading", "hidden_arithmetic", "layer_ms"),
        ("host_ms", "host_block_ms"),
        ("arithmetic", "prompt_attention"),
    )
    found = zero
    for figures, names in zip(h200_figures(), unknowns, strict=True):
        amounts = np.array([ratios(figures, zero._replace(**{name: 1})) for name in names]).T
        values = np.linalg.lstsq(amounts, 1 - ratios(figures, found), rcond=None)[0]
        found = found._replace(**{n: float(f"{v:.3g}") for n, v in zip(names, values, strict=True)})
    return found


def speed_errors(model: str, gpu: str) -> dict[str, float]:
    """By how much the estimated tokens a second exceed the measured."""
    device, _, prompts = h200_figures()
    figures = [*device, *prompts] if gpu == "h200" else h100_figures(model)
    cost = _cost(model, gpu)
    return {figure.name: figure.ms / figure.timing(cost) - 1 for figure in figures}


def main() -> bool:
    print(fitted := fit())
    worst = 0.0
    for model in (FITTED, *HELD_OUT, "smollm2-135m"):
        gpu = "h200" if model == FITTED else "h100"
        for name, error in speed_errors(model, gpu).items():
            print(f"{gpu}  {model:<14}{name:<26}{error:+7.1%}")
            worst = max(worst, abs(error) * (model in HELD_OUT))
    return fitted == H200_SLOWDOWNS and worst <= KNOWN_ERROR


if __name__ == "__main__":
    sys.exit(not main())
