"""Geometry files: both groupings' cost for any buckets, whether or not we can run the model."""

from pathlib import Path

from msgspec import Struct
from pydantic import Field

from engine_bridge.protocol.validation import Integer, Strict
from engine_bridge.step.layout import SPLITS, LayerBucket
from engine_bridge.support.files import read_json

_LARGEST = 2**48


class _Bucket(Strict):
    layers: Integer = Field(ge=1, le=_LARGEST)
    page_bytes: Integer = Field(ge=1, le=_LARGEST)
    blocks: Integer = Field(ge=1, le=_LARGEST)


class _Geometry(Strict):
    align: Integer = Field(1, ge=1, le=_LARGEST)
    buckets: list[_Bucket] = Field(min_length=1)


class GroupingCost(Struct):
    cost_bytes: int  # of one longest request
    groups: tuple[int, ...]  # how many each bucket becomes


def price_geometry(path: Path) -> dict[str, GroupingCost]:
    geometry = _Geometry.parse(read_json(path), str(path))
    buckets = [LayerBucket(b.layers, b.page_bytes, b.blocks) for b in geometry.buckets]
    splits = {name: split(buckets, geometry.align) for name, split in SPLITS.items()}
    return {name: GroupingCost(split.cost_bytes, split.groups) for name, split in splits.items()}
