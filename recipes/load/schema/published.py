"""`[[published]]`: tables of others' figures, which a run's report prints beside its own."""

from collections.abc import Collection, Iterator
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from engine_bridge.protocol.errors import unknown
from engine_bridge.protocol.validation import Number, Strict
from engine_bridge.telemetry.metrics import METRICS
from recipes.load.schema.values import Word
from recipes.results.published import OUTPUT_HASH

Figure = Number | Annotated[list[Number], Field(min_length=2, max_length=2)]  # or a range


class Measure(Strict):
    """Which of a run's figures is meant. A table, its row and its column each give a part."""

    cell: str | None = None
    arm: str | None = None
    """Without one, the range over all arms."""
    metric: Annotated[str, Word] | None = None
    change: bool = False
    """The arm's change against the first arm, as a fraction."""

    @field_validator("metric")
    @classmethod
    def _known_metric(cls, metric: str | None) -> str | None:
        if metric not in (None, OUTPUT_HASH, *METRICS):
            raise ValueError(unknown("metric", str(metric), [*METRICS, OUTPUT_HASH]))
        return metric


class PublishedRow(Measure):
    title: str | None = None
    """By default its cell, or else its arm."""
    figures: dict[str, Figure] = {}
    """What was published, by column."""


class PublishedTable(Measure):
    title: str
    source: str
    """What the figures were measured on, and what of them should carry over."""
    columns: dict[str, Measure] = Field(min_length=1)
    rows: list[PublishedRow] = Field(min_length=1)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for number, row in enumerate(self.rows, 1):
            if strays := row.figures.keys() - self.columns.keys():
                raise ValueError(f"row {number}: {unknown('column', min(strays), self.columns)}")
            for column in self.columns:
                measure, place = self.measure(row, column), f"row {number}, column {column!r}"
                if not (measure.cell and measure.metric):
                    raise ValueError(f"{place} needs a cell and a metric")
                if measure.metric == OUTPUT_HASH and (measure.change or column in row.figures):
                    raise ValueError(f"{place}: a hash has no change and no published figure")
        return self

    def measure(self, row: PublishedRow, column: str) -> Measure:
        parts = (self.columns[column], row, self)
        given = {key: [getattr(part, key) for part in parts] for key in Measure.model_fields}
        return Measure(**{key: next(filter(None, each), each[0]) for key, each in given.items()})

    def missing(self, key: str, known: Collection[str]) -> Iterator[str]:
        """The cells or arms that the table names, and that are not among those known."""
        for part in (self, *self.columns.values(), *self.rows):
            if (name := getattr(part, key)) and name not in known:
                yield name
