"""uvicorn, with our connections, and without its own signal handlers."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from engine_bridge.native.api_server.connection import connection_class
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.sockets import cannot_listen

_BACKLOG = 4096
_SHUTDOWN_SECONDS = 2
# Longer than clients keep an idle connection, so that none sends on one as we close it.
_KEEP_ALIVE_SECONDS = 120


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
        http=connection_class(options.client_timeout),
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
        await asyncio.wait([task], timeout=_SHUTDOWN_SECONDS)
