"""Logprobs in the shapes of OpenAI's chats and completions, and of vLLM's prompt_logprobs."""

from functools import lru_cache

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import encode

from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.step.request import Logprobs


class ChatLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]
    top_logprobs: "list[ChatLogprob] | UnsetType" = UNSET


class ChatLogprobs(Struct, gc=False):
    content: list[Raw]  # of ChatLogprob: encoded at once, they take a fraction of the memory
    refusal: None = None


class CompletionLogprobs(Struct, gc=False):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[Raw | None] = []
    text_offset: list[int] = []


@lru_cache(maxsize=2**15)
def _spelled(tokenizer: Tokenizer, token: int) -> tuple[str, tuple[int, ...]]:
    """A token's text and bytes. Part of a character is named as OpenAI does: `bytes:\\xe4`."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode(), tuple(data)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)


class LogprobWriter:
    """Formats one request's logprobs as JSON."""

    def __init__(self, tokenizer: Tokenizer, top_count: int, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._top_count = top_count
        self._as_ids = as_ids

    def chat(self, token: int, found: Logprobs) -> Raw:
        entry = self._chat_entry(token, found.logprob)
        entry.top_logprobs = [self._chat_entry(*top) for top in found.top[: self._top_count]]
        return Raw(encode(entry))

    def extend(
        self, logprobs: CompletionLogprobs, token: int, found: Logprobs | None, offset: int
    ) -> None:
        """Add a token to a completion's logprobs. `found` is None for a prompt's first token."""
        logprobs.tokens.append(self._name(token))
        logprobs.text_offset.append(offset)
        logprobs.token_logprobs.append(found.logprob if found else None)
        top: dict[str, float] = {}
        for each, logprob in (
            (*found.top[: self._top_count], (token, found.logprob)) if found else ()
        ):
            top.setdefault(self._name(each), logprob)
        logprobs.top_logprobs.append(Raw(encode(top)) if found else None)

    def ranked(self, token: int, found: Logprobs) -> Raw:
        """One position of prompt_logprobs: the prompt's token, then the likeliest."""
        ranked = {token: (found.logprob, found.rank)}
        for rank, (each, logprob) in enumerate(found.top[: self._top_count], 1):
            ranked.setdefault(each, (logprob, rank))
        entries = {
            each: {"logprob": logprob, "rank": rank, "decoded_token": self._name(each)}
            for each, (logprob, rank) in ranked.items()
        }
        return Raw(encode(entries))

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else _spelled(self._tokenizer, token)[0]

    def _chat_entry(self, token: int, logprob: float) -> ChatLogprob:
        return ChatLogprob(self._name(token), logprob, _spelled(self._tokenizer, token)[1])
