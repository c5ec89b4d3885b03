"""Geometry files: both groupings' cost for any buckets, whether or not we can run the model."""

from pathlib import Path

from pydantic import Field

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.options import Grouping
from engine_bridge.protocol.validation import Integer, Strict
from engine_bridge.step.layout import SPLITS, LayerBucket
from engine_bridge.support.files import read_json

_BUNDLED = Path(__file__).with_name("geometries")
_LARGEST = 2**48


class _Bucket(Strict):
    layers: Integer = Field(ge=1, le=_LARGEST)
    page_bytes: Integer = Field(ge=1, le=_LARGEST)
    blocks: Integer = Field(ge=1, le=_LARGEST)


class GroupingCost(Strict):
    cost_bytes: Integer = Field(ge=1)
    """Of one longest request."""
    groups: list[Integer]
    """How many each bucket becomes."""


class Geometry(Strict):
    align: Integer = Field(1, ge=1, le=_LARGEST)
    buckets: list[_Bucket] = Field(min_length=1)
    published: dict[Grouping, GroupingCost] = Field({})

    def costs(self) -> dict[str, GroupingCost]:
        buckets = [LayerBucket(b.layers, b.page_bytes, b.blocks) for b in self.buckets]
        splits = {name: split(buckets, self.align) for name, split in SPLITS.items()}
        return {  # unchecked, since a product of sizes may pass the limit on what a file gives
            name: GroupingCost.model_construct(cost_bytes=each.cost_bytes, groups=[*each.groups])
            for name, each in splits.items()
        }


def load_geometry(path: Path) -> Geometry:
    """A JSON file, or else a bundled name."""
    if not path.exists():
        bundled = {each.stem: each for each in sorted(_BUNDLED.glob("*.json"))}
        if (name := str(path).lower()) not in bundled:
            cause = unknown("bundled geometry", str(path), bundled)
            raise BadInput(f"cannot read {path}: no such file, and {cause}")
        path = bundled[name]
    return Geometry.parse(read_json(path), str(path))
