"""A run's steps and samples in bulk."""

from typing import NamedTuple

from engine_bridge.protocol.events import StepClass
from engine_bridge.telemetry.window import Metrics
from storage.db.blocks import WORK_MS
from storage.history import History
from storage.inspect.timed_ranges import Part, view_of

# Each figure of one server in a period, and how the servers' figures combine.
_OF_SAMPLES = {
    "output_tokens_per_s": ("avg(output_tokens_per_s)", "sum"),
    "prompt_tokens_per_s": ("avg(prompt_tokens_per_s)", "sum"),
    "kv_used_percent": ("100 * max(kv_usage)", "max"),
    "ttft_p99_ms": ("max(ttft_p99_ms)", "max"),
    "itl_p99_ms": ("max(itl_p99_ms)", "max"),
    "running": ("max(running)", "max"),
    "waiting": ("max(waiting)", "max"),
}


class TimedStep(NamedTuple):
    """The fields of a step that say where its time went. They read far quicker than events."""

    replica: int
    started_at: float  # Unix time, since each boot has a clock of its own
    duration_ms: float
    step_class: StepClass
    prefill_tokens: int
    prefill_reqs: int


def timed_steps(history: History, run_id: int, part: Part = None) -> list[TimedStep]:
    """The run's steps in order of time, each timed by its own work."""
    rows = history.database.rows(
        f"SELECT replica, unix_time - (duration_ms + launch_ms) / 1e3, {WORK_MS},"
        " step_class, prefill_tokens, prefill_reqs"
        f" FROM {view_of(history, 'steps', run_id, part)} ORDER BY 2"
    )
    return list(map(TimedStep._make, rows))


def sampled_figures(history: History, run_id: int, most: int, part: Part) -> dict[float, Metrics]:
    """Scraped /metrics figures in at most `most` equal periods, by each period's mean time."""
    samples = view_of(history, "samples", run_id, part)
    start, end = history.database.rows(f"SELECT min(unix_time), max(unix_time) FROM {samples}")[0]
    if end == start:
        return {}
    own = ", ".join(f"{figure} AS {name}" for name, (figure, _) in _OF_SAMPLES.items())
    combined = ", ".join(f"{how}({name})" for name, (_, how) in _OF_SAMPLES.items())
    rows = history.database.rows(
        f"SELECT avg(moment), {combined} FROM (SELECT avg(unix_time) AS moment, {own},"
        f" CAST((unix_time - ?) / ? AS INTEGER) AS period FROM {samples} GROUP BY period, server)"
        " GROUP BY period ORDER BY 1",
        *(start, (end - start) / (most - 1)),
    )
    return {moment: dict(zip(_OF_SAMPLES, figures, strict=True)) for moment, *figures in rows}
