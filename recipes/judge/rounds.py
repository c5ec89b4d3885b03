"""Sequential testing for `--until-settled`: extra rounds of repeats, of sizes fixed in advance.

Each look at the trials is a chance of a false positive. Of the 5% allowed, the planned repeats get
half (one tail of a 95% interval), and the later rounds share the other half.
"""

from recipes.judge.intervals import USUAL_TAIL
from recipes.load.schema.recipe import DEFAULT_REPEATS
from recipes.load.workloads.limits import MAX_RUN_REQUESTS, MAX_RUN_TRIALS
from recipes.results.runs import RunResult

_GROWTH = (2, 3, 5, 8, 12)  # times the planned repeats
_LATER_TAIL = USUAL_TAIL / len(_GROWTH)


def tail_of_round(ran_on: bool) -> float:
    return _LATER_TAIL if ran_on else USUAL_TAIL


def later_rounds(planned: int) -> list[int]:
    """The total number of repeats at the end of each extra round."""
    return [times * max(planned, DEFAULT_REPEATS) for times in _GROWTH]


def next_round(result: RunResult, planned: int, repeats: int) -> int | None:
    """The total repeats after the next round. None if more repeats would settle nothing, or if the
    round would exceed the limits on a run's size."""
    if not result.is_unsettled:
        return None
    requests = sum(trial.metrics.get("requests") or 0 for trial in result.trials)
    room = min(MAX_RUN_TRIALS / len(result.trials), MAX_RUN_REQUESTS / max(requests, 1))
    return next((n for n in later_rounds(planned) if repeats < n <= room * repeats), None)
