"""The front door's end of the wire to one step process."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol, cast

from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.worker.wire import (
    BrokenLink,
    Codec,
    Command,
    CommandResult,
    GpuReading,
    Ready,
    ResetCache,
    StepReport,
    Switch,
    WorkerMessage,
)
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.status import GpuStatus, ReplicaStatus
from engine_bridge.support.children import Ended, Loading


class ReplicaListener(Protocol):
    def loading(self, replica: "Replica", news: Loading) -> None: ...

    def reported(self, replica: "Replica", report: StepReport) -> None: ...

    def lost(self, replica: "Replica") -> None: ...


class Replica(asyncio.Protocol):
    status: ReplicaStatus  # as of its last step
    longest_request: int

    def __init__(
        self, index: int, listener: ReplicaListener, clock: Callable[[], float], key: bytes = b""
    ) -> None:
        self.index = index
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self.tickets: dict[str, RequestStream] = {}
        self.closed = False  # to new requests, for a switch
        self.error: str | None = None  # why it is down
        self.policy_version = 0
        self.step = 0
        self.gpu: GpuStatus | None = None
        self._listener = listener
        self._clock = clock
        self._codec = Codec[WorkerMessage](WorkerMessage, key, at_edge=True)
        self._outbox: list[bytes] = []
        self._questions: deque[asyncio.Future[CommandResult]] = deque()
        self._silent_since = clock()

    @property
    def up(self) -> bool:
        return self.error is None

    @property
    def busy(self) -> bool:
        """A client is waiting for it."""
        return not all(ticket.cancelled for ticket in self.tickets.values())

    @property
    def silent_s(self) -> float:
        """How long it has owed us a report."""
        return self._clock() - self._silent_since if self.tickets or self._questions else 0.0

    def take(self, ticket: RequestStream) -> None:
        self.send(ticket.submit)
        self.tickets[ticket.request_id] = ticket
        ticket.replica = self.index

    def ask(self, question: Switch | ResetCache) -> asyncio.Future[CommandResult]:
        answer: asyncio.Future[CommandResult] = asyncio.get_running_loop().create_future()
        if self.up:
            self.send(question)
            self._questions.append(answer)
        else:
            answer.set_result(CommandResult(self.error, busy=True))
        return answer

    def send(self, command: Command) -> None:
        """Commands of one turn of the event loop travel together."""
        if not self.tickets and not self._questions:
            self._silent_since = self._clock()
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(self._codec.encode(command))

    def take_down(self, reason: str, kind: type[StepdeckError] = Unavailable) -> None:
        """Stop listening to it. Its process ends when it finds the link closed."""
        if not self.up:
            return
        self.error = reason
        self._transport.abort()
        while self._questions:
            self._questions.popleft().set_result(CommandResult(reason, busy=True))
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
            self.take_down("the step process died while loading; is there enough memory?")

    def data_received(self, data: bytes) -> None:
        try:
            for news in self._codec.decode(data):
                if self.up:
                    self._hear(news)
        except BrokenLink as error:
            self.take_down(str(error))

    def _hear(self, news: WorkerMessage) -> None:
        match news:
            case StepReport():
                self._deliver(news)
            case Loading():
                self._listener.loading(self, news)
            case Ready():
                self.status, self.longest_request = news.status, news.longest_request
                if not self.ready.done():
                    self.ready.set_result(news)
            case GpuReading():
                self.gpu = news.gpu
            case Ended():
                self.take_down(
                    news.error or "it ended", BadInput if news.bad_input else Unavailable
                )

    def _deliver(self, report: StepReport) -> None:
        self._silent_since = self._clock()
        self.status, self.longest_request = report.status, report.longest_request
        tickets, output = self.tickets, report.output
        for request_id, token in zip(output.request_ids, output.tokens, strict=True):
            ticket = tickets[request_id]
            ticket.tokens.append(token)
            if ticket.streams:
                ticket.changed.set()
        for event in report.events:
            if isinstance(event, StepEvent):
                self.step = event.step + 1
            elif isinstance(event, RequestEvent) and event.phase == "arrival":
                tickets[event.request_id].announced = True
        for ending in output.endings:
            tickets.pop(ending.request_id).end(ending)
        for answer in report.answers:
            self._questions.popleft().set_result(answer)
        self._listener.reported(self, report)

    def _flush(self) -> None:
        if self.up:
            self._transport.write(b"".join(self._outbox))
        self._outbox.clear()
