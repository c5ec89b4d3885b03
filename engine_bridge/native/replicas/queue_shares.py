"""Who still gets into a full queue under `fair_share`."""

from collections import Counter
from collections.abc import Mapping


class QueueShares:
    """Each tenant's use of one of the queue's limits: on requests, or on tokens.

    Beyond the limit lies a reserve of the same size, for tenants under their share. None of them
    holds more than it leaves free there, so a second flood leaves room too.
    """

    def __init__(self) -> None:
        self._used: Counter[str | None] = Counter()

    def add(self, tenant: str | None, amount: int) -> None:
        self._used[tenant] += amount
        if not self._used[tenant]:
            del self._used[tenant]

    def has_room(
        self, tenant: str | None, amount: int, total: int, limit: int, weights: Mapping[str, float]
    ) -> bool:
        """Whether `amount` more may join the `total` of all tenants, though over `limit`."""
        used = self._used
        others = len(used) - (tenant in used)
        extra = sum(each - 1 for name, each in weights.items() if name in used and name != tenant)
        weight = 1 if tenant is None else weights.get(tenant, 1)
        share = limit * weight / (weight + others + extra)
        # A tenant's first request may be larger than its share, or it could never get in.
        is_within_share = not used[tenant] or used[tenant] + amount <= share
        return bool(others) and is_within_share and used[tenant] + amount <= 2 * limit - total
