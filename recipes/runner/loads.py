"""Reads what a cell names, and makes its load."""

from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from recipes.datasets.rows import Trace
from recipes.schema import Cell, PromptsCell, TraceCell
from recipes.workloads.load import Load, prompts_load, synthetic_load, trace_load
from storage.history import History


def make_load(cell: Cell, seed: int, max_model_len: int | None, history: History | None) -> Load:
    if isinstance(cell, TraceCell):
        trace = _trace(cell, history).window(cell.since, cell.until, cell.count)
        return trace_load(cell, trace, seed, max_model_len)
    if isinstance(cell, PromptsCell):
        from recipes.datasets.prompts import read_prompts

        return prompts_load(cell, read_prompts(Path(cell.path), cell.count), seed)
    return synthetic_load(cell, seed)


def _trace(cell: TraceCell, history: History | None) -> Trace:
    from recipes.datasets.recordings import read_recording
    from recipes.datasets.traces import read_trace

    if cell.run is None:
        return read_trace(Path(cell.path or ""))
    if history is None:
        raise BadInput(f"cell {cell.name!r} replays run {cell.run}, which needs a history")
    return read_recording(history, cell.run)


def with_runs_pinned(cell: Cell, history: History) -> Cell:
    """`last` must not come to mean the run that is about to start."""
    if isinstance(cell, TraceCell) and cell.run is not None:
        return cell.model_copy(update={"run": str(history.runs.get(cell.run).run_id)})
    return cell
