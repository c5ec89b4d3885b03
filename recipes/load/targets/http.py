"""Runs a workload on a server, in real time. Nothing limits how many streams are open."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

import uvloop

from engine_bridge.client.http import tls_context
from recipes.load.targets.connection import Connection
from recipes.load.targets.dialect import RequestFormat
from recipes.load.targets.quotes import without_request_text
from recipes.load.targets.replies import ReplyReader
from recipes.load.workloads.calls import Action, Call, CallEnding, Cancel, OnFraction, Workload
from recipes.load.workloads.limits import OpenPrompts

SILENCE_LIMIT_S = 600.0  # with no timeout_s: how long the server may send nothing to anyone

_REPORT_INTERVAL_S = 0.1
_PREPARED_BYTES = 64 * 2**20
_CANCEL_GRACE_S = 0.02  # the step that ends a window has tokens on other sockets too


def run_over_http(
    dialect: RequestFormat, workload: Workload, timeout_s: float | None, on_fraction: OnFraction
) -> None:
    """Send the workload's requests, and fill in its calls as the replies come."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(_HttpTarget(dialect, workload, timeout_s, runner.get_loop()).run(on_fraction))


class _HttpTarget:
    def __init__(
        self,
        dialect: RequestFormat,
        workload: Workload,
        timeout_s: float | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.dialect = dialect
        self.workload = workload
        self.loop = loop
        self.last_data_at = 0.0
        self.open_prompts = OpenPrompts()
        self._timeout_s = timeout_s
        self._address = urlsplit(dialect.url)
        self._tls = tls_context(dialect.url)
        self._prepared: dict[Call, bytes] = {}
        self._open: dict[Call, _Exchange] = {}
        self._idle: list[Connection] = []
        self._connections: WeakSet[Connection] = WeakSet()
        self._connecting: set[asyncio.Task[None]] = set()
        self._outstanding = 0
        self._over = loop.create_future()
        self._origin = perf_counter()

    def now(self) -> float:
        return perf_counter() - self._origin

    async def run(self, on_fraction: OnFraction) -> None:
        # A callback that raised would otherwise be logged, and the trial would wait for ever.
        self.loop.set_exception_handler(self._crash)
        opening = self.workload.start()
        self._prepare(opening)
        self._origin = perf_counter()
        self.act(opening)
        try:
            while not (await asyncio.wait([self._over], timeout=_REPORT_INTERVAL_S))[0]:
                on_fraction(self.workload.progress())
                self._time_out_if_silent()
            self._over.result()
        finally:
            self._over.cancel()
            for connection in list(self._connections):
                connection.close()

    def act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Cancel):
                self.loop.call_later(_CANCEL_GRACE_S, self._abort, action.call, "cancelled", None)
            else:
                self._outstanding += 1
                self.loop.call_soon(self._send, action)

    def ended(self, call: Call, now: float) -> None:
        del self._open[call]
        self._outstanding -= 1
        self.act(self.workload.ended(call, now))
        if not self._outstanding and not self._over.done():
            self._over.set_result(None)

    def connect(self, exchange: "_Exchange") -> None:
        task = self.loop.create_task(self._connect(exchange))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    def _prepare(self, actions: list[Action]) -> None:
        """Encode the opening requests before the clock starts, or that would count as latency."""
        room = _PREPARED_BYTES
        for call in actions:
            if isinstance(call, Call) and room > 0:
                self._prepared[call] = self.dialect.request(call)
                room -= len(self._prepared[call])

    def _send(self, call: Call) -> None:
        if self._over.done():
            return
        # Each wait is measured from the trial's start, so lateness does not build up.
        if (wait := call.send_at - self.now()) > 0:
            self.loop.call_later(wait, self._send, call)
            return
        request = self._prepared.pop(call, None) or self.dialect.request(call)
        self.open_prompts.add(len(request))
        call.sent = self.now()
        if not self._open:
            self.last_data_at = call.sent
        exchange = self._open[call] = _Exchange(self, call, request)
        if self._timeout_s:
            cause = f"no end within {self._timeout_s:g} s"
            self.loop.call_later(self._timeout_s, self._abort, call, "timeout", cause)
        while self._idle:
            if not (connection := self._idle.pop()).closed:
                exchange.begin(connection, reused=True)
                return
        self.connect(exchange)

    async def _connect(self, exchange: "_Exchange") -> None:
        host, port = self._address.hostname or "", self._address.port or (443 if self._tls else 80)
        try:
            _, connection = await self.loop.create_connection(
                lambda: Connection(self._idle.append), host, port, ssl=self._tls
            )
        except OSError as error:
            exchange.end("failed", f"cannot connect: {error}")
            return
        self._connections.add(connection)
        exchange.begin(connection, reused=False)

    def _abort(self, call: Call, ending: CallEnding, error: str | None) -> None:
        if exchange := self._open.get(call):
            exchange.hang_up(ending, error)

    def _time_out_if_silent(self) -> None:
        if not self._timeout_s and self.now() - self.last_data_at > SILENCE_LIMIT_S:
            for call in list(self._open):
                self._abort(call, "timeout", f"the server was silent for {SILENCE_LIMIT_S:g} s")

    def _crash(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self._over.done():
            self._over.set_exception(context.get("exception") or RuntimeError(context["message"]))


class _Exchange:
    """One HTTP request in flight, and its reply."""

    def __init__(self, target: _HttpTarget, call: Call, request: bytes) -> None:
        self._target = target
        self._call = call
        self._request = request
        self._milestone = call.milestone
        self._reader: ReplyReader | None = None
        self._close: Callable[[], None] | None = None
        self._reused = False

    def begin(self, connection: Connection, *, reused: bool) -> None:
        self._close, self._reused = connection.close, reused
        if self._call.ending:
            connection.close()
        elif connection.closed:
            self.on_end("the server closed the connection")
        else:
            connection.send(self._request, self)

    def on_head(self, status: int, content_type: str) -> None:
        self._reader = ReplyReader(self._call, self._target.dialect, status, content_type)

    def on_data(self, data: bytes) -> None:
        call, reader, target = self._call, self._reader, self._target
        if call.ending or reader is None:
            return
        target.last_data_at = now = target.now()
        reader.feed(data, now)
        if self._milestone and call.output_tokens >= self._milestone:
            self._milestone = 0
            target.act(target.workload.reached(call, now))
        if reader.end:
            (self.end if reader.end[0] == "completed" else self.hang_up)(*reader.end)
        elif reader.counter.has_enough:
            self.hang_up("completed", None)

    def on_end(self, fault: str | None) -> None:
        if self._call.ending:
            return
        if self._reader:
            self.end(*self._reader.close(fault, self._target.now()))
        elif self._reused:
            # The server had given up on an idle connection just as it was used again.
            self._target.connect(self)
        else:
            self.end("failed", f"no reply: {fault}")

    def hang_up(self, ending: CallEnding, error: str | None) -> None:
        if self._close:
            self._close()
        self.end(ending, error)

    def end(self, ending: CallEnding, error: str | None) -> None:
        if self._call.ending is None:
            self._target.open_prompts.remove(len(self._request))
            if error and self._reader and self._call.spec.prompt_tokens is None:  # real text
                error = without_request_text(error, self._request)
            self._request = b""
            now = self._target.now()
            if self._reader:
                self._reader.counter.close(now)
            self._call.end(now, ending, error)
            self._target.ended(self._call, now)
