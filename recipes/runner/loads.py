"""Reads what a cell names, and makes its load."""

from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from recipes.datasets.rows import Trace
from recipes.schema import Cell, PromptsCell, TraceCell
from recipes.workloads.load import Load, prompts_load, synthetic_load, trace_load
from storage.history import History


class Loads:
    """Reads each trace once, however many cells play it. `history` is for those of stored runs."""

    def __init__(self, max_model_len: int | None, history: History | None) -> None:
        self._max_model_len = max_model_len
        self._history = history
        self._traces: dict[tuple[str | None, str | None], Trace] = {}

    def of(self, cell: Cell, seed: int) -> Load:
        if isinstance(cell, TraceCell):
            if (source := (cell.path, cell.run)) not in self._traces:
                self._traces[source] = self._read(cell)
            trace = self._traces[source].window(cell.since, cell.until, cell.count)
            return trace_load(cell, trace, seed, self._max_model_len)
        if isinstance(cell, PromptsCell):
            from recipes.datasets.prompts import read_prompts

            return prompts_load(cell, read_prompts(Path(cell.path), cell.count), seed)
        return synthetic_load(cell, seed)

    def _read(self, cell: TraceCell) -> Trace:
        from recipes.datasets.recordings import read_recording
        from recipes.datasets.traces import read_trace

        if cell.run is None:
            return read_trace(Path(cell.path or ""))
        if self._history is None:
            raise BadInput(f"cell {cell.name!r} replays run {cell.run}, which needs a history")
        return read_recording(self._history, cell.run)


def with_runs_pinned(cell: Cell, history: History) -> Cell:
    """`last` must not come to mean the run that is about to start."""
    if isinstance(cell, TraceCell) and cell.run is not None:
        return cell.model_copy(update={"run": str(history.runs.get(cell.run).run_id)})
    return cell
