"""`kill -9` the recorder, the engine and the runner at seeded random moments.

    python -m benchmarks.history.kills [--kills 50] [--seed 0]

It repeats the tests of tests/storage/test_kills.py, which hold the checks, on one history.
"""

import argparse
import sys
import tempfile
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from tests.storage import test_kills
from tests.storage.kill_rig import Rig

# Each is named test_a_killed_VICTIM_...
TESTS = {
    name.split("_")[3]: test for name, test in vars(test_kills).items() if name.startswith("test_")
}


def run_kills(folder: Path, kills: int, seed: int) -> str:
    """Raises AssertionError, or gives an account of what was checked."""
    with Rig(folder, seed) as rig:
        rig.start()
        victims = list(islice(cycle(TESTS), kills))
        rig.draw.shuffle(victims)
        for victim in victims:
            TESTS[victim](rig)
        boots = rig.rows("SELECT DISTINCT boot_id FROM steps")
        steps = sum(len(rig.witnessed(boot_id)) for (boot_id,) in boots)
        gaps = len(rig.rows("SELECT * FROM gaps"))
    return f"{kills} kills {dict(Counter(victims))}: {steps} steps witnessed, {gaps} gaps recorded"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(run_kills(Path(folder), **vars(parser.parse_args())))
        except AssertionError:
            print((Path(folder) / "commands.log").read_text()[-3000:], file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
