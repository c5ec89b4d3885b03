"""uvicorn, with limits on request heads, and without its own signal handlers."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.sockets import cannot_listen

MAX_HEAD_BYTES = 2**16
_BACKLOG = 4096
_GOODBYE_SECONDS = 2
# Longer than clients keep an idle connection, so that none sends on one as we close it.
_KEEP_ALIVE_SECONDS = 120


def _limited(client_timeout: float) -> type[HttpToolsProtocol]:
    class Limited(HttpToolsProtocol):
        """uvicorn would wait for ever for a request's head, and keep any amount of it."""

        _head_timer: asyncio.TimerHandle | None = None
        _head_bytes = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_head()

        def connection_lost(self, exc: Exception | None) -> None:
            self._head_ended()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._head_timer:
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES} bytes.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._await_head()

        def on_headers_complete(self) -> None:
            self._head_ended()
            super().on_headers_complete()

        def _await_head(self) -> None:
            if not self._head_timer:
                self._head_timer = self.loop.call_later(client_timeout, self.transport.abort)

        def _head_ended(self) -> None:
            if self._head_timer:
                self._head_timer.cancel()
            self._head_timer, self._head_bytes = None, 0

    return Limited


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, options: ServerOptions
) -> AsyncIterator[None]:
    try:
        listener.listen(_BACKLOG)
    except OSError as error:  # another engine bound the port while this one loaded
        raise cannot_listen(options.host, options.port, error, "--port") from None
    config = uvicorn.Config(
        app,
        http=_limited(options.client_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([task], timeout=_GOODBYE_SECONDS)
