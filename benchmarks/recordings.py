"""How well the cost model and the simulator hold against histories recorded on a GPU.

    python -m benchmarks.recordings clocks TIMED.db
    python -m benchmarks.recordings predict LIVE.db:1 TRACES.db:2 --traces FOLDER --transit-ms 8
    python -m benchmarks.recordings predict h100-hybrid INJECT.db:2
    python -m benchmarks.recordings fit INJECT.db:1,2,3 > costs.json

A run is HISTORY:RUN, and `fit` takes several of one history. Opening a history may migrate it, so
give copies.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from engine_bridge.step.work import StepWork
from recipes.kinds.tuning.calibration import calibrate
from recipes.load.schema import Cell, InjectCell, TraceCell
from recipes.results.runs import Trial
from recipes.runner.simulation import Simulation
from recipes.stored import StoredRun
from storage.history import History

LATENCIES = ("ttft_p50_ms", "ttft_p99_ms", "tpot_p50_ms", "itl_p99_ms", "e2e_p50_ms")
MOST_CLOCK_ERROR = MOST_MEDIAN_ERROR = 0.1
MOST_ERROR = 0.25


@contextmanager
def opened(name: str) -> Iterator[StoredRun]:
    path, _, run = name.partition(":")
    with History(Path(path), create=False) as history:
        runs = [StoredRun(history, each) for each in (run or "last").split(",")]
        runs[-1].windows.spans = [span for each in runs for span in each.spans]
        yield runs[-1]


def fitted(name: str, *, device_times: bool = False) -> CostModel:
    with opened(name) as run:
        return CostModel.parse(calibrate(run, device_times=device_times).cost)


def clocks(name: str) -> bool:
    """Goal: costs fitted to host times are within 10% of those fitted to device times."""
    host, device = (fitted(name, device_times=each).curve() for each in (False, True))
    worst = 0.0
    print("decodes  context  prompt tokens  from     host   device")
    for decodes, context in ((8, 1000), (8, 12_000), (64, 1000)):
        prompts = [(0, count) for count in (0, 64, 256, 400, 600, 1024, 2048, 4096, 8000)]
        for start, count in (*prompts, (16_000, 512), (16_000, 8000)):
            work = StepWork(decodes, decodes * context).with_prompt(start, count)
            ours, theirs = host.step_ms(work), device.step_ms(work)
            worst = max(worst, abs(error := ours / theirs - 1))
            print(f"{decodes:7}{context:9}{count:15}{start:6}{ours:9.1f}{theirs:9.1f}{error:+8.1%}")
    print(f"the largest difference is {worst:.1%}")
    return worst <= MOST_CLOCK_ERROR


def saturated(trial: Trial) -> bool:
    return any(problem.startswith("saturation") for problem in trial.problems)


def predict(cost: CostModel, name: str, traces: Path | None, left_out: list[str]) -> bool:
    """Goals: each latency's median error is at most 10%, and none is over 25% where the server was
    not saturated; saturation is foreseen; an injected prompt's TTFT is within 25%."""

    def found(cell: Cell) -> Cell:
        if traces and isinstance(cell, TraceCell) and cell.path:
            return cell.model_copy(update={"path": traces / Path(cell.path).name})
        return cell

    with opened(name) as run:
        recipe, trials = run.recipe, run.trials()
    cells = {cell.name: found(cell) for cell in recipe.cells}
    simulation, errors, met = Simulation(cost), defaultdict(list), True
    print(f"{'':36}{''.join(f'{metric:>14}' for metric in LATENCIES)}")
    for real in (trial for trial in trials if trial.arm not in left_out):
        cell = cells[real.cell]
        guess = simulation.trial(cell, Policy.parse(real.policy), recipe.seed)
        injected = isinstance(cell, InjectCell)
        own = {
            metric: (guess.metrics[metric] or 0) / (real.metrics[metric] or 1) - 1
            for metric in (("injected_ttft_p50_ms",) if injected else LATENCIES)
        }
        for metric in () if injected else LATENCIES:
            errors[metric].append(abs(own[metric]))
        if saturated(real):
            met, remark = met and saturated(guess), f"saturated; foreseen: {saturated(guess)}"
        else:
            met, remark = met and max(map(abs, own.values())) <= MOST_ERROR, ""
        print(
            f"{real.cell:<11}{real.arm:<25}{''.join(f'{e:+14.1%}' for e in own.values())}", remark
        )
    if medians := [median(each) for each in errors.values()]:
        print(f"{'median':<36}{''.join(f'{each:14.1%}' for each in medians)}")
    return met and all(each <= MOST_MEDIAN_ERROR for each in medians)


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("clocks", help=clocks.__doc__.replace("%", "%%")).add_argument("run")
    commands.add_parser("fit", help="as the bundled H100 costs were made").add_argument("run")
    predicting = commands.add_parser("predict", help=predict.__doc__.replace("%", "%%"))
    predicting.add_argument("costs", help="a run to fit, or a cost model")
    predicting.add_argument("run", help="a recipe's run, to predict")
    predicting.add_argument("--traces", type=Path, help="the folder that has its trace files")
    predicting.add_argument("--transit-ms", type=float, help="which a recording cannot tell")
    predicting.add_argument("--leave-out", nargs="*", default=[], metavar="ARM")
    given = parser.parse_args()
    if given.command == "fit":
        keys = fitted(given.run).model_dump(mode="json", exclude_defaults=True).items()
        print(
            "{", ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in keys), "}", sep="\n"
        )
        return True
    if given.command == "clocks":
        return clocks(given.run)
    cost = fitted(given.costs) if ":" in given.costs else load_cost(given.costs)
    if given.transit_ms is not None:
        cost = cost.model_copy(update={"transit_ms": given.transit_ms})
    return predict(cost, given.run, given.traces, given.leave_out)


if __name__ == "__main__":
    sys.exit(not main())
