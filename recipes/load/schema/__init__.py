"""The recipe format."""

from recipes.load.schema.cells import (
    Cell,
    ClosedCell,
    InjectCell,
    PromptsCell,
    RateCell,
    Slo,
    TraceCell,
    parse_cells,
)
from recipes.load.schema.loading import bundled_recipes, load_recipe
from recipes.load.schema.recipe import Arm, Criterion, Recipe

__all__ = [
    "Arm",
    "Cell",
    "ClosedCell",
    "Criterion",
    "InjectCell",
    "PromptsCell",
    "RateCell",
    "Recipe",
    "Slo",
    "TraceCell",
    "bundled_recipes",
    "load_recipe",
    "parse_cells",
]
