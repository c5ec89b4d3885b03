"""How far a run or a tuning has got. `--progress-json` prints one of these on each line."""

from msgspec import Struct

from recipes.results.capacity import CapacityPlan
from recipes.results.runs import RunResult
from recipes.results.tuning import Tuning


class Progress(Struct, kw_only=True):
    run_id: int | None  # None until a run is stored
    kind: str | None = None  # of that run
    topic: str = ""  # the message, without the figures that change as it goes
    message: str  # such as "Loading the model" or "qps16, auto, repeat 2 of 6"
    trials_done: int
    trials_total: int
    fraction: float  # of the whole command
    elapsed_s: float
    remaining_s: float | None
    result: RunResult | None = None  # a run's: so far after a trial, and whole on the last line
    tuning: Tuning | None = None  # on the last line of a tuning
    capacity: CapacityPlan | None = None  # on the last line of `capacity`
