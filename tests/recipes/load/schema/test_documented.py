"""The manual against the code."""

import re
import tomllib
from pathlib import Path

from engine_bridge.telemetry.metrics import METRICS
from recipes.load.schema import Arm, Criterion, Recipe, Slo, bundled_recipes
from recipes.load.schema.cells import KINDS

DOCS = Path(__file__).parents[4] / "docs"


def test_every_metric_is_defined():
    page = (DOCS / "metrics.md").read_text()
    defined = set(re.findall(r"`(\w+)`", page))
    for stem, levels in re.findall(r"`(\w+)_\{([\w,]+)\}_ms`", page):
        defined |= {f"{stem}_{level}_ms" for level in levels.split(",")}
    assert METRICS.keys() - defined == set()


def test_every_key_and_bundled_recipe_is_described_and_the_example_loads():
    page = (DOCS / "recipes.md").read_text()
    models = (Recipe, Arm, Criterion, Slo, *KINDS.values())
    names = {key for model in models for key in model.model_fields}
    names |= {recipe.name for recipe in bundled_recipes()}
    assert names - set(re.findall(r"[\w-]+", page)) == set()
    example = Recipe.parse(tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.S)[1]))
    assert [cell.name for cell in example.cells] == ["load/qps=4", "load/qps=16"]
