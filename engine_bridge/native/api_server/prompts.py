"""Tokenizes prompts and chats, and checks them against the model's vocabulary and context."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import msgspec

from engine_bridge.control.errors import ApiError
from engine_bridge.native.api_server.chats import Chats
from engine_bridge.native.api_server.schemas import MAX_CHOICES, Chat, Completion, Tokenize, invalid
from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.step.request import interned

T = TypeVar("T")

# Longer prompts are tokenized in a thread, so that other clients' streams go on meanwhile.
_INLINE_CHARACTERS = 2_000
_INLINE_MESSAGES = 16
_INLINE_CHAT_BYTES = 2**14
_USUAL_CHAT_BYTES = 2**19
_USUAL_CHARACTERS = 2**16
_USUAL_MESSAGES = 1_000
# Characters for each token of the context: more than prose has, and more than any real text.
_USUAL_TOKEN_CHARACTERS = 8
_MOST_TOKEN_CHARACTERS = 32
# Up to here even an overlong prompt is tokenized, to be refused with its exact length.
_ALWAYS_COUNTED_CHARACTERS = 2**18
_ALWAYS_CHECKED_TOKENS = 2**18


class TooLong(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(400, message, param="prompt", code="context_length_exceeded")


def batch_of(params: Completion) -> list[Any]:
    """A completion's prompts as a list. `prompt` is text, token ids, or a list of either."""
    prompt = params.prompt
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def _length(value: object) -> int:
    return len(value) if isinstance(value, list) else 0


def _json_bytes(params: Chat | Tokenize) -> int:
    """The size of all that a template is given. One message can hold any number of parts."""
    try:
        return len(
            msgspec.json.encode([params.messages, params.tools, params.chat_template_kwargs])
        )
    except RecursionError:
        raise invalid("messages", "they, or the tools, are nested too deeply") from None


class Prompts:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self.chats = Chats(tokenizer)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._most_checked = max(max_model_len, _ALWAYS_CHECKED_TOKENS)
        # One long prompt at a time bounds the memory, and leaves the other cores to the model.
        # Usual prompts have a thread of their own, so that they never wait behind long ones.
        self._usual, self._long = (ThreadPoolExecutor(1, "tokenizer") for _ in range(2))

    async def of_completion(self, params: Completion, room: int) -> list[list[int]]:
        """A completion's prompts as tokens, up to the first that is longer than `room`."""
        batch = batch_of(params)
        if (choices := len(batch) * params.n) > MAX_CHOICES:
            raise invalid("prompt", f"prompts times n make {choices}; the limit is {MAX_CHOICES}")
        prompts: list[list[int]] = []
        for one in batch:
            if prompts:
                await asyncio.sleep(0)
            if isinstance(one, str):
                prompts.append(await self.of_text(one, params.add_special_tokens))
            elif isinstance(one, list) and len(one) > self._most_checked:
                raise self._too_long(f"the prompt has {len(one)} tokens")
            else:
                prompts.append(interned(self.checked(one, "prompt")))
            if len(prompts[-1]) > room:
                break
        return prompts

    async def render_chat(self, params: Chat | Tokenize) -> str:
        """The conversation as the model's template renders it."""
        if not (messages := params.messages):
            raise invalid("messages", "must not be empty")
        if len(messages) > self._max_model_len:
            raise self._too_long(f"the chat has {len(messages)} messages")
        calls = sum(_length(message.get("tool_calls")) for message in messages)
        if calls > self._max_model_len:
            raise self._too_long(f"the chat has {calls} tool calls")
        count, size = len(messages) + len(params.tools), _json_bytes(params)
        if count <= _INLINE_MESSAGES and size <= _INLINE_CHAT_BYTES:
            return self.chats.render(params)
        render = partial(self.chats.render, params)
        return await self._in_thread(render, count > _USUAL_MESSAGES or size > _USUAL_CHAT_BYTES)

    async def of_text(self, text: str, special: bool = True) -> list[int]:
        tokens = await self.encode(text, special, _ALWAYS_COUNTED_CHARACTERS)
        if (token := max(tokens, default=0)) >= self._vocab_size:
            name = self.tokenizer.decode([token], special_tokens=True)
            raise invalid("prompt", f"{name!r} is a token that this model has no weights for")
        return interned(tokens)

    async def encode(self, text: str, special: bool, counted: int) -> list[int]:
        """A text's tokens. Up to `counted` characters are tokenized even past the context."""
        if len(text) <= _INLINE_CHARACTERS:
            return self.tokenizer.encode(text, special)
        encode = partial(self._encode_long, text, special, counted)
        return await self._in_thread(encode, long=len(text) > _USUAL_CHARACTERS)

    def _encode_long(self, text: str, special: bool, counted: int) -> list[int]:
        """Tokenize ever longer prefixes of the text, so that an overlong one is refused early."""
        size = max(counted, _USUAL_TOKEN_CHARACTERS * self._max_model_len)
        while size < len(text):
            if (count := len(self.tokenizer.encode(text[:size], special))) > self._max_model_len:
                raise self._too_long(f"the prompt's first {size} characters have {count} tokens")
            if size >= _MOST_TOKEN_CHARACTERS * self._max_model_len:
                raise self._too_long(f"the prompt has {len(text)} characters")
            size *= 2
        return self.tokenizer.encode(text, special)

    async def _in_thread(self, work: Callable[[], T], long: bool) -> T:
        return await asyncio.wrap_future((self._long if long else self._usual).submit(work))

    def text_of(self, tokens: list[int]) -> str:
        # Decoding holds the GIL, so no thread would spare the other clients.
        if len(tokens) > (most := self._most_checked):
            raise invalid("tokens", f"{len(tokens)} tokens, but the limit is {most}")
        return self.tokenizer.decode(self.checked(tokens, "tokens"), special_tokens=True)

    def checked(self, tokens: object, param: str) -> list[int]:
        """Return `tokens` if it is a list of valid token ids, or else raise a 400."""
        if not isinstance(tokens, list) or set(map(type, tokens)) - {int}:
            raise invalid(param, "must be text, a list of token ids, or a list of either")
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                cause = f"{token!s:.30} is no token id; they run from 0 to {self._vocab_size - 1}"
                raise invalid(param, cause)
        return tokens

    def _too_long(self, size: str) -> TooLong:
        return TooLong(f"{size}, but the model's context is {self._max_model_len} tokens")
