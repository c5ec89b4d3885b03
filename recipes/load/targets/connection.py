"""A bare HTTP/1.1 connection for streamed replies.

The load generator shares its cores with the engine, and a general client spends many times longer
on each chunk. Here a chunk is also timed as it leaves the socket, before any task has to wake.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools


class Listener(Protocol):
    def on_head(self, status: int, content_type: str) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self, fault: str | None) -> None:
        """The body has ended, or `fault` says what cut it short."""


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. `on_idle` is called when it can carry another."""

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.closed = False
        self._on_idle = on_idle
        self._listener: Listener | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._content_type = ""

    def send(self, request: bytes, listener: Listener) -> None:
        self._listener = listener
        self._transport.write(request)

    def close(self) -> None:
        self.closed, self._listener = True, None
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._finish(f"the reply is not valid HTTP: {error}")
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        del self._parser  # it refers back to this connection
        self._finish(f"the connection broke: {exc}" if exc else "the server closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._content_type = value.decode("latin-1").lower()

    def on_headers_complete(self) -> None:
        if self._listener:
            self._listener.on_head(self._parser.get_status_code(), self._content_type)

    def on_body(self, data: bytes) -> None:
        if self._listener:
            self._listener.on_data(data)

    def on_message_complete(self) -> None:
        self._content_type = ""
        if self._parser.get_status_code() < 200:
            return
        listener, self._listener = self._listener, None
        if self._parser.should_keep_alive() and not self.closed:
            self._on_idle(self)
        else:
            self.close()
        if listener:
            listener.on_end(None)

    def _finish(self, fault: str) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.on_end(fault)
