"""What the API server and an engine core say to each other, through vLLM's utility calls."""

import msgspec
from msgspec import Struct

from engine_bridge.protocol.events import Event
from engine_bridge.protocol.policy import Ceilings, Policy
from engine_bridge.protocol.status import Capabilities, ReplicaStatus, StepInProgress
from engine_bridge.protocol.validation import from_wire, to_wire

UTILITY = "stepdeck_call"  # the method that the scheduler's module adds to vLLM's EngineCore


class Attach(Struct, tag=True):
    """Sets the rank's clock, and is answered with a RankDescription."""

    replica: int
    now: float


class Poll(Struct, tag=True):
    """Answered with a RankReport."""


class Watch(Struct, tag=True):
    """Answered with a LongStep, in the middle of the next step that takes long."""


class Prepare(Struct, tag=True):
    """The first half of a switch, which may be refused and changes nothing."""

    policy: Policy


class Commit(Struct, tag=True):
    """The second half, which cannot fail."""

    version: int


class RankDescription(Struct, tag=True):
    stock_policy: Policy  # what vLLM does by itself
    ceilings: Ceilings
    capabilities: Capabilities
    block_tokens: int
    notices: list[str]


class RankReport(Struct, tag=True):
    events: list[Event]
    status: ReplicaStatus
    fault: str | None  # why the rank has gone back to stock scheduling
    why_fixed: dict[str, str]  # the keys that vLLM was seen to disobey since the start


class LongStep(Struct, tag=True):
    step: StepInProgress


class Refusal(Struct, tag=True):
    cause: str


RankCommand = Attach | Poll | Watch | Prepare | Commit
RankReply = RankDescription | RankReport | LongStep | Refusal | None

_encode = msgspec.json.Encoder(enc_hook=to_wire).encode
read_command = msgspec.json.Decoder[RankCommand](RankCommand, dec_hook=from_wire).decode
read_reply = msgspec.json.Decoder[RankReply](RankReply, dec_hook=from_wire).decode


def as_text(message: RankCommand | RankReply) -> str:
    """vLLM passes text on as it is, without needing to know our types."""
    return _encode(message).decode()
