"""A run's figures beside published ones."""

from msgspec import Struct

OUTPUT_HASH = "output_hash"  # may stand where a metric does

Figure = float | list[float] | str | None  # a list is a range, and text a hash


class PublishedFigure(Struct, kw_only=True):
    column: str
    cell: str
    arm: str | None  # None for the range over all arms
    metric: str
    change: bool  # both figures are changes against the baseline, as fractions
    ours: Figure
    published: Figure


class PublishedResultRow(Struct):
    title: str
    figures: list[PublishedFigure]


class PublishedResults(Struct):
    title: str
    source: str
    rows: list[PublishedResultRow]
