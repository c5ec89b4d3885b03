"""Makes each cell's load, reading the file or the stored run that the cell names."""

from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from recipes.datasets.rows import Trace
from recipes.schema import Cell, PromptsCell, TraceCell
from recipes.stored import StoredRun
from recipes.workloads.load import Load, prompts_load, synthetic_load, trace_load
from storage.history import History


class Loads:
    """Reads each trace once, however many cells replay it. `history` holds the stored runs."""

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
        from recipes.datasets.traces import read_trace

        if cell.run is None:
            return read_trace(Path(cell.path or ""))
        if self._history is None:
            raise BadInput(f"cell {cell.name!r} replays run {cell.run}, which needs a history")
        return StoredRun(self._history, cell.run).traffic()


def with_runs_pinned(cell: Cell, history: History) -> Cell:
    """The cell with its run and times made absolute, before the new run becomes the last."""
    if isinstance(cell, TraceCell) and cell.run is not None:
        return cell.model_copy(update={"run": StoredRun(history, cell.run).pinned})
    return cell
