"""stepdeck against llama.cpp on the default model. Exits with 1 if a target is missed."""

import argparse
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

from benchmarks.cpu.bandwidth import Bandwidth, step_bytes
from benchmarks.cpu.cells import BANDWIDTH_TARGET, CELLS, Cell
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.peer import Peer, Setting, settings_for, start_peer
from console.commands.common.output import note, out, print_table
from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.locate import locate
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.client.launch import LocalEngine
from engine_bridge.native.runtime.cpu.library import chosen_variant
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.host import usable_cores

# After the first round, a peer setting that has never come this close to the best is dropped.
CONTENDER = 0.85
# Of the measured limit. Noise, and weights that stay in the last cache, explain no more than this.
BELIEVABLE = 1.15
# Any Llama model continues this the same way, unless it was converted wrongly.
CYCLE = [1000, 2000, 3000, 4000, 5000] * 8


@dataclass(frozen=True)
class Result:
    cell: Cell
    ours: list[float]
    peer: list[float]
    setting: Setting
    bytes_per_s: float | None

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.peer)


def measure(cell: Cell, rounds: int, ours: Ours, peer: Peer, bandwidth: Bandwidth) -> Result:
    own: list[float] = []
    theirs: dict[Setting, list[float]] = {setting: [] for setting in settings_for(cell)}
    reads: list[list[float]] = []
    ours.tokens_per_s(cell)  # touches its pages for the first time
    for _ in range(rounds):
        for setting, speeds in theirs.items():
            speeds.append(peer.tokens_per_s(cell, setting))
        own.append(ours.tokens_per_s(cell))
        if cell.kind == "decode" and cell.streams == 1:
            reads.append(bandwidth.bytes_per_s())
        bar = CONTENDER * max(map(median, theirs.values()))
        theirs = {setting: speeds for setting, speeds in theirs.items() if max(speeds) >= bar}
    best = max(theirs, key=lambda setting: median(theirs[setting]))
    limit = max(map(median, zip(*reads, strict=True)), default=None)
    result = Result(cell, own, theirs[best], best, limit)
    note(f"{cell.name}: {spread(own)} against {spread(result.peer)} tok/s ({best})")
    return result


def spread(speeds: list[float]) -> str:
    return f"{median(speeds):,.0f} ({min(speeds):,.0f}-{max(speeds):,.0f})"


def report(results: list[Result], shape: ModelShape) -> bool:
    """Prints the tables, and tells whether every target is met."""
    rows, limits = [], []
    for result in results:
        cell, speed = result.cell, median(result.ours)
        figures = [spread(result.ours), spread(result.peer), result.setting, f"{result.ratio:.2f}"]
        rows.append([cell.name, *figures, cell.target, verdict(result.ratio >= cell.target)])
        if result.bytes_per_s:
            limit = result.bytes_per_s / step_bytes(shape, cell.prompt + cell.output / 2)
            figures = [f"{result.bytes_per_s / 1e9:.1f}", f"{limit:.0f}", f"{speed / limit:.0%}"]
            said = verdict(speed / limit >= BANDWIDTH_TARGET)
            if speed / limit > BELIEVABLE:
                said = "NO LIMIT: the read loop is slower than the model"
            limits.append([cell.name, *figures, f"{BANDWIDTH_TARGET:.0%}", said])
    print_table(["cell", "tok/s", "llama.cpp", "its best", "ratio", "target", ""], rows)
    if limits:
        print_table(["cell", "read GB/s", "limit tok/s", "reached", "target", ""], limits)
    return all(row[-1] == verdict(True) for row in rows + limits)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("peer", type=Path, help="a Python that has llama-cpp-python and gguf")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--cells", default="*", help="a pattern, such as 'decode-1x*'")
    arguments = parser.parse_args()
    threads, cells = arguments.threads, [c for c in CELLS if fnmatch(c.name, arguments.cells)]
    if not cells:
        parser.error(f"--cells matches none of {', '.join(cell.name for cell in CELLS)}")
    if not arguments.peer.is_file():
        parser.error(f"there is no interpreter at {arguments.peer}")
    if min(arguments.rounds, threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    folder = locate(DEFAULT_MODEL, weights=True)
    shape = read_shape(folder)
    options = EngineOptions(device="cpu", threads=threads, kv_tokens=32_768)
    executor = load_executor(options, Policy())
    if executor.info.kernels != "cpu":
        raise SystemExit("\n".join(executor.info.notices))
    bandwidth = Bandwidth(int(step_bytes(shape, 0)), threads)
    with (
        LocalEngine(options, Policy()) as engine,
        start_peer(arguments.peer, folder, threads) as peer,
    ):
        ours = Ours(executor, engine.url)
        out.print(f"{DEFAULT_MODEL}, {threads} threads, {chosen_variant()} kernels")
        out.print(f"llama-cpp-python {peer.about}")
        if peer.next_token(CYCLE) != ours.next_token(CYCLE):
            raise SystemExit("the peer continues a prompt differently: it is not the same model")
        results = [measure(cell, arguments.rounds, ours, peer, bandwidth) for cell in cells]
    return 0 if report(results, shape) else 1


if __name__ == "__main__":
    sys.exit(main())
