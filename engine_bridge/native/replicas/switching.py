"""Switches the policy, live or after a drain. Either every replica switches or none does."""

import asyncio
from collections.abc import Callable, Sequence

from engine_bridge.control.engine import NotIdle, PolicyChange, check_version
from engine_bridge.native.engine_core.wire import Switch
from engine_bridge.native.replicas.replica import Replica, drain_estimate
from engine_bridge.native.replicas.replica_set import ReplicaSet
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput, Busy, Unavailable
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.policy import Policy

# How long a refusal waits for its roll-back, before leaving that to finish by itself.
ROLL_BACK_SECONDS = 1.0


class Switcher:
    def __init__(self, replica_set: ReplicaSet) -> None:
        self._replica_set = replica_set
        self._switch_lock = asyncio.Lock()
        self._waiting_for_idle = False
        self._newest_version = 0  # a version that served requests is never used again
        self._announced = replica_set.policy, 0  # the policy and version of the last policy event
        self._rolling_back: asyncio.Task[None] | None = None

    async def switch(
        self, change: PolicyChange, drain: float, if_version: int | None, *, live: bool = False
    ) -> PolicyReply:
        """Apply `change` to the current policy, or raise with nothing changed.

        If this is cancelled, a drain ends at once and is rolled back.
        """
        replica_set = self._replica_set
        replica_set.ceilings.check(change(replica_set.policy))
        deadline = replica_set.clock() + drain
        await self._acquire_lock(drain)
        before, old_version = replica_set.policy, replica_set.policy_version
        touched: list[Replica] = []
        try:
            if replica_set.closing:
                raise Unavailable(replica_set.closing)
            check_version(old_version, if_version)
            after = change(before)
            replica_set.ceilings.check(after)
            version = self._newest_version + 1
            groups = self._groups(rolling=drain > 0)
            for group in groups:
                if live:
                    self._newest_version = version  # steps may run under it, whatever follows
                else:
                    await self._drain(group, drain, deadline)
                touched += group
                await self._apply(group, Switch(after, version, live))
                if self._announced[1] != version:
                    self._newest_version = version
                    self._announce(after, version)
                if group is groups[-1]:
                    replica_set.policy, replica_set.policy_version = after, version
                replica_set.reopen(group)
        except (Exception, asyncio.CancelledError) as error:
            undone = asyncio.create_task(
                self._roll_back(touched, Switch(before, old_version, live))
            )
            self._rolling_back = undone
            if isinstance(error, Exception):
                await asyncio.wait([undone], timeout=ROLL_BACK_SECONDS)
                if not undone.done():
                    kind = Busy if isinstance(error, NotIdle) else type(error)
                    raise kind(f"{error}; switched replicas go back once idle") from None
            raise
        self._switch_lock.release()
        return PolicyReply(
            applied=True,
            config=after.model_dump(),
            policy_version=version,
            notices=replica_set.policy_notices(),
        )

    async def until_idle(self) -> None:
        await self._replica_set.until(
            lambda: not any(replica.busy for replica in self._replica_set.live)
        )

    async def _acquire_lock(self, drain: float) -> None:
        # A switch that is not waiting for requests to end is over in a moment.
        timeout = drain if self._waiting_for_idle else max(drain, ROLL_BACK_SECONDS)
        try:
            async with asyncio.timeout(timeout if self._switch_lock.locked() else None):
                await self._switch_lock.acquire()
        except TimeoutError:
            raise Busy("another switch is in progress") from None

    def _groups(self, rolling: bool) -> list[list[Replica]]:
        """The replicas that switch together, in order."""
        live = self._replica_set.live
        if rolling and not self._replica_set.options.lockstep and any(each.busy for each in live):
            # The busiest first: if time runs out on it, nothing has to be rolled back.
            live.sort(key=lambda replica: -(drain_estimate([replica]) or 0.0))
            return [[replica] for replica in live]
        return [live]

    async def _drain(self, group: Sequence[Replica], drain: float, deadline: float) -> None:
        """Close the group to new requests, and wait for the ones it has."""
        for replica in group:
            replica.closed = True

        def idle() -> bool:
            return not any(replica.busy for replica in group)

        if idle() or (drain and await self._until(idle, deadline - self._replica_set.clock())):
            return
        running = sum(replica.status.running for replica in group)
        waiting = sum(len(replica.streams) for replica in group) - running
        raise NotIdle(running, waiting, drain_estimate(group), drain)

    async def _until(self, idle: Callable[[], object], timeout: float | None = None) -> bool:
        self._waiting_for_idle = True
        try:
            return await self._replica_set.until(idle, timeout)
        finally:
            self._waiting_for_idle = False

    async def _apply(self, group: Sequence[Replica], switch: Switch) -> None:
        results = [replica.call(switch) for replica in group]
        await asyncio.wait(results, timeout=self._replica_set.server.step_timeout)
        for replica, pending in zip(group, results, strict=True):
            if not pending.done():
                raise Busy(f"replica {replica.index} did not answer, so the switch was undone")
            result = pending.result()
            if result.error:
                where = f"replica {replica.index}: " if len(self._replica_set.replicas) > 1 else ""
                raise (Busy if result.busy else BadInput)(where + result.error)
        for replica in group:
            replica.policy_version = switch.version

    async def _roll_back(self, touched: list[Replica], back: Switch) -> None:
        """Keep new requests off the refused policy, and undo it on each replica in turn."""
        replica_set = self._replica_set

        def ready() -> list[Replica]:
            return [replica for replica in touched if back.live or not replica.busy]

        try:
            for replica in touched:
                replica.closed = True
            replica_set.reopen(
                [replica for replica in replica_set.replicas if replica not in touched]
            )
            while touched:
                await self._until(ready)
                for replica in (undone := ready()):
                    # A replica runs commands in order, so there is no need to await the result.
                    replica.call(back)
                    replica.policy_version = back.version
                    touched.remove(replica)
                replica_set.reopen(undone)
            if self._announced[1] != back.version:
                self._announce(back.policy, back.version)
        finally:
            self._switch_lock.release()

    def _announce(self, after: Policy, version: int) -> None:
        before, self._announced = self._announced[0], (after, version)
        event = PolicyEvent(
            time=self._replica_set.clock(),
            before=before.model_dump(),
            after=after.model_dump(),
            policy_version=version,
        )
        self._replica_set.record([event])
