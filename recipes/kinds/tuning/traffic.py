"""What is tuned for: a recipe's cells, a trace file or a stored run's traffic."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import open_text
from engine_bridge.support.parquet import is_parquet
from engine_bridge.support.times import on_server
from recipes.kinds.tuning.stretches import heaviest
from recipes.load.datasets.prompts import read_prompts
from recipes.load.datasets.rows import Trace
from recipes.load.datasets.traces import read_trace
from recipes.load.schema import (
    Cell,
    PromptsCell,
    Recipe,
    TraceCell,
    load_recipe,
)
from recipes.load.schema.loading import default_load, recipe_path
from recipes.stored import StoredRun
from storage.history import History

MOST_REQUESTS = 2000  # of each cell

_OPENING = 2**16  # the characters in which a recipe under another suffix shows its cells
_RUN = re.compile(r"(\d+|last)([@/]|$)", re.IGNORECASE)
_CELLS = re.compile(r"^\s*(\[\[\s*cells\s*]]|cells\s*=)", re.MULTILINE)


@dataclass(frozen=True)
class Traffic:
    recipe: Recipe  # its cells, seed, engine flags and policy
    run: StoredRun | None = None
    trace: Trace | None = None  # the timed requests of a recording or a trace file
    notes: list[str] = field(default_factory=list)

    @property
    def cells(self) -> list[Cell]:
        return self.recipe.cells

    def with_cells(self, cells: Sequence[Cell]) -> "Traffic":
        return replace(self, recipe=self.recipe.model_copy(update={"cells": list(cells)}))

    def limited(self, counts: Sequence[int]) -> "Traffic":
        """Each cell cut to that many requests: the first, or a trace's heaviest stretch."""
        [first, *_] = self.cells
        if self.trace is not None and isinstance(first, TraceCell):
            return self.with_cells([heaviest(first, self.trace, counts[0]).cell])
        pairs = zip(self.cells, counts, strict=True)
        return self.with_cells([cell.model_copy(update={"count": n}) for cell, n in pairs])


def load_traffic(
    source: str | None, history: History, server: str | None = None, most_rows: int = MOST_REQUESTS
) -> Traffic:
    """`source` is a run or a range of one, a trace file, or a recipe's file or bundled name.

    With none, it is the bundled load that suits the engine. At most `most_rows` requests of a
    trace are taken.
    """
    if source and _RUN.match(source) and not Path(source).is_file():
        run = StoredRun(history, on_server(source, server), observed=True)
        if not run.has_trials:
            return _of_recording(run, most_rows)
        return replace(_of_recipe(run.recipe, most_rows), run=run)
    if server is not None:
        raise BadInput("--server applies only to a recording, not to a trace or a recipe")
    if source is None:
        return _of_recipe(default_load("mixed"), most_rows)
    if _is_trace(path := recipe_path(source)):
        cell = TraceCell(name=path.name, path=str(path.absolute()), too_long="clip")
        return _of_trace(path.name, cell, read_trace(path), most_rows)
    return _of_recipe(load_recipe(source), most_rows)


def _is_trace(path: Path) -> bool:
    if path.suffix.lower() == ".toml":
        return False
    if is_parquet(path):
        return True
    with open_text(path, "replace") as file:
        return not _CELLS.search(file.read(_OPENING))


def _of_recording(run: StoredRun, most_rows: int) -> Traffic:
    cell = TraceCell(name="recording", run=run.pinned, too_long="clip")
    return replace(_of_trace(f"run {run.run_id}", cell, run.traffic(), most_rows), run=run)


def _of_trace(name: str, cell: TraceCell, trace: Trace, most_rows: int) -> Traffic:
    which, most = ("heaviest", most_rows) if trace.timed else ("first", MOST_REQUESTS)
    taken = f"of the {len(trace):,} requests, the {which} {most:,} are taken"
    notes = [taken] if len(trace) > most else []
    traffic = Traffic(Recipe(name=name, cells=[cell]), None, trace if trace.timed else None, notes)
    return traffic.limited([min(len(trace), most)])


def _of_recipe(recipe: Recipe, most_rows: int) -> Traffic:
    cells = [cell for cell in recipe.cells if cell.expect == "valid"]
    if not cells:
        raise BadInput(f"{recipe.name} has only negative controls, so there is nothing to tune for")
    left_out = {
        "arms": any(arm.policy or arm.engine or arm.url for arm in recipe.arms.values()),
        "criteria": recipe.criteria,
        "cost terms": recipe.cost,
        "cells' own policies": any(cell.policy for cell in cells),
        "negative controls": len(cells) < len(recipe.cells),
    }
    unused = ", ".join(name for name, present in left_out.items() if present)
    notes = [f"the recipe's workload is taken, without its {unused}"] if unused else []
    notes += [
        f"{cell.name} is cut to its first {_capped(cell, most_rows):,} requests"
        for cell in cells
        if (cell.count or 0) > _capped(cell, most_rows)
    ]
    plain = [
        cell.model_copy(update={"policy": {}, "count": _capped(cell, most_rows)}) for cell in cells
    ]
    # Cells that differed only in their policy are now the same load.
    distinct = {cell.model_dump_json(exclude={"name"}): cell for cell in reversed(plain)}
    kept = [cell for cell in plain if cell in distinct.values()]
    return Traffic(
        Recipe.parse(
            dict(recipe) | {"cells": kept, "arms": {}, "criteria": [], "cost": {}, "published": []}
        ),
        notes=notes,
    )


def _capped(cell: Cell, most_rows: int) -> int:
    if isinstance(cell, PromptsCell) and cell.count is None:
        return len(read_prompts(Path(cell.path), MOST_REQUESTS, cell.stated).prompts)
    most = most_rows if isinstance(cell, TraceCell) else MOST_REQUESTS
    return min(cell.count or most, most)
