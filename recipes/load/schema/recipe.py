"""A recipe: arms, cells and the criteria that judge them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.protocol.validation import Integer, Number, Strict
from engine_bridge.simulator.cost import CostModel
from engine_bridge.telemetry.metrics import GOODPUT, METRICS
from recipes.load.schema.cells import BaseCell, Cell, EngineKind, parse_cells
from recipes.load.schema.published import PublishedTable
from recipes.load.schema.values import CostTerms, EngineFlags, PolicyChange, Word, table
from recipes.results.runs import CURRENT_ARM, name_matches

DEFAULT_REPEATS = 4
MAX_RECIPE_CELLS = 10_000

Patterns = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def deciding_metrics(names: Iterable[str]) -> list[str]:
    """The metric names, validated and deduplicated."""
    metrics = list(dict.fromkeys(name.strip().lower() for name in names))
    for metric in metrics:
        if metric not in METRICS:
            raise ValueError(unknown("metric", metric, METRICS))
        if not METRICS[metric].better:
            raise ValueError(f"{metric} is good neither high nor low, so it can decide nothing")
    return metrics


DecidingMetrics = Annotated[Patterns, AfterValidator(deciding_metrics)]


class Arm(Strict):
    """A policy, and where it runs. A recipe writes the policy keys directly in the arm."""

    policy: PolicyChange = {}
    engine: EngineFlags = {}
    url: str | None = None
    model: str | None = None
    """The name to ask another server for; by default the first that it lists."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        if isinstance(values, Arm):
            return values
        keys = table(values)
        arm = {key: keys.pop(key) for key in cls.model_fields if key in keys}
        if flags := keys.keys() & EngineOptions.model_fields.keys():
            raise ValueError(f"{min(flags)} is an engine flag; put it in the arm's engine table")
        return arm | {"policy": table(arm.get("policy", {})) | keys}

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.url and self.engine:
            raise ValueError("engine flags do not apply to an arm with a url")
        return self


class Criterion(Strict):
    cells: Patterns = ["*"]
    arms: Patterns = ["*"]
    metric: Annotated[str, Word]
    expect: Annotated[Literal["no_worse", "better"], Word] | None = None
    margin: Number | None = Field(None, ge=0)
    """A fraction: how much worse is still no worse (0.02), or how much better is better (0)."""
    min: Number | None = None
    max: Number | None = None

    @field_validator("metric")
    @classmethod
    def _known_metric(cls, metric: str) -> str:
        if metric not in METRICS:
            raise ValueError(unknown("metric", metric, METRICS))
        return metric

    @model_validator(mode="after")
    def _one_demand(self) -> Self:
        absolute = self.min is not None or self.max is not None
        if absolute == (self.expect is not None):
            raise ValueError("give either expect, or min and/or max")
        if absolute and self.margin is not None:
            raise ValueError("margin applies only with expect")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        if self.margin and self.margin >= 1 and not self._can_double:
            raise ValueError(
                f"margin is a fraction: write {self.margin / 100:g} for {self.margin:g}%"
            )
        if self.expect and not METRICS[self.metric].better:
            raise ValueError(f"{self.metric} is good neither high nor low; give min or max")
        return self

    @property
    def _can_double(self) -> bool:
        """Whether the margin lies above the baseline, where 100% or more has a meaning."""
        return (self.expect == "better") == (METRICS[self.metric].better == "higher")

    @property
    def allowed_margin(self) -> float:
        if self.margin is not None:
            return self.margin
        return 0.02 if self.expect == "no_worse" else 0.0

    def covers(self, cell: str, arm: str) -> bool:
        return name_matches(cell, self.cells) and name_matches(arm, self.arms)


class Recipe(Strict):
    """Lists in cells are expanded here. `Recipe.parse(recipe.dump())` gives the recipe again."""

    name: str = "recipe"
    description: str = ""
    repeats: Integer | None = Field(None, ge=1, le=10_000)
    seed: Integer = Field(0, ge=0, lt=2**63)
    warmup: bool = True
    fit_to_engine: bool = False
    """Cut lengths and sizes that the engine has no room for, where they would be refused."""
    policy: PolicyChange = {}
    engine: EngineFlags = {}
    cost: CostTerms = {}
    """Under --simulate, terms for a cost model that leaves them out."""
    arms: dict[str, Arm] = Field({}, validate_default=True)
    cells: list[Cell] = Field([], validate_default=True)
    criteria: list[Criterion] = []
    decide_by: DecidingMetrics = []
    published: list[PublishedTable] = []

    @field_validator("arms")
    @classmethod
    def _policy_as_found(cls, arms: dict[str, Arm]) -> dict[str, Arm]:
        return arms or {CURRENT_ARM: Arm()}

    @field_validator("cells", mode="before")
    @classmethod
    def _expanded(cls, tables: object) -> list[BaseCell]:
        if not isinstance(tables, list):
            raise ValueError("write each cell under [[cells]], with two brackets")
        if not tables:
            raise ValueError("a recipe needs a [[cells]] table; `stepdeck recipes noise` shows one")
        cells: list[BaseCell] = []
        for place, values in enumerate(tables, 1):
            try:
                ready = isinstance(values, BaseCell)
                cells += [values] if ready else parse_cells(values, f"cell {place}")
            except BadInput as error:
                raise ValueError(str(error)) from None
            if len(cells) > MAX_RECIPE_CELLS:
                raise ValueError(f"there are more than a recipe's limit of {MAX_RECIPE_CELLS:,}")
        for kind in get_args(EngineKind):
            for name, uses in Counter(c.name for c in cells if c.only_on in (None, kind)).items():
                if uses > 1:
                    raise ValueError(
                        f"{uses} cells are named {name!r}; give each a name of its own"
                    )
        return cells

    @model_validator(mode="after")
    def _criteria_match(self) -> Self:
        names = [cell.name for cell in self.cells]
        for place, criterion in enumerate(self.criteria, 1):
            for what, patterns, known in (
                ("cell", criterion.cells, names),
                ("arm", criterion.arms, list(self.arms)),
            ):
                for pattern in patterns or [""]:
                    if not any(name_matches(name, [pattern]) for name in known):
                        raise ValueError(f"criteria[{place}]: {unknown(what, pattern, known)}")
            for cell in self.cells:
                covered = name_matches(cell.name, criterion.cells) and cell.expect == "valid"
                if covered and criterion.metric in GOODPUT and cell.slo is None:
                    raise ValueError(f"criteria[{place}]: cell {cell.name!r} needs an slo")
        goodput = any(metric in GOODPUT for metric in self.decide_by)
        if goodput and not any(cell.slo for cell in self.cells):
            raise ValueError("decide_by: goodput needs a cell with an slo")
        return self

    @property
    def baseline_arm(self) -> str:
        return next(iter(self.arms))

    @property
    def depends_on_engine(self) -> bool:
        return self.fit_to_engine or any(cell.only_on for cell in self.cells)

    @property
    def named_metrics(self) -> list[str]:
        """The metrics that the recipe names. Trials add them, since they may be any quantile."""
        tables = self.published
        shown = [
            t.measure(row, column).metric for t in tables for row in t.rows for column in t.columns
        ]
        named = (*self.decide_by, *(rule.metric for rule in self.criteria), *shown)
        return [name for name in dict.fromkeys(named) if name and name in METRICS]

    def repeats_for(self, deterministic: bool) -> int:
        """The recipe's repeats. By default, one is enough if nothing varies or is compared."""
        compares = len(self.arms) > 1 or self.criteria
        return self.repeats or (DEFAULT_REPEATS if compares and not deterministic else 1)

    def changes(self, cell: Cell, arm: str) -> list[dict[str, Any]]:
        """The policy changes that make a trial, in the order in which they merge."""
        return [change for change in (self.policy, cell.policy, self.arms[arm].policy) if change]

    def policy_for(self, found: Policy, cell: Cell, arm: str) -> Policy:
        for change in self.changes(cell, arm):
            found = found.merged(change)
        return found

    def terms_for(self, cost: CostModel) -> dict[str, Any]:
        """The recipe's cost terms that this cost model does not set."""
        stated = cost.model_dump(exclude_unset=True, exclude_none=True)
        return {key: value for key, value in self.cost.items() if key not in stated}

    def only(self, patterns: Sequence[str]) -> "Recipe":
        """The cells that these names or globs pick, with the criteria that judge them."""
        for pattern in patterns:
            if not any(name_matches(cell.name, [pattern]) for cell in self.cells):
                raise BadInput(unknown("cell", pattern, [cell.name for cell in self.cells]))
        return self.with_cells([cell for cell in self.cells if name_matches(cell.name, patterns)])

    def with_cells(self, cells: list[Cell]) -> "Recipe":
        """A copy of the recipe with these cells, and only the criteria that match them."""
        criteria = [
            rule.model_copy(update={"cells": left})
            for rule in self.criteria
            if (left := [p for p in rule.cells if any(name_matches(c.name, [p]) for c in cells)])
        ]
        return Recipe.parse(dict(self) | {"cells": cells, "criteria": criteria})

    def dump(self) -> dict[str, Any]:
        """The recipe as plain JSON values."""
        return self.model_dump(mode="json")

    def against(self, change: Mapping[str, Any]) -> "Recipe":
        """This recipe's cells and criteria, for the current policy against `change`."""
        arm = spell_assignments(change, ",")
        criteria = [rule.model_copy(update={"arms": ["*"]}) for rule in self.criteria]
        arms = {CURRENT_ARM: {}, arm: change}
        return Recipe.parse(dict(self) | {"name": f"ab {arm}", "arms": arms, "criteria": criteria})
