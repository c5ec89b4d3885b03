"""Routes every request to one of an engine's replicas, and ensures that it ends exactly once."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from engine_bridge.native.engine_core.wire import Abort, Ready, ResetCache, StepReport, Switch, Wake
from engine_bridge.native.replicas.queue_shares import QueueShares
from engine_bridge.native.replicas.replica import Replica
from engine_bridge.native.replicas.stream import RequestStream, output_size
from engine_bridge.protocol.errors import BadInput, Busy, Unavailable
from engine_bridge.protocol.events import Event, Outcome
from engine_bridge.protocol.launch import Loading
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.scheduling.routing import Router
from engine_bridge.sizing.defaults import shared_defaults
from engine_bridge.step.hashes import token_hash

log = logging.getLogger(__name__)


class QueueFull(Unavailable):
    pass


class ReplicaSet:
    """The engine's replicas and their open requests.

    All of this runs on the API server's one event loop, so no request can arrive between two
    statements that have no `await` between them.
    """

    def __init__(
        self,
        options: EngineOptions,
        policy: Policy,
        server: ServerOptions,
        clock: Callable[[], float],
        record: Callable[[Sequence[Event]], None],
        progress: Callable[[Loading], None],
    ) -> None:
        self.options = options
        self.policy = policy
        self.policy_version = 0
        self.server = server
        self.clock = clock
        self.record = record
        self.replicas: list[Replica] = []
        self.held: dict[str, RequestStream] = {}  # new requests, while a switch closes all replicas
        self.closing: str | None = None  # why new requests are refused
        self.failure: str | None = None  # why the engine can never serve again
        self.progress = progress
        self.queued_tokens = 0  # prompt and output tokens, until request and reply both end
        self._request_shares, self._token_shares = QueueShares(), QueueShares()
        self._released: dict[str, RequestStream] = {}
        self._last_hashed: tuple[list[int], str] = [], token_hash([])
        self._changed = asyncio.Event()
        self._wave = 0
        self._stopped = False

    async def loaded(self) -> Ready:
        """Wait for every replica, or raise the first failure."""
        ready = await asyncio.gather(*(replica.ready for replica in self.replicas))
        self.infos = [each.info for each in ready]
        if len({(info.vocab_size, info.eos_tokens, info.layout.groups) for info in self.infos}) > 1:
            names = ", ".join(f"{info.model} in {info.dtype}" for info in self.infos)
            raise BadInput(f"the replicas must load one model in one dtype, but have {names}")
        if lost := [replica for replica in self.replicas if not replica.up]:
            raise Unavailable(f"replica {lost[0].index} is down: {lost[0].error}")
        self.max_model_len = min(info.max_model_len for info in self.infos)
        each_ceiling = [each.ceilings for each in ready]
        self.ceilings = each_ceiling[0].model_copy(
            update={
                "max_chunk": min(each.max_chunk for each in each_ceiling),
                "max_seats": min(each.max_seats for each in each_ceiling),
                "unshared_timings": self.options.lockstep and not self.options.share_timings,
            }
        )
        await self._settle_policy()
        self._longest_at_start = self.longest_request
        self._router = Router(min(info.blocks * info.layout.page_tokens for info in self.infos))
        return ready[0]

    async def _settle_policy(self) -> None:
        """Put all replicas on one policy, since each has filled in its own device's defaults."""
        given, self.defaults = self.policy, shared_defaults([info.defaults for info in self.infos])
        self.policy = given.over(self.defaults)
        self.ceilings.check(self.policy)
        for replica, info in zip(self.replicas, self.infos, strict=True):
            if given.over(info.defaults) != self.policy:
                result = await replica.call(Switch(self.policy, self.policy_version))
                if result.error:
                    raise Unavailable(f"replica {replica.index}: {result.error}")

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.up]

    @property
    def open_requests(self) -> int:
        return len(self.held) + sum(len(replica.streams) for replica in self.replicas)

    @property
    def longest_request(self) -> int:
        """The most tokens that fit in every replica."""
        return min(replica.longest_request for replica in self.replicas)

    def policy_notices(self) -> list[str]:
        if self.longest_request >= self._longest_at_start:
            return []
        return [
            f"the longest request has shrunk from {self._longest_at_start} to "
            f"{self.longest_request} tokens, as window layers hold pages for the chunks in flight; "
            f"lower chunk, turn overlap off, or start with a larger KV pool"
        ]

    def hung(self, replica: Replica) -> bool:
        return replica.silent_s > self.server.step_timeout

    def admit(self, streams: Sequence[RequestStream]) -> None:
        """Dispatch all the choices of one HTTP request, or refuse them all."""
        slots = self.policy.max_num_seqs * len(self.live)
        tokens = sum(stream.prompt_size for stream in streams)
        tenant, policy = streams[0].request.user, self.policy

        def fits(shares: QueueShares, amount: int, total: int, limit: int) -> bool:
            return total + amount <= limit or (
                policy.fair_share
                and shares.has_room(tenant, amount, total, limit, policy.tenant_weights)
            )

        refusal: Unavailable | None = None
        if self.closing:
            refusal = Unavailable(self.closing)
        elif not fits(
            self._request_shares, len(streams), self.open_requests, slots + self.server.max_queue
        ):
            refusal = QueueFull(
                f"the queue is full: {self.open_requests} requests are open, for {slots} slots "
                f"and a max_queue of {self.server.max_queue}; try again later"
            )
        # A request that is alone always passes, since no later try could do better.
        elif self.queued_tokens and not fits(
            self._token_shares, tokens, self.queued_tokens, self.server.max_queued_tokens
        ):
            refusal = QueueFull(
                f"the queue is full: {self.queued_tokens} queued tokens and this request's "
                f"{tokens} are over a max_queued_tokens of {self.server.max_queued_tokens}; "
                f"try again later"
            )
        if refusal:
            self.refuse(streams, str(refusal))
            raise refusal
        self.queued_tokens += tokens
        self._request_shares.add(tenant, len(streams))
        self._token_shares.add(tenant, tokens)
        for stream in streams:
            self._dispatch(stream)

    def refuse(self, streams: Sequence[RequestStream], reason: str) -> None:
        for stream in streams:
            self._end(stream, "rejected", reason)

    def release(self, stream: RequestStream) -> None:
        """Call once for each admitted stream, when its reply is over. An open one is cancelled."""
        stream.cancelled = True
        self._released[stream.request_id] = stream
        if stream.ending:
            self._forget(stream.request_id)
        elif stream.replica is None:
            self._end(self.held.pop(stream.request_id), "cancelled", None)
        else:
            self.replicas[stream.replica].send(Abort(stream.request_id))
        self._notify()

    def reopen(self, replicas: Sequence[Replica]) -> None:
        """Let replicas take requests again after a switch, and dispatch the held requests."""
        for replica in replicas:
            replica.closed = False
        held, self.held = self.held, {}
        for stream in held.values():
            self._dispatch(stream)

    async def reset_prefix_cache(self) -> None:
        self._router.forget()
        results = [replica.call(ResetCache()) for replica in self.live]
        if not results:
            raise Unavailable(self.closing)
        _, late = await asyncio.wait(results, timeout=self.server.step_timeout)
        if late:
            raise Unavailable("a replica's step hangs; its cache will be reset when that ends")
        for future in results:
            if error := future.result().error:
                raise Busy(error)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for a condition on the requests and replicas; false if time ran out."""
        try:
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        except TimeoutError:
            return bool(condition())
        return True

    def close(self, reason: str) -> None:
        """Refuse new requests from now on."""
        self.closing = self.closing or reason
        self._notify()

    def stop(self, reason: str) -> None:
        """Fail every open request, and close the links to the replicas."""
        self._stopped = True
        self.close(reason)
        for replica in self.live:
            replica.take_down(reason)
        while self.held:
            self._lose(self.held.popitem()[1], reason)

    def loading(self, replica: Replica, message: Loading) -> None:
        # Only the first replica that is still loading reports progress.
        if all(other.ready.done() for other in self.replicas if other.index < replica.index):
            self.progress(message)

    def reported(self, replica: Replica, report: StepReport) -> None:
        self.record(report.events)
        self.queued_tokens += output_size(report.output.tokens)
        for ending in report.output.endings:
            self._forget(ending.request_id)
        if report.output.endings:
            self._notify()

    def lost(self, replica: Replica) -> None:
        assert replica.error
        reason = replica.error
        if not self._stopped:
            reason = f"replica {replica.index} is down: {reason}"
        while replica.streams:
            self._lose(replica.streams.popitem()[1], reason)
        if not self._stopped:
            if self.live and not self.options.lockstep:
                log.error("%s; %d of %d go on", reason, len(self.live), len(self.replicas))
            else:
                subject = "lockstep" if self.options.lockstep else "the engine"
                self.failure = f"{subject} has stopped because {reason}"
                self.stop(self.failure)
        self._notify()

    def _dispatch(self, stream: RequestStream) -> None:
        candidates = [replica for replica in self.live if not replica.closed]
        if not candidates:
            self.held[stream.request_id] = stream
            return
        chosen = candidates[0]
        if len(self.replicas) > 1:
            healthy = [replica for replica in candidates if not self.hung(replica)] or candidates
            loads = {replica.index: len(replica.streams) for replica in healthy}
            prompt = stream.request.prompt if self.policy.prefix_caching else ()
            chosen = self.replicas[self._router.choose(loads, prompt, self.policy.max_num_seqs)]
        chosen.submit(stream)
        if self.options.lockstep:
            self._wave += 1
            for replica in self.replicas:
                replica.send(Wake(self._wave))

    def _lose(self, stream: RequestStream, reason: str) -> None:
        stream.lost = True
        if stream.cancelled:
            self._end(stream, "cancelled", None)
        else:
            self._end(stream, "failed", reason)

    def _end(self, stream: RequestStream, outcome: Outcome, error: str | None) -> None:
        step = self.replicas[stream.replica or 0].step
        if (prompt := stream.request.prompt) is not self._last_hashed[0]:  # choices share theirs
            self._last_hashed = prompt, token_hash(prompt)
        self.record(
            stream.end_at_api_server(outcome, error, self.clock(), step, self._last_hashed[1])
        )
        self._forget(stream.request_id)

    def _forget(self, request_id: str) -> None:
        """Stop counting an ended request's queued tokens, if its reply is over too."""
        if stream := self._released.pop(request_id, None):
            self.queued_tokens -= stream.prompt_size + output_size(stream.tokens)
            self._request_shares.add(stream.request.user, -1)
            self._token_shares.add(stream.request.user, -stream.prompt_size)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
