"""An engine core's socket to the API server. Only `receive(wait=True)` blocks."""

import selectors
import socket
import threading

from msgspec import Struct

from engine_bridge.native.engine_core.wire import Codec, Command, SameButSeed, Sent
from engine_bridge.step.request import NewRequest, interned

_READ_BYTES = 2**16


class ApiServerGone(Exception):
    pass


class Channel:
    """The link to the API server. Messages that it is too busy to read stay in a buffer, whose size
    the open requests bound."""

    def __init__(self, link: socket.socket, key: bytes = b"") -> None:
        link.setblocking(False)
        self._link = link
        self._codec = Codec[Sent](Sent, key, at_api_server=False)
        self._last_request = NewRequest("", [], 0)
        self._unsent = bytearray()
        self._sending = threading.RLock()  # download progress and GPU readings come from threads
        self._selector = selectors.DefaultSelector()
        self._selector.register(link, selectors.EVENT_READ)

    def send(self, message: Struct) -> None:
        with self._sending:
            self._unsent += self._codec.encode(message)
            self._flush()

    def receive(self, wait: bool) -> list[Command]:
        """The commands that have arrived; with `wait`, at least one."""
        commands = self._read()
        while wait and not commands:
            writing = selectors.EVENT_WRITE if self._unsent else 0
            self._selector.modify(self._link, selectors.EVENT_READ | writing)
            self._selector.select()
            self._flush()
            commands = self._read()
        return commands

    def _read(self) -> list[Command]:
        commands: list[Command] = []
        while True:
            try:
                data = self._link.recv(_READ_BYTES)
            except BlockingIOError:
                return commands
            except OSError:
                raise ApiServerGone from None
            if not data:
                raise ApiServerGone
            commands += map(self._whole, self._codec.decode(data))
            if len(data) < _READ_BYTES:
                return commands

    def _whole(self, command: Sent) -> Command:
        if isinstance(command, SameButSeed):
            return command.of(self._last_request)
        if isinstance(command, NewRequest):
            command.prompt, self._last_request = interned(command.prompt), command
        return command

    def _flush(self) -> None:
        with self._sending:
            try:
                if self._unsent:
                    del self._unsent[: self._link.send(self._unsent)]
            except BlockingIOError:
                pass
            except OSError:
                raise ApiServerGone from None
