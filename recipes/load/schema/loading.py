"""Recipes from files and from the bundled set."""

from pathlib import Path

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.files import read_toml
from recipes.load.schema.cells import Cell, PromptsCell, TraceCell
from recipes.load.schema.recipe import Recipe

BUNDLED = Path(__file__).parents[2] / "bundled"


def _bundled_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.toml"), key=lambda p: p.stem)}


def bundled_recipes() -> list[Recipe]:
    return [_read(path) for path in _bundled_paths().values()]


def recipe_path(name: str | Path) -> Path:
    """The file that a path or a bundled name stands for.

    A bundled name wins: a file that only happens to have it could start any program.
    """
    path, bundled = Path(name).expanduser(), _bundled_paths()
    if isinstance(name, str) and (found := bundled.get(name.lower().replace("_", "-"))):
        return found
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    raise BadInput(f"no such file, and {unknown('bundled recipe', str(name), bundled)}")


def load_recipe(name: str | Path) -> Recipe:
    return _read(recipe_path(name))


def default_load(name: str) -> Recipe:
    """A bundled recipe merged with its `-gpu` variant. A run keeps the cells for its engine."""
    on_cpu, on_gpu = (_read(BUNDLED / f"{each}.toml") for each in (name, f"{name}-gpu"))
    cells = [
        cell.model_copy(update={"only_on": kind})
        for kind, recipe in (("cpu", on_cpu), ("gpu", on_gpu))
        for cell in recipe.cells
    ]
    return on_cpu.model_copy(update={"description": "", "cells": cells, "fit_to_engine": True})


def _read(path: Path) -> Recipe:
    recipe = Recipe.parse(read_toml(path), str(path))
    # Only a file must have all that its tables name: `run --cell` and `ab` take parts of a recipe.
    for place, table in enumerate(recipe.published, 1):
        for key, known in (("cell", [cell.name for cell in recipe.cells]), ("arm", recipe.arms)):
            if missing := next(table.missing(key, known), None):
                raise BadInput(f"{path}: published[{place}]: {unknown(key, missing, known)}")
    name = recipe.name if "name" in recipe.model_fields_set else path.stem
    cells = [_anchored(cell, path.parent) for cell in recipe.cells]
    return recipe.model_copy(update={"name": name, "cells": cells})


def _anchored(cell: Cell, folder: Path) -> Cell:
    """The cell with its file's full path: beside the recipe, or else in the working folder."""
    if not isinstance(cell, TraceCell | PromptsCell) or cell.path is None:
        return cell
    path = Path(cell.path).expanduser()
    if (folder / path).exists() or not path.exists():
        path = folder / path
    return cell.model_copy(update={"path": str(path.absolute())})
