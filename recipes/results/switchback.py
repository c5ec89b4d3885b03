"""What a switchback was asked to do. Its run keeps this in place of a recipe."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.telemetry.limits import Limit
from recipes.results.runs import CURRENT_ARM, Check

CELL = "live"
SETTLING = 0.2  # of each slice is left out, as it still shows the arm before


class Participation(Struct):
    """How one server took part."""

    pairs: int = 0  # that it was given
    left: str = ""  # when and why it dropped out
    left_with_change: bool = False


class Switchback(Struct, kw_only=True):
    change: dict[str, Any]
    pairs: int
    slice_s: float
    limits: tuple[Limit, ...] = ()
    seed: int = 0
    decide_by: list[str] = []
    until_settled: bool = False  # `pairs` then grows with each round
    canary: int | None = None  # the most servers that may carry the change at once
    together: bool = False  # all servers have the same arm, so a balancer has none to prefer
    rollout: str | None = None  # the command that gives these servers the change for good
    servers: dict[str, Participation] = {}
    checks: list[Check] = []  # how the arms stood against the limits, once it has ended

    @property
    def arms(self) -> tuple[str, str]:
        return CURRENT_ARM, spell_assignments(self.change, ",")

    @property
    def most_exposed(self) -> int:
        """How many servers may carry the change at once."""
        count = len(self.servers)
        return count if self.together else min(self.canary or count, math.ceil(count / 2))

    def order(self) -> Iterator[tuple[int, str]]:
        """Each slice's pair and arm. A coin orders each pair, so no rhythm can favour an arm."""
        coin = random.Random(self.seed)
        for pair in range(self.pairs):
            yield from ((pair, arm) for arm in coin.sample(self.arms, 2))

    def groups(self, pair: int, servers: Sequence[str]) -> tuple[list[str], list[str]]:
        """The servers that take this pair in its order, and those that take it in reverse.

        A burst of traffic then falls on both arms alike. Under a small `canary` the servers take
        the pairs in rotation, and the rest keep their own policy.
        """
        if self.together:
            return list(servers), []
        count = min(len(servers), 2 * self.most_exposed)
        chosen = [servers[(pair * count + place) % len(servers)] for place in range(count)]
        random.Random(f"{self.seed} {pair}").shuffle(chosen)
        return chosen[::2], chosen[1::2]
