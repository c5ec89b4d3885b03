"""Finds where a recipe sweeps a load or the chunk, whether by a list, by cells or by arms."""

import re
from collections import defaultdict
from collections.abc import Iterator

from recipes.load.schema.cells import Cell
from recipes.load.schema.recipe import Recipe
from recipes.results.runs import Sweep, SweepLine

_LOAD_KEYS = ("qps", "speed", "concurrency")
_NUMBERED = re.compile(r"[-_= ]*\d[\d.]*")  # as in `chunk-512`
_FEWEST_VALUES = 3  # two are an A/B test

_Point = tuple[float, str, str]  # the key's value, the cell and the arm


def find_sweeps(recipe: Recipe) -> list[Sweep]:
    sweeps = []
    for key in (*_LOAD_KEYS, "chunk"):
        lines = list(_lines(recipe, key))
        cells = [_shared([cell for _, cell, _ in points]) for points in lines]
        arms = [_shared([arm for _, _, arm in points]) for points in lines]
        # Different workloads have unlike rates, so they share a plot only against the chunk.
        groups: dict[str, list[int]] = defaultdict(list)
        for place, cell in enumerate(cells):
            groups[cell if key != "chunk" or len(set(cells)) == 1 else ""].append(place)
        for name, places in groups.items():
            parts = [each for each in (cells, arms) if len({each[p] for p in places}) > 1]
            labels = [", ".join(each[p] for each in parts or [arms]) or name for p in places]
            if len(set(labels)) < len(labels):  # the shared names do not tell them apart
                labels = [f"{lines[p][0][1]}, {lines[p][0][2]}" for p in places]
            named = zip(labels, places, strict=True)
            sweeps.append(Sweep(key, name, [SweepLine(label, lines[p]) for label, p in named]))
    return sweeps


def _lines(recipe: Recipe, key: str) -> Iterator[list[_Point]]:
    """The trials that differ in `key` alone. A load's `count` may follow its rate."""
    alike: dict[str, dict[float, _Point]] = defaultdict(dict)
    for cell in recipe.cells:
        if cell.expect != "valid" or (key != "chunk" and not getattr(cell, key, None)):
            continue
        shape = _shape(cell, key)
        for arm, own in recipe.arms.items():
            policy = {k: v for change in recipe.changes(cell, arm) for k, v in change.items()}
            value = policy.pop(key, None) if key == "chunk" else getattr(cell, key)
            twin = arm if key != "chunk" or "chunk" not in own.policy else ""
            if value:
                rest = repr((shape, sorted(policy.items()), own.engine, own.url, own.model, twin))
                alike[rest].setdefault(value, (value, cell.name, arm))
    return (sorted(found.values()) for found in alike.values() if len(found) >= _FEWEST_VALUES)


def _shape(cell: Cell, key: str) -> str:
    ignored = ("name", "policy") if key == "chunk" else ("name", "policy", "count", key)
    return repr([pair for pair in cell if pair[0] not in ignored])


def _shared(names: list[str]) -> str:
    """The common part of some names: `load/seats=8` for `load/qps=1,seats=8` and its siblings."""
    if len(set(names)) == 1:
        return names[0]
    families, _, labels = zip(*(name.partition("/") for name in names), strict=True)
    parts = [part for part in labels[0].split(",") if all(part in e.split(",") for e in labels)]
    stems = {*families} if len({*families}) == 1 else {_NUMBERED.sub("", f) for f in families}
    family = stems.pop() if len(stems) == 1 else ""
    return "/".join(filter(None, [family, ",".join(parts)]))
