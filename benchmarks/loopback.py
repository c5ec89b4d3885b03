"""A load client light enough to share two cores with the engine that it measures."""

import asyncio
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions

_END_OF_BODY = b"\r\n0\r\n\r\n"


@contextmanager
def simulated(
    step_ms: float, policy: Policy, *, live_switch: bool = False, **options: Any
) -> Iterator[LocalEngine]:
    """An engine whose every step takes `step_ms`."""
    with tempfile.TemporaryDirectory() as folder:
        cost = Path(folder) / "cost.json"
        terms = {"base_ms": step_ms, "decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0}
        cost.write_text(json.dumps(terms))
        server = ServerOptions(port=0, live_switch=live_switch)
        with LocalEngine(
            EngineOptions(simulate=str(cost), **options), policy, server=server
        ) as engine:
            yield engine


class Connection:
    """Streams completions one after another, reconnecting after a hang-up."""

    def __init__(self, url: str) -> None:
        self._address = httpx.URL(url)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def complete(
        self, prompt: list[int], max_tokens: int, name: str = "", hang_up_after: int | None = None
    ) -> int:
        """How many tokens came. It hangs up once it has seen `hang_up_after` of them."""
        if self._streams is None:
            self._streams = await asyncio.open_connection(self._address.host, self._address.port)
        reader, writer = self._streams
        body = json.dumps(
            {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
        )
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: {name}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(head.decode())
        reply = bytearray()
        while not reply.endswith(_END_OF_BODY):
            if hang_up_after is not None and reply.count(b'"text"') >= hang_up_after:
                self.close()
                break
            if not (data := await reader.read(2**16)):
                raise ConnectionError("the stream was cut")
            reply += data
        return reply.count(b'"text"')

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None
