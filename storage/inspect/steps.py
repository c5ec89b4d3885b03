"""A run's steps in bulk: their times, and their figures over the run's length."""

from dataclasses import dataclass
from typing import NamedTuple

from engine_bridge.protocol.events import StepClass
from storage.history import History
from storage.inspect.stretches import Part, view_of

_QUEUE = {"running": "max(running)", "waiting": "max(waiting)"}
_OF_STEPS = {
    **{
        f"longest_{kind}_ms": f"max(iif(step_class = '{kind}', duration_ms, NULL))"
        for kind in ("decode", "prefill", "stall")
    },
    "output_tokens_per_s": "sum(coalesce(output_tokens, decode_tokens)) / ?3",
    "prompt_tokens_per_s": "sum(prefill_tokens) / ?3",
    "kv_used_blocks": "max(kv_used_blocks)",
    **_QUEUE,
}
_OF_SAMPLES = {
    "output_tokens_per_s": "avg(output_tokens_per_s)",
    "prompt_tokens_per_s": "avg(prompt_tokens_per_s)",
    "kv_used_percent": "100 * max(kv_usage)",
    "ttft_p99_ms": "max(ttft_p99_ms)",
    "itl_p99_ms": "max(itl_p99_ms)",
    **_QUEUE,
}
_STEPS_PER_PERIOD = 8


class TimedStep(NamedTuple):
    """The fields of a step that say where its time went. They read far quicker than events."""

    replica: int
    started_at: float  # Unix time, since each boot has a clock of its own
    duration_ms: float
    step_class: StepClass
    prefill_tokens: int
    prefill_reqs: int


@dataclass(frozen=True)
class Periods:
    """A run cut into equal periods. Each figure has a value for those in which it was measured."""

    start_unix: float
    width_s: float
    count: int
    figures: dict[str, dict[int, float]]


def timed_steps(history: History, run_id: int, part: Part = None) -> list[TimedStep]:
    """The run's steps in order of time."""
    rows = history.database.rows(
        "SELECT replica, unix_time - duration_ms / 1e3, duration_ms, step_class, prefill_tokens,"
        f" prefill_reqs FROM {view_of(history, 'steps', run_id, part)} ORDER BY 2"
    )
    return list(map(TimedStep._make, rows))


def periods(
    history: History, run_id: int, most: int, part: Part = None, *, stepped: bool
) -> Periods | None:
    """The run in at most `most` periods, from its steps or else its samples. None if empty."""
    view, figures = ("steps", _OF_STEPS) if stepped else ("samples", _OF_SAMPLES)
    view = view_of(history, view, run_id, part)
    start, end, events = history.database.rows(
        f"SELECT min(unix_time), max(unix_time), count(*) FROM {view}"
    )[0]
    if not events or end == start:
        return None
    count = min(most, max(1, events // _STEPS_PER_PERIOD if stepped else events - 1))
    width = (end - start) / count
    rows = history.database.rows(
        "SELECT min(CAST((unix_time - ?2) / ?3 AS INTEGER), ?4 - 1) AS period,"
        f" {', '.join(figures.values())} FROM {view} GROUP BY 1 ORDER BY 1",
        *(run_id, start, width, count),
    )
    found = {
        name: {row[0]: row[column] for row in rows if row[column] is not None}
        for column, name in enumerate(figures, 1)
    }
    return Periods(start, width, count, found)
