"""The messages between the API server and an engine core: typed MessagePack, never pickle."""

import dataclasses
import hmac
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from engine_bridge.protocol.events import Event
from engine_bridge.protocol.launch import Ended, Loading
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Ceilings, Policy
from engine_bridge.protocol.status import GpuStatus, ReplicaStatus, StepInProgress
from engine_bridge.protocol.validation import from_wire, to_wire
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.request import NewRequest, StepOutput

T = TypeVar("T")

MAX_FRAME_BYTES = 2**30
_LENGTH_BYTES = 4
_TAG_BYTES = 32
_encode = msgspec.msgpack.Encoder(enc_hook=to_wire).encode


class EngineCoreConfig(Struct, kw_only=True):
    """All that an engine core needs to start."""

    options: EngineOptions
    policy: Policy
    replica: int
    local_replica: int  # its number among this machine's replicas, which picks its GPU
    local_replicas: int
    origin: float  # this machine's monotonic time when the engine's clock read zero
    fd: int = -1  # its socket to the API server
    link_key: bytes = b""  # signs that socket's messages, if it leaves the machine
    rendezvous: str = ""  # where lockstep replicas meet
    group_key: bytes = b""


class Abort(Struct, tag=True, array_like=True):
    request_id: str


class Wake(Struct, tag=True, array_like=True):
    """Start stepping. Every lockstep replica gets this when any of them is sent a request."""

    wave: int


class Switch(Struct, tag=True, array_like=True):
    """Switch the policy. Unless it is live, it waits for the requests sent before it to end. A
    StepReport has the result."""

    policy: Policy
    version: int
    live: bool = False


class ResetCache(Struct, tag=True, array_like=True):
    """Empty the prefix cache. A StepReport has the result, in order with those of switches."""


Command = NewRequest | Abort | Wake | Switch | ResetCache


class SameButSeed(Struct, tag=True, array_like=True):
    """A further choice: the request sent before it, with another id and seed. So a prompt, a
    grammar, stop strings and biases cross the wire once, and are held once."""

    request_id: str
    seed: int

    def of(self, last: NewRequest) -> NewRequest:
        sampling = dataclasses.replace(last.sampling, seed=self.seed)
        return msgspec.structs.replace(last, request_id=self.request_id, sampling=sampling)


Sent = Command | SameButSeed


def shortened(request: NewRequest, last: NewRequest | None) -> Sent:
    """The request, less what the engine core knows from the one sent before it."""
    if last is None or request.prompt is not last.prompt:
        return request
    choice = SameButSeed(request.request_id, request.sampling.seed)
    return choice if choice.of(last) == request else request


class Ready(Struct, tag=True):
    """The engine core has loaded its model, and can take requests."""

    info: ExecutorInfo
    ceilings: Ceilings
    folder: str | None  # where the tokenizer lies
    longest_request: int
    status: ReplicaStatus


class CommandResult(Struct):
    error: str | None = None
    busy: bool = False


class StepReport(Struct, tag=True):
    """The one message of a step: everything that happened since the last report."""

    output: StepOutput
    events: list[Event]
    results: list[CommandResult]
    status: ReplicaStatus
    longest_request: int  # the most tokens that fit, which a switch can change


class StepBegun(Struct, tag=True):
    """A step has started. Sent only if its work differs from the last one's: seldom for decodes."""

    step: StepInProgress


class GpuReading(Struct, tag=True):
    gpu: GpuStatus


EngineCoreMessage = Loading | Ended | Ready | StepBegun | StepReport | GpuReading


class BrokenLink(Exception):
    """The peer sent a malformed, oversized or unauthenticated message."""


class Codec(Generic[T]):
    """Encodes and decodes length-prefixed messages at one end of a socket.

    With a key, each frame carries an HMAC of its direction, number and content, so that none can be
    forged, altered, repeated or sent back.
    """

    def __init__(self, incoming: Any, key: bytes = b"", *, at_api_server: bool) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(
            incoming, dec_hook=from_wire
        )
        self._key = key
        self._at_api_server = at_api_server
        self._sent = self._received = 0
        self._buffer = bytearray()

    def encode(self, message: Struct) -> bytes:
        body = _encode(message)
        if self._key:
            self._sent += 1
            body += self._tag(self._at_api_server, self._sent, body)
        return len(body).to_bytes(_LENGTH_BYTES) + body

    def decode(self, data: bytes) -> Iterator[T]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])
            if end > MAX_FRAME_BYTES:
                raise BrokenLink(f"a message of {end} bytes was announced")
            if len(buffer) < end:
                return
            body = buffer[_LENGTH_BYTES:end]
            del buffer[:end]
            if self._key:
                self._received += 1
                body, tag = body[:-_TAG_BYTES], body[-_TAG_BYTES:]
                if not hmac.compare_digest(
                    tag, self._tag(not self._at_api_server, self._received, body)
                ):
                    raise BrokenLink("a message failed authentication")
            try:
                yield self._decoder.decode(body)
            except msgspec.DecodeError as error:
                raise BrokenLink(f"a message cannot be read: {error}") from None

    def _tag(self, from_api_server: bool, number: int, body: bytes | bytearray) -> bytes:
        return hmac.digest(
            self._key, bytes([from_api_server]) + number.to_bytes(8) + body, "sha256"
        )
