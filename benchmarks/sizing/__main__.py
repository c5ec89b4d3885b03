"""Estimates of vLLM against measurements: python -m benchmarks.sizing FOLDER

FOLDER has the gzipped histories that recorded.py names, and their configs under models/. Goals:
every recorded figure within 20%, and every published one that no factor was fitted to within 25%.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.sizing import published
from benchmarks.sizing.figures import Figure, fit
from benchmarks.sizing.recorded import RECORDINGS, extract, figures_of, pool_error, setup_of
from engine_bridge.simulator.vllm_steps import VLLM_FACTORS, Factors

RECORDED_GOAL, PUBLISHED_GOAL = 0.2, 0.25
FROM_RECORDINGS, FROM_PUBLISHED = Factors._fields[:8], Factors._fields[8:]


def show(title: str, figures: Sequence[Figure]) -> float:
    """Prints the errors in time, where plus is too slow, and returns the largest."""
    print(f"\n{title}")
    for each in figures:
        print(f"{each.setup.name:<52}{each.name:<24}{each.measured_ms:9.3f} ms{each.error():+8.1%}")
    errors = [abs(each.error()) for each in figures]
    print(f"median {median(errors):.1%}, largest {max(errors):.1%}")
    return max(errors)


def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.sizing", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--save", type=Path, help="write the recorded figures, for the tests")
    given = parser.parse_args()
    recorded, extracts, pools = [], {}, []
    for model, recording in RECORDINGS.items():
        config = given.folder / "models" / recording.folder / "config.json"
        setup = setup_of(model, json.loads(config.read_text()))
        extracts[model] = extract(given.folder, recording)
        recorded += figures_of(setup, extracts[model])
        pools.append(abs(pool_error(setup)))
        print(f"{model:<16}KV pool {pool_error(setup):+.1%}")
    if given.save:
        given.save.write_text(json.dumps(extracts) + "\n")
    worst_recorded = show(f"Recorded, and fitted: {', '.join(FROM_RECORDINGS)}", recorded)
    show(f"Published, and fitted: {', '.join(FROM_PUBLISHED)}", list(published.fitted()))
    worst_published = show("Published, and held out", list(published.held_out()))
    show("Published, for set-ups that count as unchecked", list(published.unchecked()))
    factors = fit(recorded, FROM_RECORDINGS, VLLM_FACTORS)
    print(f"\nFitted again: {fit(list(published.fitted()), FROM_PUBLISHED, factors)}")
    return max(worst_recorded, *pools) <= RECORDED_GOAL and worst_published <= PUBLISHED_GOAL


if __name__ == "__main__":
    sys.exit(not main())
