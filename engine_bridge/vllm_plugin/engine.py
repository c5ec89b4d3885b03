"""vLLM's engine cores as the one engine that the control routes know."""

import asyncio
import heapq
import time
import uuid
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from engine_bridge.control.engine import NotIdle, PolicyChange, check_version
from engine_bridge.control.ring import Ring
from engine_bridge.control.totals import largest, longest_step, oldest_wait_priority
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput, Busy, Unavailable
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import ReplicaStatus, Status, StepInProgress
from engine_bridge.support.hash_key import HashKey
from engine_bridge.support.version import VERSION
from engine_bridge.vllm_plugin import ELASTIC_RANKS, SCHEDULER, wire
from engine_bridge.vllm_plugin.front import Front

_POLL_S = 0.1
_DRAIN_POLL_S = 0.02
_FRESH_WAIT_S = 0.25  # a core answers only between steps; /status gives older figures after this
_ANSWER_WAIT_S = 30.0
_SETTLE_S = 1.0  # for another switch, or for blocks that a step in flight still holds
_CLOCK_TRIES = 3
_COUPLED_ELSEWHERE = (
    "under external or hybrid load balancing a switch would reach only this API server's ranks, "
    "and an expert model's ranks step together; let one API server balance them all"
)


def _has_only_a_step_left(replica: ReplicaStatus) -> bool:
    """Under async scheduling a step outlives its requests, and is then about to end."""
    return not (replica.idle or replica.running or replica.waiting)


class VllmEngine:
    """A ControlledEngine over vLLM's engine cores. It runs on the API server's one event loop."""

    def __init__(
        self, engine_client: Any, config: Any, vllm_version: str, hash_key: HashKey
    ) -> None:
        self.ring = Ring(uuid.uuid4().hex, hash_key)
        self.closing: str | None = None
        self._origin, self._started_unix = time.monotonic(), time.time()
        self._client = engine_client
        self._config = config
        self._vllm_version = vllm_version
        self._version = 0
        self._why_fixed: dict[str, str] = {}  # a key that one rank cannot change, none may
        self._notices: list[str] = []
        self._fault: str | None = None
        self._lost: str | None = None  # why the cores cannot be reached
        self._replicas: list[ReplicaStatus] = []
        self._long_steps: dict[int, StepInProgress] = {}  # by replica
        self._sent_at_report = 0
        self._polling: asyncio.Task[None] | None = None
        self._switching = asyncio.Lock()

    def clock(self) -> float:
        return time.monotonic() - self._origin

    async def start(self) -> None:
        """Raises Unavailable unless every engine core runs the plug-in."""
        if getattr(self._config.parallel_config, "enable_elastic_ep", False):
            raise Unavailable(ELASTIC_RANKS)
        self._cores = list(self._client.engine_core.core_engines)
        self._ranks = list(self._client.engine_core.engine_ranks_managed)
        for replica in range(len(self._cores)):
            self._description = found = await self._attach(replica)
            self._why_fixed |= found.capabilities.why_fixed
            self._notices += [each for each in found.notices if each not in self._notices]
        self.policy = self._description.stock_policy
        self._notices += (partial_reach := self._notices_of_other_ranks())
        if partial_reach and self._config.model_config.is_moe:
            self._why_fixed = dict.fromkeys(Policy.model_fields, _COUPLED_ELSEWHERE)
            self._notices.append(f"Recording only: {_COUPLED_ELSEWHERE}")
        self._front = Front(self._client, self.clock, self.ring)
        await self._poll()
        loops = [self._keep_polling(), *map(self._keep_watching, self._cores)]
        self._tasks = list(map(asyncio.create_task, loops))

    async def status(self) -> Status:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FRESH_WAIT_S):
                await self._refresh()
                while not self._lost and any(map(_has_only_a_step_left, self._replicas)):
                    await self._refresh()
        if self._lost:
            raise Unavailable(self._lost)
        return self._last_status()

    async def switch(
        self, change: PolicyChange, drain: float, if_version: int | None, *, live: bool = False
    ) -> PolicyReply:
        self._last_status().check(change(self.policy))
        deadline = self.clock() + drain
        try:
            await asyncio.wait_for(self._switching.acquire(), max(drain, _SETTLE_S))
        except TimeoutError:
            raise Busy("another switch is in progress") from None
        try:
            if self.closing:
                raise Unavailable(self.closing)
            check_version(self._version, if_version)
            self._last_status().check(policy := change(self.policy))
            if live:
                await self.status()  # so that the steps so far come before the policy event
            else:
                await self._drain(drain, deadline)
            await self._put_in_force(policy)
            self._fault = None
        finally:
            self._front.admitting.set()
            self._switching.release()
        return PolicyReply(
            applied=True,
            config=policy.model_dump(),
            policy_version=self._version,
            notices=self._notices_of_other_ranks(),
        )

    async def until_idle(self) -> None:
        while not (await self.status()).idle:
            await asyncio.sleep(_DRAIN_POLL_S)

    async def reset_prefix_cache(self) -> None:
        deadline = self.clock() + _SETTLE_S
        while not await self._client.reset_prefix_cache():
            if self.clock() > deadline:
                raise Busy("vLLM resets its prefix cache only while no request holds a block")
            await asyncio.sleep(_POLL_S)

    async def _attach(self, replica: int) -> wire.RankDescription:
        rank, core = self._ranks[replica], self._cores[replica]
        try:
            async with asyncio.timeout(_ANSWER_WAIT_S):
                for _ in range(_CLOCK_TRIES):
                    reply = await self._call(core, wire.Attach(replica, self.clock()))
        except TimeoutError:
            raise Unavailable(f"the engine core of rank {rank} does not answer") from None
        except Unavailable as error:
            fix = f"start it with --scheduler-cls {SCHEDULER}"
            if (given := self._config.scheduler_config.scheduler_cls) == SCHEDULER:
                cause = f"rank {rank} does not answer the plug-in ({error})"
                raise Unavailable(f"{cause}; if it is on a --headless node, {fix}") from None
            if given:
                fix += f" in place of {given}: vLLM takes only one, so not Dynamo's as well"
            raise Unavailable(fix) from None
        if not isinstance(reply, wire.RankDescription):
            raise Unavailable(reply.cause if isinstance(reply, wire.Refusal) else repr(reply))
        return reply

    def _notices_of_other_ranks(self) -> list[str]:
        """Under external or hybrid load balancing, other API servers have the other ranks."""
        if len(self._ranks) == (size := self._config.parallel_config.data_parallel_size):
            return []
        ranks = ", ".join(map(str, self._ranks))
        return [
            f"This API server records and switches only data-parallel rank {ranks} of {size}; "
            "the others have API servers of their own"
        ]

    async def _drain(self, drain: float, deadline: float) -> None:
        """Hold new requests until the engine cores are idle, or raise NotIdle. With no time to
        drain, requests are held only if the cores seem idle already."""
        if drain or (status := await self.status()).idle:
            self._front.admitting.clear()
            while not (status := await self.status()).idle and self.clock() < deadline:
                await asyncio.sleep(_DRAIN_POLL_S)
        if not status.idle:
            raise NotIdle(status.running, status.waiting, status.drain_estimate_s, drain)

    async def _put_in_force(self, policy: Policy) -> None:
        for reply in await self._call_all(wire.Prepare(policy)):
            if isinstance(reply, wire.Refusal):
                raise BadInput(reply.cause)
        # Once one core may have committed, all must, even if the operator has left.
        commit = asyncio.create_task(self._commit(policy))
        try:
            await asyncio.shield(commit)
        except asyncio.CancelledError:
            await commit
            raise

    async def _commit(self, policy: Policy) -> None:
        before, version = self.policy.model_dump(), self._version + 1
        # With no time limit: a core in a long step still commits when that ends.
        await asyncio.gather(*(self._call(core, wire.Commit(version)) for core in self._cores))
        self.policy, self._version = policy, version
        after = policy.model_dump()
        self.ring.extend(
            [PolicyEvent(time=self.clock(), before=before, after=after, policy_version=version)]
        )

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            await self._refresh()
            # One core has gone back to stock scheduling by itself, so the others follow.
            stock = self._description.stock_policy
            if self._fault and self.policy is not stock and not self._switching.locked():
                async with self._switching:
                    with suppress(Unavailable):
                        await self._put_in_force(stock)

    async def _keep_watching(self, core: Any) -> None:
        with suppress(Unavailable):
            while isinstance(reply := await self._call(core, wire.Watch()), wire.LongStep):
                self._long_steps[reply.step.replica] = reply.step

    async def _refresh(self) -> None:
        """Wait for a report that was asked for after this call. One is asked for at a time."""
        if self._polling and not self._polling.done():
            await asyncio.shield(self._polling)
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        await asyncio.shield(self._polling)

    async def _poll(self) -> None:
        sent = self._front.sent
        try:  # with no time limit: a report that is given up takes its events with it
            replies = await asyncio.gather(*map(self._report_of, self._cores))
        except Unavailable as error:
            self._lost = str(error)
            return
        reports = [reply for reply in replies if isinstance(reply, wire.RankReport)]
        for report in reports:
            self._front.name(report.events)
            self._fault = report.fault or self._fault
            self._why_fixed = report.why_fixed | self._why_fixed
        each = [report.events for report in reports]
        self.ring.extend(list(heapq.merge(*each, key=lambda event: event.time)))
        self._replicas, self._sent_at_report = [report.status for report in reports], sent
        self._lost = None

    async def _report_of(self, core: Any) -> wire.RankReply:
        reply = await self._call(core, wire.Poll())
        if isinstance(reply, wire.RankReport):  # so the core is between two steps
            self._long_steps.pop(reply.status.replica, None)
        return reply

    async def _call_all(self, command: wire.RankCommand) -> list[wire.RankReply]:
        try:
            async with asyncio.timeout(_ANSWER_WAIT_S):
                return await asyncio.gather(*(self._call(core, command) for core in self._cores))
        except TimeoutError:
            raise Unavailable("one of vLLM's engine cores does not answer") from None

    async def _call(self, core: Any, command: wire.RankCommand) -> wire.RankReply:
        call = self._client.engine_core._call_utility_async
        try:
            return wire.read_reply(await call(wire.UTILITY, wire.as_text(command), engine=core))
        except Exception as error:  # vLLM raises nothing narrower
            raise Unavailable(f"vLLM's engine core cannot be reached: {error}") from None

    def _last_status(self) -> Status:
        replicas, found, model = self._replicas, self._description, self._config.model_config
        unreported = self._front.sent - self._sent_at_report  # on their way to an engine core
        for each, rank in zip(replicas, self._ranks, strict=True):
            each.data_parallel_rank = rank
            step = self._long_steps.get(each.replica)
            each.step_in_progress = step.at(self.clock()) if step else None
        return Status(
            engine="vllm",
            boot_id=self.ring.boot_id,
            version=VERSION,
            started_unix=self._started_unix,
            time=self.clock(),
            last_seq=self.ring.last_seq,
            model=model.served_model_name,
            device=self._config.device_config.device_type,
            dtype=str(model.dtype).removeprefix("torch."),
            kernels=f"vLLM {self._vllm_version}",
            simulated=False,
            notices=[*self._notices, *filter(None, (self._fault, self.closing))],
            idle=not unreported and all(each.idle for each in replicas),
            running=sum(each.running for each in replicas),
            waiting=sum(each.waiting for each in replicas) + unreported,
            held=self._front.held,
            oldest_wait_s=largest(each.oldest_wait_s for each in replicas),
            oldest_wait_priority=oldest_wait_priority(replicas),
            drain_estimate_s=largest(each.drain_estimate_s for each in replicas),
            step_in_progress=longest_step(replicas),
            kv_used_blocks=sum(each.kv_used_blocks for each in replicas),
            kv_total_blocks=sum(each.kv_total_blocks for each in replicas),
            kv_block_tokens=found.block_tokens,
            kv_block_bytes=None,
            kv_groups=[],
            max_model_len=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            options={"model": model.model, "max_model_len": model.max_model_len},
            ceilings=found.ceilings.model_dump(),
            capabilities=replace(found.capabilities, why_fixed=self._why_fixed),
            policy=self.policy.model_dump(),
            policy_version=self._version,
            replicas=replicas,
        )
