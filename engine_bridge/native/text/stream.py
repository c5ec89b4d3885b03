"""A request's output as text, token by token."""

from collections.abc import Sequence
from functools import lru_cache

from engine_bridge.native.text.tokenizer import Tokenizer

# A character has at most four bytes, so after this many tokens a broken one is not going to mend.
_MAX_PENDING = 8
_BROKEN = "\ufffd"


def _last_characters(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The prompt's fewest last tokens that give text and start on a whole character."""
    for count in range(1, _MAX_PENDING + 1):
        text = tokenizer.decode(tail := list(prompt[-count:]))
        if text and not text.startswith(_BROKEN):
            return tail
    return []


@lru_cache(maxsize=4096)
def _text_of(tokenizer: Tokenizer, *tokens: int) -> str:
    """A detokenizer's context is nearly always one token, and a few thousand make most text."""
    return tokenizer.decode(tokens)


class Detokenizer:
    """Decodes each token behind the one before, since spacing can depend on that one.

    tokenizers' DecodeStream cannot replace this: it cannot flush, it raises when a stray byte token
    follows a whole character, and each token of a run of such bytes costs more than the last.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._decode = tokenizer.decode
        self._window = _last_characters(tokenizer, prompt)
        self._context = len(self._window)  # how many of the window's tokens were given out
        self._given = self._decode(self._window)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        self._window.append(token)
        text = self._decode(self._window)
        # The last character may still be on its way, so it is not counted as given.
        unfinished = text.endswith(_BROKEN)
        if (unfinished or text == self._given) and self._is_special(token):
            self._window.pop()
            return ""
        if unfinished and len(self._window) - self._context < _MAX_PENDING:
            return ""
        fresh = self._beyond_given(text[:-1] if unfinished else text)
        del self._window[: self._context]
        self._context = len(self._window)
        self._given = _text_of(self._tokenizer, *self._window)
        if unfinished:
            self._given = self._given[:-1]
        return fresh

    def flush(self) -> str:
        """The text that is still held when the output ends amid a character."""
        return self._beyond_given(self._decode(self._window))

    def _is_special(self, token: int) -> bool:
        return not self._decode([token, token])  # twice, since a lone space may be dropped

    def _beyond_given(self, text: str) -> str:
        # A prompt of token ids can end amid a character, which the output then completes.
        given = self._given if text.startswith(self._given) else self._given.rstrip(_BROKEN)
        return text[len(given) :]


class TextStream:
    """Text up to the first stop string, holding back what could be the start of one.

    The step process runs one to end the request on the very token, and the edge another to cut
    the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        min_tokens: int = 0,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stop = stop
        self._exempt = min_tokens - 1  # tokens still to come before a stop string counts
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        fresh = self._detokenizer.push(token)
        if not self._stop:
            return fresh
        text = self._held + fresh
        stops = [stop for stop in self._stop if stop[0] in text]
        if self._exempt > 0:
            self._exempt -= 1
        elif found := self._matches(text, stops):
            self.stopped = True
            return text[: min(found)[1]]
        cut = min([_possible_start(text, stop) for stop in stops], default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def ends_with(self, token: int) -> bool:
        self.push(token)
        return self.stopped

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._detokenizer.flush()

    def _matches(self, text: str, stops: Sequence[str]) -> list[tuple[int, int]]:
        """The end and start of each stop string that the newest text completes."""
        starts = ((text.find(s, max(0, len(self._held) - len(s) + 1)), s) for s in stops)
        return [(start + len(stop), start) for start, stop in starts if start >= 0]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
