"""uvicorn's HTTP connection, with limits on request headers and no protocol upgrades."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**16


def connection_class(client_timeout: float) -> type[HttpToolsProtocol]:
    return type("Connection", (_Connection,), {"client_timeout": client_timeout})


class _Parser:
    """An HTTP parser that ignores an Upgrade header, such as h2c's.

    httptools takes all that follows such a head for another protocol. So the request is parsed
    again without the header, which keeps its body.
    """

    def __init__(self, connection: "_Connection") -> None:
        self._connection = connection
        self._restart()

    def _restart(self) -> None:
        self._parser = parser = httptools.HttpRequestParser(self._connection)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                if not self._connection.offers_upgrade():
                    raise
                data = self._connection.head_without_offer() + data[offer.args[0] :]
                self._restart()


class _Connection(HttpToolsProtocol):
    """A connection that bounds the time and size of headers and trailers, as uvicorn does not."""

    client_timeout: float
    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0  # received since a head ended or a body last grew

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _Parser(self)  # type: ignore[assignment]
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_ended()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not (room := MAX_HEAD_BYTES - self._head_bytes):
                self.send_400_response(f"The request's head is over {MAX_HEAD_BYTES} bytes.")
                return
            part, data = data[:room], data[room:]
            self._head_bytes += len(part)
            super().data_received(part)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def on_headers_complete(self) -> None:
        self._head_ended()
        if not self.offers_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.offers_upgrade():
            super().on_message_complete()

    def offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and b"upgrade" in dict(self.headers)

    def head_without_offer(self) -> bytes:
        start = self.parser.get_method(), self.url, self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n" % start + b"".join(lines) + b"\r\n"

    def _await_head(self) -> None:
        if not self._head_timer:
            self._head_timer = self.loop.call_later(self.client_timeout, self.transport.abort)

    def _head_ended(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes = None, 0
