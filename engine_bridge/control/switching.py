"""Policy switches of any engine (drain, when idle, live), and the restore when a lease ends."""

import asyncio
import time
from contextlib import nullcontext, suppress
from typing import Annotated

from msgspec import Meta, Struct

from engine_bridge.control.engine import ControlledEngine, NotIdle, PolicyChange
from engine_bridge.control.lease import Holder, Leases
from engine_bridge.protocol.control import Lease, PolicyReply
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.policy import Policy, check_live

Natural = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]

_POLL_S = 0.2  # for the end of a lease that restores


class SwitchQuery(Struct):
    drain: Seconds = 0.0
    when_idle: Seconds = 0.0
    live: bool = False
    if_version: Natural | None = None
    holder: Holder | None = None


class Switches:
    def __init__(self, engine: ControlledEngine, *, live_switch: bool) -> None:
        self._engine = engine
        self._live_switch = live_switch
        self._leases = Leases(time.monotonic)
        self._holder_lock = asyncio.Lock()  # so that a holder's last switch ends before a restore
        self._restoring: asyncio.Task[None] | None = None

    @property
    def lease(self) -> Lease | None:
        return self._leases.current(self._engine.policy)

    async def switch(self, change: PolicyChange, query: SwitchQuery) -> PolicyReply:
        ways = [way for way in ("drain", "when_idle", "live") if getattr(query, way)]
        if len(ways) > 1:
            raise BadInput(f"{' and '.join(ways)} are different ways to switch; give one of them")
        async with self._holder_lock if query.holder else nullcontext():
            if query.holder:
                self._leases.check_holder(query.holder)
            if query.live:
                reply = await self._live(change, query.if_version)
            elif query.when_idle:
                reply = await self._when_idle(change, query.when_idle, query.if_version)
            else:
                reply = await self._engine.switch(change, query.drain, query.if_version)
        if not query.holder:
            self._leases.switched(change, self._engine.policy)
        return reply

    def claim(self, holder: str, ttl_s: float, *, restores: bool) -> Lease:
        policy, other = self._engine.policy, self.lease
        if restores:
            restore = Policy.parse(other.restore) if other and other.expired else policy
            check_live(policy, restore, allowed=self._live_switch)
        lease = self._leases.claim(holder, ttl_s, policy, restores=restores)
        if lease.restores and (self._restoring is None or self._restoring.done()):
            self._restoring = asyncio.create_task(self._restore_at_the_end())
        return lease

    async def release(self, holder: str) -> None:
        self._leases.release(holder)
        await self._restore_if_due()

    async def _live(self, change: PolicyChange, if_version: int | None) -> PolicyReply:
        def checked(policy: Policy) -> Policy:
            check_live(policy, after := change(policy), allowed=self._live_switch)
            return after

        return await self._engine.switch(checked, 0.0, if_version, live=True)

    async def _when_idle(
        self, change: PolicyChange, seconds: float, if_version: int | None
    ) -> PolicyReply:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return await self._engine.switch(change, 0.0, if_version)
            except NotIdle as refusal:
                if (left := deadline - time.monotonic()) <= 0:
                    raise Busy(
                        f"the engine had no idle moment in {seconds:g} s ({refusal.load}); "
                        "wait longer, or switch live or with a drain"
                    ) from None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._engine.until_idle(), left)

    async def _restore_at_the_end(self) -> None:
        while (lease := self.lease) and lease.restores:
            await asyncio.sleep(_POLL_S)
            await self._restore_if_due()

    async def _restore_if_due(self) -> None:
        """Restore the policy of an expired lease. A refused restore is tried again later."""
        async with self._holder_lock:
            if not ((lease := self.lease) and lease.restores and lease.expired):
                return
            with suppress(StepdeckError):
                if lease.restore != self._engine.policy.model_dump():
                    # Read the lease only then: a switch that is queued first may amend it.
                    await self._live(lambda _: Policy.parse((self.lease or lease).restore), None)
                self._leases.restored(lease.holder)
