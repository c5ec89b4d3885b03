"""Prompts and chats as tokens, checked against the model."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from engine_bridge.control.errors import ApiError
from engine_bridge.native.edge.schemas import MAX_CHOICES
from engine_bridge.native.text.tokenizer import Message, Tokenizer

T = TypeVar("T")

# Longer prompts are tokenized in a thread, so that other clients' streams go on meanwhile.
_INLINE_CHARACTERS = 2_000
_INLINE_MESSAGES = 16
# Up to here even a hopeless prompt is tokenized, to be refused with its exact length.
_ALWAYS_COUNTED_CHARACTERS = 2**20
_ALWAYS_CHECKED_TOKENS = 2**18
_ROLES = ("system", "developer", "user", "assistant", "tool")


class TooLong(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(400, message, param="prompt", code="context_length_exceeded")


def _invalid(param: str, cause: str) -> ApiError:
    return ApiError(400, f"{param}: {cause}", param=param)


def _plain_message(message: Message, place: str) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise _invalid(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text"):
                raise _invalid(f"{place}.content", 'only parts of type "text" are supported')
            if not isinstance(part.get("text"), str):
                raise _invalid(f"{place}.content", 'a text part needs a string as its "text"')
        content = "\n".join(part["text"] for part in content)
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise _invalid(f"{place}.content", "must be a string or a list of text parts")
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"role": "system" if role == "developer" else role, "content": content}


class Prompts:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        # One prompt at a time, which bounds the memory and leaves the other cores to the model.
        self._worker = ThreadPoolExecutor(1, "tokenizer")

    async def of_completion(self, prompt: str | list[Any]) -> list[list[int]]:
        """`prompt` is text, token ids, or a list of either."""
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        batch = prompt if is_batch else [prompt]
        if len(batch) > MAX_CHOICES:
            raise _invalid("prompt", f"{len(batch)} prompts, but the limit is {MAX_CHOICES}")
        longest = max((len(one) for one in batch if isinstance(one, list)), default=0)
        if longest > max(self._max_model_len, _ALWAYS_CHECKED_TOKENS):
            raise self._too_long(f"the prompt has {longest} tokens")
        return [
            await self.of_text(one) if isinstance(one, str) else self.checked(one, "prompt")
            for one in batch
        ]

    async def of_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any], special: bool = False
    ) -> list[int]:
        if not messages:
            raise _invalid("messages", "must not be empty")
        if len(messages) > self._max_model_len:
            raise self._too_long(f"the chat has {len(messages)} messages")

        def render() -> str:
            plain = [_plain_message(each, f"messages[{i}]") for i, each in enumerate(messages)]
            return self.tokenizer.render_chat(plain, variables)

        text = render() if len(messages) <= _INLINE_MESSAGES else await self._in_thread(render)
        return await self.of_text(text, special)

    async def of_text(self, text: str, special: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self.tokenizer.encode(text, special)
        return await self._in_thread(lambda: self._encode_long(text, special))

    def _encode_long(self, text: str, special: bool) -> list[int]:
        """Tries ever longer starts of the text, so that a hopeless one is refused early."""
        size = _ALWAYS_COUNTED_CHARACTERS
        while size < len(text):
            if (count := len(self.tokenizer.encode(text[:size], special))) > self._max_model_len:
                raise self._too_long(f"the prompt's first {size} characters have {count} tokens")
            size *= 2
        return self.tokenizer.encode(text, special)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._worker.submit(work))

    def text_of(self, tokens: list[int]) -> str:
        # Decoding holds the GIL, so no thread would spare the other clients.
        if len(tokens) > (most := max(self._max_model_len, _ALWAYS_CHECKED_TOKENS)):
            raise _invalid("tokens", f"{len(tokens)} tokens, but the limit is {most}")
        return self.tokenizer.decode(self.checked(tokens, "tokens"), special_tokens=True)

    def checked(self, tokens: object, param: str) -> list[int]:
        if not isinstance(tokens, list) or set(map(type, tokens)) - {int}:
            raise _invalid(param, "must be text, a list of token ids, or a list of either")
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                cause = f"{token!s:.30} is no token id; they run from 0 to {self._vocab_size - 1}"
                raise _invalid(param, cause)
        return tokens

    def _too_long(self, size: str) -> TooLong:
        return TooLong(f"{size}, but the model's context is {self._max_model_len} tokens")
