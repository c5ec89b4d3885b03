"""The lease that keeps two runners from interleaving on one engine."""

from collections.abc import Callable

from msgspec.structs import replace

from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.errors import Busy
from engine_bridge.protocol.policy import Policy


class Leases:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lease: Lease | None = None
        self._expires_at = 0.0

    def current(self, policy: Policy) -> Lease | None:
        """The live lease, or an expired one whose holder did not restore the policy."""
        if self._lease is None or self._clock() < self._expires_at:
            return self._lease
        left_behind = self._lease.restore != policy.model_dump()
        return replace(self._lease, expired=True) if left_behind else None

    def claim(self, holder: str, ttl_s: float, policy: Policy) -> Lease:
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
            )
        self._expires_at = self._clock() + ttl_s
        return self._lease

    def release(self, holder: str) -> None:
        if self._lease and self._lease.holder == holder:
            self._lease = None

    def switched(self) -> None:
        """A switch drops an expired lease: the policy from before it is no longer wanted."""
        if self._clock() >= self._expires_at:
            self._lease = None
