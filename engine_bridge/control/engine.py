"""All that the control routes know of an engine."""

from collections.abc import Callable
from typing import Protocol

from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import Busy
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Status

PolicyChange = Callable[[Policy], Policy]


class ControlledEngine(Protocol):
    """An engine behind the routes. A call that raises a StepdeckError has changed nothing."""

    @property
    def policy(self) -> Policy: ...

    async def status(self) -> Status:
        """The status without its lease and `live_switch`, which the routes keep and add."""

    async def switch(
        self, change: PolicyChange, drain: float, if_version: int | None, *, live: bool = False
    ) -> PolicyReply:
        """Put `change(policy)` in force on every replica or on none. Cancelling ends a drain.

        Without `live`, requests that outlast the drain raise NotIdle.
        """

    async def until_idle(self) -> None: ...

    async def reset_prefix_cache(self) -> None: ...


def check_version(in_force: int, expected: int | None) -> None:
    if expected not in (None, in_force):
        raise Busy(f"the policy has changed: it is at version {in_force}, not {expected}")


class NotIdle(Busy):
    """The refusal of a switch that found requests, after a drain of that long if there was one."""

    def __init__(
        self, running: int, waiting: int, estimate_s: float | None, drained_s: float
    ) -> None:
        self.load = load = f"{running} running, {waiting} waiting"
        wait = "" if estimate_s is None else f"; they need up to about {estimate_s:.1f} s more"
        super().__init__(
            f"the engine was still busy after draining for {drained_s:g} s ({load}){wait}"
            if drained_s
            else f"the engine is busy ({load}){wait}; switch when it is idle, live, or with a drain"
        )
