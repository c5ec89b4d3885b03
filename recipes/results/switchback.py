"""What a switchback was asked to do. Its run keeps this in place of a recipe."""

import random
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.telemetry.limits import Limit
from recipes.results.runs import CURRENT_ARM, Check

CELL = "live"
SETTLING = 0.2  # of each slice is left out, as it still shows the arm before


class Switchback(Struct, kw_only=True):
    change: dict[str, Any]
    pairs: int
    slice_s: float
    limits: tuple[Limit, ...] = ()
    seed: int = 0
    decide_by: list[str] = []
    until_settled: bool = False  # `pairs` then grows with each round
    checks: list[Check] = []  # how the arms stood against the limits, once it has ended

    @property
    def arms(self) -> tuple[str, str]:
        return CURRENT_ARM, spell_assignments(self.change, ",")

    def order(self) -> Iterator[tuple[int, str]]:
        """Each slice's pair and arm. A coin orders each pair, so no rhythm can favour an arm."""
        coin = random.Random(self.seed)
        for pair in range(self.pairs):
            yield from ((pair, arm) for arm in coin.sample(self.arms, 2))
