"""The lease that keeps two runners from interleaving on one engine."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from engine_bridge.control.engine import PolicyChange
from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.policy import Policy

Holder = Annotated[str, Meta(min_length=1, max_length=500)]


class Leases:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lease: Lease | None = None
        self._expires_at = 0.0
        self._numbers = count(1)

    def current(self, policy: Policy) -> Lease | None:
        """The live lease, or an expired one whose policy is still to be restored."""
        if self._lease is None or self._clock() < self._expires_at:
            return self._lease
        left_behind = self._lease.restores or self._lease.restore != policy.model_dump()
        return replace(self._lease, expired=True) if left_behind else None

    def claim(self, holder: str, ttl_s: float, policy: Policy, *, restores: bool) -> Lease:
        """Take the lease, or renew one's own."""
        if self._lease is None or self._lease.holder != holder:
            other = self.current(policy)
            if other and not other.expired:
                raise Busy(f"another runner is using this engine: {other.holder}")
            self._lease = Lease(
                holder=holder,
                expired=False,
                restore=other.restore if other else policy.model_dump(),
                inherited_from=other.holder if other else None,
                restores=restores,
                number=next(self._numbers),
            )
        elif self._lease.restores and self._clock() >= self._expires_at:
            # A renewal that was held up must not keep a change that its runner counts as gone.
            raise Busy(f"the lease of {holder} has ended")
        self._expires_at = self._clock() + ttl_s
        return self._lease

    def check_holder(self, holder: str) -> None:
        if not (self._lease and self._lease.holder == holder and self._clock() < self._expires_at):
            raise Busy(f"{holder} does not hold the engine's lease")

    def release(self, holder: str) -> None:
        if self._lease and self._lease.holder == holder:
            self._expires_at = -math.inf
            if not self._lease.restores:
                self._lease = None

    def restored(self, holder: str) -> None:
        if self._lease and self._lease.holder == holder and self._clock() >= self._expires_at:
            self._lease = None

    def switched(self, change: PolicyChange, policy: Policy) -> None:
        """Note a switch that was not the holder's, so that no restore undoes it."""
        if self._lease and self._lease.restores:
            with suppress(BadInput):
                policy = change(Policy.parse(self._lease.restore))
            self._lease = replace(self._lease, restore=policy.model_dump())
        elif self._clock() >= self._expires_at:
            self._lease = None
