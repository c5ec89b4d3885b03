"""Detokenizes a request's output token by token, up to its first stop string."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from engine_bridge.native.text.detokenizer import Detokenizer
from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.step.request import Detokenizing, NewRequest

SPACE = " \t\r\n"
_SURROGATES = range(0xD800, 0xE000)


@lru_cache(maxsize=32)
def skipped_tokens(tokenizer: Tokenizer, rules: Detokenizing) -> Mapping[int, str]:
    special = tokenizer.special_tokens if rules.skip_special_tokens else {}
    return {token: text for token, text in special.items() if token not in rules.kept_tokens}


class _ReasoningSpan:
    """Follows the reasoning that a reply may open with, to find where its answer starts."""

    def __init__(self, opening: str, closing: str) -> None:
        self._opening, self._closing = opening, closing  # each is emptied once it has come
        self.held = ""  # may be the start of the marker that is awaited
        self.over = False

    def split(self, text: str) -> tuple[str, str]:
        """The newest text as what goes before the answer, and what belongs to it."""
        text, self.held, start = self.held + text, "", 0
        if self._opening:
            begun = text.lstrip(SPACE)
            if self._opening.startswith(begun):
                self.held = text
                return "", ""
            if not begun.startswith(self._opening):
                self.over = True
                return "", text
            self._opening = ""
        if self._closing:
            if (start := text.find(self._closing)) < 0:
                cut = possible_start(text, self._closing)
                self.held = text[cut:]
                return text[:cut], ""
            start, self._closing = start + len(self._closing), ""
        answer = text[start:].lstrip("\n")
        self.over = answer != ""
        return text[: len(text) - len(answer)], answer


class TextStream:
    """Text up to the answer's first stop string, holding back what could be the start of one.

    The engine core runs one to end the request on the very token, and the API server another to cut
    the text.
    """

    def __init__(self, tokenizer: Tokenizer, request: NewRequest) -> None:
        rules = request.detokenizing
        self._request = request
        self._special_tokens = skipped_tokens(tokenizer, rules)
        context = request.prompt if rules.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, context, self._special_tokens)
        self._stop = request.stop
        self._placeholders: dict[str, str] = {}  # by the text of a skipped token
        self._exempt = request.sampling.min_tokens - 1  # tokens to come before a stop string counts
        self._held = ""
        self._reasoning = _ReasoningSpan(*rules.reasoning) if rules.reasoning else None
        self.stopped = False

    def push(self, token: int) -> str:
        if not self._stop:
            return self._detokenizer.push(token)
        if placeholder := self._placeholder(token):
            text = self._detokenizer.flush() + placeholder
        else:
            text = self._detokenizer.push(token)
        if not self._reasoning:
            return self._before_stop(text)
        reasoning, answer = self._reasoning.split(text)
        if self._reasoning.over:
            self._reasoning = None
        if not answer:
            self._exempt -= 1
            return self._without_placeholders(reasoning)
        return self._without_placeholders(reasoning) + self._before_stop(answer)

    def _before_stop(self, newest: str) -> str:
        text = self._held + newest
        stops = [stop for stop in self._stop if stop[0] in text]
        if self._exempt > 0:
            self._exempt -= 1
        elif found := self._matches(text, stops):
            self.stopped = True
            end, start = min(found)
            return self._without_placeholders(
                text[: end if self._request.detokenizing.include_stop else start]
            )
        cut = min([possible_start(text, stop) for stop in stops], default=len(text))
        self._held = text[cut:]
        return self._without_placeholders(text[:cut])

    def ends_with(self, token: int) -> bool:
        self.push(token)
        return self.stopped

    def finish(self, token: int) -> str:
        """The text of the last token, and all that was held back."""
        request = self._request
        silent = token in request.sampling.stop_tokens and not request.detokenizing.include_stop
        # A stop token gives no text, but may still complete a stop string that names it.
        text = "" if silent and not self._placeholder(token) else self.push(token)
        if self.stopped:
            return text
        held = self._reasoning.held if self._reasoning else self._held
        return text + self._without_placeholders(held) + self._detokenizer.flush()

    def _placeholder(self, token: int) -> str | None:
        """A placeholder for a skipped special token that a stop string names, or else None.

        Such a token has no text to match. So a character that no text can hold stands for it, both
        in the output and in a copy of the stop strings.
        """
        given, name = self._request.stop, self._special_tokens.get(token)
        if name and name not in self._placeholders and any(name in stop for stop in given):
            self._placeholders[name] = placeholder = chr(
                _SURROGATES[len(self._placeholders) % len(_SURROGATES)]
            )
            self._stop = (
                *given,
                *(stop.replace(name, placeholder) for stop in self._stop[-len(given) :]),
            )
        return self._placeholders.get(name) if name else None

    def _without_placeholders(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._placeholders else text

    def _matches(self, text: str, stops: Sequence[str]) -> list[tuple[int, int]]:
        """The end and start of each stop string that the newest text completes."""
        starts = ((text.find(s, max(0, len(self._held) - len(s) + 1)), s) for s in stops)
        return [(start + len(stop), start) for start, stop in starts if start >= 0]


def possible_start(text: str, stop: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `stop`, or else len(text)."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
