"""The bodies of OpenAI's replies and of their streamed chunks. An UNSET field is left out."""

import json

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from engine_bridge.native.api_server.logprobs import ChatLogprobs, CompletionLogprobs

DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


class FunctionCall(Struct, kw_only=True, gc=False):
    name: str | UnsetType = UNSET
    arguments: str = ""


class ToolCall(Struct, kw_only=True, gc=False):
    """A whole call, or in a chunk the next part of the one at `index`."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: str | UnsetType = UNSET
    function: FunctionCall


class ChatMessage(Struct, kw_only=True, gc=False):
    """A whole message, or in a chunk the next part of one."""

    role: str | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class Choice(Struct, kw_only=True, gc=False):
    """A choice has `text` in a completion, `message` in a chat and `delta` in a chat stream."""

    index: int
    text: str | UnsetType = UNSET
    message: ChatMessage | UnsetType = UNSET
    delta: ChatMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | CompletionLogprobs | None = None
    finish_reason: str | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[Raw | None] | UnsetType = UNSET


class PromptDetails(Struct, gc=False):
    cached_tokens: int


class Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails | UnsetType = UNSET


class Chunk(Struct, gc=False):
    """One event of a stream. A whole reply is one chunk that holds everything."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[Raw | None] | UnsetType = UNSET


def server_sent(value: object) -> bytes:
    """Encode a value as one server-sent event."""
    data = _encode(value)
    if not data.isascii():  # some clients also split lines at U+0085 and U+2028
        data = json.dumps(json.loads(data), separators=(",", ":")).encode()
    return b"data: %b\n\n" % data
