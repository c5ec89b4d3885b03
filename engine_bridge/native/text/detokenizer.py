"""Incremental detokenization, which never emits part of a character."""

from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import islice

from engine_bridge.native.text.tokenizer import Tokenizer

# A character has at most four bytes, so after this many tokens an incomplete one is just invalid.
_MAX_PENDING = 8
_BROKEN = "\ufffd"


@lru_cache(maxsize=4096)
def _text_of(tokenizer: Tokenizer, *tokens: int) -> str:
    """The tokens' text. It is cached, since a detokenizer's context is nearly always one token."""
    return tokenizer.decode(tokens, special_tokens=True)


def _last_characters(tokenizer: Tokenizer, newest_first: list[int]) -> list[int]:
    """The shortest token suffix that has text and starts on a whole character, or else the last
    token.
    """
    for count in range(len(newest_first)):
        text = _text_of(tokenizer, *(tail := newest_first[count::-1]))
        if text and not text.startswith(_BROKEN):
            return tail
    return newest_first[:1]


class Detokenizer:
    """An incremental detokenizer. It decodes a token with the one before, which can affect spaces.

    tokenizers' DecodeStream cannot replace this: it cannot flush, it raises when a stray byte token
    follows a whole character, and each token of a run of such bytes costs more than the last.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int], skipped: Container[int] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skipped is None else skipped
        shown = (token for token in reversed(context) if token not in self._skipped)
        self._window = _last_characters(tokenizer, list(islice(shown, _MAX_PENDING)))
        self._context = len(self._window)  # how many of the window's tokens were given out
        self._given = _text_of(tokenizer, *self._window)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window, True)
        # The last character may still be on its way, so it is not counted as given.
        unfinished = text.endswith(_BROKEN)
        if (unfinished or text == self._given) and self._is_unknown(token):
            self._window.pop()
            return ""
        if unfinished and len(self._window) - self._context < _MAX_PENDING:
            whole = text.rstrip(_BROKEN)
            return self._give(whole) if len(whole) > len(self._given) else ""
        fresh = self._give(text[:-1] if unfinished else text)
        del self._window[: self._context]
        self._context = len(self._window)
        self._given = _text_of(self._tokenizer, *self._window)
        if unfinished:
            self._given = self._given[:-1]
        return fresh

    def flush(self) -> str:
        """The text that is still held when the output ends amid a character."""
        return self._give(self._tokenizer.decode(self._window, True))

    def _is_unknown(self, token: int) -> bool:
        """Whether the tokenizer lacks this id: a model's vocabulary may be padded past it."""
        return not _text_of(self._tokenizer, token, token)  # twice: a lone space may be dropped

    def _give(self, text: str) -> str:
        # A prompt of token ids can end amid a character, which the output then completes.
        given = self._given if text.startswith(self._given) else self._given.rstrip(_BROKEN)
        self._given = text
        return text[len(given) :]
