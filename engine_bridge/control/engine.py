"""All that the control routes know of an engine."""

from collections.abc import Callable
from typing import Protocol

from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Status

PolicyChange = Callable[[Policy], Policy]


class ControlledEngine(Protocol):
    """A call that raises BadInput, Busy or Unavailable has changed nothing."""

    @property
    def policy(self) -> Policy: ...

    def status(self) -> Status:
        """The status without its lease, which the routes keep and add."""

    async def switch(
        self, change: PolicyChange, drain: float, if_version: int | None
    ) -> PolicyReply:
        """Put `change(policy)` in force on every replica or on none. Cancelling ends a drain."""

    async def reset_prefix_cache(self) -> None: ...
