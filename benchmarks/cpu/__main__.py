"""stepdeck against llama.cpp. Exits with 1 if a target is missed."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatch
from statistics import median

from benchmarks.cpu.bandwidth import Bandwidth, step_bytes
from benchmarks.cpu.cells import RACES, Cell
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.peer import Peer, Setting, parser_for, settings_for, start_peer
from console.commands.common.output import note, out, print_table
from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.locate import locate
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.client.launch import LocalEngine
from engine_bridge.native.runtime.cpu.library import chosen_variant
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.options import EngineOptions, Quantization
from engine_bridge.protocol.policy import Policy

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
    theirs: dict[Setting, list[float]] = {
        setting: [] for setting in settings_for(cell, peer.weights)
    }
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
    digits = int(max(speeds) < 100)
    middle, least, most = (f"{x:,.{digits}f}" for x in (median(speeds), min(speeds), max(speeds)))
    return f"{middle} ({least}-{most})"


def report(results: list[Result], shape: ModelShape, quantize: Quantization | None) -> bool:
    """Prints the tables, and tells whether every target is met."""
    rows, limits, goal = [], [], RACES[quantize].bandwidth_target
    for result in results:
        cell, speed = result.cell, median(result.ours)
        figures = [spread(result.ours), spread(result.peer), result.setting, f"{result.ratio:.2f}"]
        rows.append([cell.name, *figures, cell.target, verdict(result.ratio >= cell.target)])
        if result.bytes_per_s:
            limit = result.bytes_per_s / step_bytes(shape, quantize, cell.prompt + cell.output / 2)
            figures = [f"{result.bytes_per_s / 1e9:.1f}", f"{limit:.1f}", f"{speed / limit:.0%}"]
            said = verdict(speed / limit >= (goal or 0))
            if speed / limit > BELIEVABLE:
                said = "NO LIMIT: the read loop is slower than the model"
            limits.append([cell.name, *figures, f"{goal:.0%}" if goal else "none", said])
    print_table(["cell", "tok/s", "llama.cpp", "its best", "ratio", "target", ""], rows)
    if limits:
        print_table(["cell", "read GB/s", "limit tok/s", "reached", "target", ""], limits)
    return all(row[-1] == verdict(True) for row in rows + limits)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = parser_for("python -m benchmarks.cpu", __doc__)
    parser.add_argument("--quantize", choices=list(filter(None, RACES)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cells", default="*", help="a pattern, such as 'decode-1x*'")
    arguments = parser.parse_args()
    model, quantize, threads = arguments.model, arguments.quantize, arguments.threads
    race = RACES[quantize]
    if not (cells := [cell for cell in race.cells if fnmatch(cell.name, arguments.cells)]):
        parser.error(f"--cells matches none of {', '.join(cell.name for cell in race.cells)}")
    if min(arguments.rounds, threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    shape = read_shape(locate(model, weights=True))
    tokens = 2 * max(cell.streams * (cell.prompt + cell.output) for cell in cells)
    options = EngineOptions(
        model=model, device="cpu", quantize=quantize, threads=threads, kv_tokens=tokens
    )
    executor = load_executor(options, Policy())
    if executor.info.kernels != "cpu":
        raise SystemExit("\n".join(executor.info.notices))
    bandwidth = Bandwidth(int(step_bytes(shape, quantize, 0)), threads)
    serves = any(cell.kind == "serve" for cell in cells)
    with (
        LocalEngine(options, Policy()) if serves else nullcontext() as engine,
        start_peer(arguments.peer, model, race.peer_weights, threads) as peer,
    ):
        ours = Ours(executor, engine.url if engine else "")
        out.print(
            f"{model}, {quantize or 'bfloat16'}, {threads} threads, {chosen_variant()} kernels"
        )
        out.print(f"llama-cpp-python {peer.about}")
        if peer.next_token(CYCLE) != ours.next_token(CYCLE):
            raise SystemExit("the peer continues a prompt differently: it is not the same model")
        results = [measure(cell, arguments.rounds, ours, peer, bandwidth) for cell in cells]
    return 0 if report(results, shape, quantize) else 1


if __name__ == "__main__":
    sys.exit(main())
