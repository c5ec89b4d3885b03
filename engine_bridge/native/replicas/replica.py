"""The API server's connection to one engine core, and that replica's state as it sees it."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from msgspec.structs import replace

from engine_bridge.control.totals import largest
from engine_bridge.native.engine_core.wire import (
    BrokenLink,
    Codec,
    CommandResult,
    EngineCoreMessage,
    GpuReading,
    Ready,
    ResetCache,
    Sent,
    StepBegun,
    StepReport,
    Switch,
    shortened,
)
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.launch import Ended, Loading
from engine_bridge.protocol.status import Fairness, GpuStatus, ReplicaStatus, StepInProgress
from engine_bridge.step.request import NewRequest


class ReplicaListener(Protocol):
    def loading(self, replica: "Replica", message: Loading) -> None: ...

    def reported(self, replica: "Replica", report: StepReport) -> None: ...

    def lost(self, replica: "Replica") -> None: ...


class Replica(asyncio.Protocol):
    status: ReplicaStatus  # as of the last report
    longest_request: int

    def __init__(
        self, index: int, listener: ReplicaListener, clock: Callable[[], float], key: bytes = b""
    ) -> None:
        self.index = index
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self.streams: dict[str, RequestStream] = {}
        self.closed = False  # takes no new requests, during a policy switch
        self.error: str | None = None  # why the replica is down
        self.policy_version = 0
        self.step = 0
        self.gpu: GpuStatus | None = None
        self._listener = listener
        self._clock = clock
        self._codec = Codec[EngineCoreMessage](EngineCoreMessage, key, at_api_server=True)
        self._outbox: list[bytes] = []
        self._last_request: NewRequest | None = None
        self._pending: deque[asyncio.Future[CommandResult]] = deque()
        self._silent_since = clock()
        self._last_begun: StepInProgress | None = None

    @property
    def up(self) -> bool:
        return self.error is None

    @property
    def busy(self) -> bool:
        """Whether the replica has a request that is not cancelled."""
        return not all(stream.cancelled for stream in self.streams.values())

    @property
    def silent_s(self) -> float:
        """How long the replica has had work without sending a report."""
        return self._clock() - self._silent_since if self.streams or self._pending else 0.0

    @property
    def step_in_progress(self) -> StepInProgress | None:
        if not (self.streams and self._last_begun):
            return None
        return replace(self._last_begun, started_at=self._silent_since).at(self._clock())

    def submit(self, stream: RequestStream) -> None:
        request = stream.request
        self.send(shortened(request, self._last_request))
        self._last_request = request
        self.streams[stream.request_id] = stream
        stream.replica = self.index

    def call(self, command: Switch | ResetCache) -> asyncio.Future[CommandResult]:
        """Send a command that has a result. Results come in the order of their commands."""
        result: asyncio.Future[CommandResult] = asyncio.get_running_loop().create_future()
        if self.up:
            self.send(command)
            self._pending.append(result)
        else:
            result.set_result(CommandResult(self.error, busy=True))
        return result

    def send(self, command: Sent) -> None:
        """Queue a command. Those of one iteration of the event loop are written together."""
        if not self.streams and not self._pending:
            self._silent_since = self._clock()
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(self._codec.encode(command))

    def take_down(self, reason: str, kind: type[StepdeckError] = Unavailable) -> None:
        """Close the link. The engine core ends when it finds that."""
        if not self.up:
            return
        self.error = reason
        self._transport.abort()
        while self._pending:
            self._pending.popleft().set_result(CommandResult(reason, busy=True))
        if self.ready.done():
            self._listener.lost(self)
        else:
            self.ready.set_exception(
                kind(f"replica {self.index}: {reason}" if self.index else reason)
            )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self.ready.done():
            self.take_down(f"its link broke: {error}" if error else "its process died")
        else:
            self.take_down("the engine core died while loading; is there enough memory?")

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._codec.decode(data):
                if self.up:
                    self._on_message(message)
        except BrokenLink as error:
            self.take_down(str(error))

    def _on_message(self, message: EngineCoreMessage) -> None:
        match message:
            case StepReport():
                self._deliver(message)
            case StepBegun():
                self._last_begun = message.step
            case Loading():
                self._listener.loading(self, message)
            case Ready():
                self.status, self.longest_request = message.status, message.longest_request
                if not self.ready.done():
                    self.ready.set_result(message)
            case GpuReading():
                self.gpu = message.gpu
            case Ended():
                self.take_down(
                    message.error or "it ended", BadInput if message.bad_input else Unavailable
                )

    def _deliver(self, report: StepReport) -> None:
        self._silent_since = self._clock()
        self.status, self.longest_request = report.status, report.longest_request
        streams, output = self.streams, report.output
        for request_id, logprobs in (output.prompt_logprobs or {}).items():
            streams[request_id].prompt_logprobs += logprobs
        for request_id, token in zip(output.request_ids, output.tokens, strict=True):
            stream = streams[request_id]
            stream.tokens.append(token)
            if stream.streamed:
                stream.changed.set()
        for event in report.events:
            if isinstance(event, StepEvent):
                self.step = event.step + 1
            elif isinstance(event, RequestEvent) and event.phase == "arrival":
                streams[event.request_id].announced = True
        for ending in output.endings:
            streams.pop(ending.request_id).end(ending)
        for result in report.results:
            self._pending.popleft().set_result(result)
        self._listener.reported(self, report)

    def _flush(self) -> None:
        if self.up:
            self._transport.write(b"".join(self._outbox))
        self._outbox.clear()


def drain_estimate(replicas: Sequence[Replica]) -> float | None:
    return largest(replica.status.drain_estimate_s for replica in replicas if replica.up)


def status_at_api_server(replica: Replica) -> ReplicaStatus:
    """A replica's last reported status, updated with the requests still on their way to it."""
    last = replica.status
    if not replica.up:
        return ReplicaStatus(
            replica=replica.index,
            up=False,
            error=replica.error,
            policy_version=replica.policy_version,
            idle=True,
            running=0,
            waiting=0,
            kv_used_blocks=0,
            kv_total_blocks=0,
            kv_groups=[replace(group, used_blocks=0, padding_bytes=0) for group in last.kv_groups],
            fairness=Fairness(),
        )
    waited = last.oldest_wait_s
    return replace(
        last,
        policy_version=replica.policy_version,
        idle=last.idle and not replica.streams,
        waiting=max(0, len(replica.streams) - last.running),
        oldest_wait_s=None if waited is None else waited + replica.silent_s,
        step_in_progress=replica.step_in_progress,
    )
