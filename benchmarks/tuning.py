"""`tune` on the real model: from nothing to a gain in goodput that an A/B run confirms."""

import argparse
import tempfile
import time
from pathlib import Path

from console.commands.common.output import out
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from recipes.judge.goals import parse_goal
from recipes.kinds.tuning.traffic import load_traffic
from recipes.kinds.tuning.tuner import TuneOptions, tune
from recipes.reports.content.tuning import tuning_report
from recipes.reports.render.terminal import render_report
from recipes.runner.testbed import RunConfig
from storage.history import History

MOST_SECONDS = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--goal", help="by default, the limits of the bundled `mixed`")
    parser.add_argument("--db", type=Path, help="keep the runs in this history")
    arguments = parser.parse_args()
    config = RunConfig(engine=EngineOptions(model=arguments.model))
    options = TuneOptions(goal=arguments.goal and parse_goal(arguments.goal))
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        History(arguments.db or Path(folder, "runs.db")) as history,
    ):
        tuning = tune(load_traffic("mixed", history), history, config, options)
    seconds = time.monotonic() - began
    out.print(render_report(tuning_report(tuning)))
    gained = any(
        (each.arm, each.metric, each.outcome) == (tuning.best, "goodput_per_s", "better")
        for candidate in tuning.candidates
        for each in candidate.comparisons
    )
    print(f"\ngain in goodput {'' if gained else 'NOT '}confirmed, in {seconds:.0f} s")
    raise SystemExit(not (gained and seconds <= MOST_SECONDS))


if __name__ == "__main__":
    main()
