"""Makes each cell's load, reading the file or the stored run that the cell names."""

from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets.reading import FormatOptions
from recipes.load.datasets.rows import PromptFile, Trace
from recipes.load.schema import Cell, PromptsCell, TraceCell
from recipes.load.schema.values import MAX_REQUESTS
from recipes.load.workloads.file_loads import prompts_load, trace_load
from recipes.load.workloads.load import Load, synthetic_load, with_clients
from recipes.stored import StoredRun
from storage.history import History


class Loads:
    """Reads each file once, however many cells use it, and keeps only the latest load.

    `history` holds the stored runs.
    """

    def __init__(self, max_model_len: int | None, history: History | None) -> None:
        self._max_model_len = max_model_len
        self._history = history
        self._traces: dict[tuple[str | None, str | None, FormatOptions], Trace] = {}
        self._prompts: dict[tuple[str, FormatOptions], PromptFile] = {}
        self._latest: Load | None = None

    def of(self, cell: Cell, seed: int) -> Load:
        if self._latest is None or (self._latest.cell, self._latest.seed) != (cell, seed):
            self._latest = None  # so that two are never held at once
            self._latest = with_clients(self._make(cell, seed))
        return self._latest

    def read(self, cell: Cell) -> None:
        """Read the cell's file or run now, and not when its load is first made."""
        if isinstance(cell, TraceCell):
            self.trace(cell)
        elif isinstance(cell, PromptsCell):
            self._read_prompts(cell)

    def trace(self, cell: TraceCell) -> Trace:
        """All of the cell's file or run, whatever its window."""
        if (source := (cell.path, cell.run, cell.stated)) not in self._traces:
            self._traces[source] = self._read_trace(cell)
        return self._traces[source]

    def _make(self, cell: Cell, seed: int) -> Load:
        if isinstance(cell, TraceCell):
            trace = self.trace(cell).window(cell.since, cell.until, cell.count)
            return trace_load(cell, trace, seed, self._max_model_len)
        if isinstance(cell, PromptsCell):
            return prompts_load(cell, self._read_prompts(cell), seed)
        return synthetic_load(cell, seed)

    def _read_prompts(self, cell: PromptsCell) -> PromptFile:
        from recipes.load.datasets.prompts import read_prompts

        count = cell.count or MAX_REQUESTS + 1  # enough to be refused
        file = self._prompts.get(key := (cell.path, cell.stated))
        if file is None or not (file.whole or len(file.prompts) >= count):
            file = self._prompts[key] = read_prompts(Path(cell.path), count, cell.stated)
        return file.first(count)

    def _read_trace(self, cell: TraceCell) -> Trace:
        from recipes.load.datasets.traces import read_trace

        if cell.run is None:
            return read_trace(Path(cell.path or ""), cell.stated)
        if self._history is None:
            raise BadInput(f"cell {cell.name!r} replays run {cell.run}, which needs a history")
        return StoredRun(self._history, cell.run).traffic()


def with_runs_pinned(cell: Cell, history: History) -> Cell:
    """The cell with its run and times made absolute, before the new run becomes the last."""
    if isinstance(cell, TraceCell) and cell.run is not None:
        return cell.model_copy(update={"run": StoredRun(history, cell.run, observed=True).pinned})
    return cell
