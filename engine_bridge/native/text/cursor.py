"""A cursor for parsing streamed text. Its methods are generators that yield to wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from engine_bridge.native.text.stream import SPACE, possible_start

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], object]

_MOST_SPACE = 64  # characters of white space that are held back for a mark that may follow
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRING = re.compile(r'[{}\[\]"<]')


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # has arrived, and is not yet taken
        self.ended = False
        self._kept: list[str] | None = None

    def keep(self) -> None:
        """Start recording the consumed text, in case it proves to be content and not a call."""
        self._kept = []

    def kept(self) -> str:
        """Stop recording, and return the text consumed since `keep`."""
        text, self._kept = "".join(self._kept or ()), None
        return text

    def peek(self, *marks: str) -> Waiting[str]:
        """Peek: the one of `marks` that comes next, after any white space, or "" if none does."""
        while True:
            text = self.text[:_MOST_SPACE].lstrip(SPACE) + self.text[_MOST_SPACE:]
            if found := next(filter(text.startswith, marks), ""):
                return found
            if self.ended or not any(mark.startswith(text) for mark in marks):
                return ""
            yield

    def accept(self, *marks: str) -> Waiting[str]:
        """As `peek`, but consumes the mark that it finds."""
        if found := (yield from self.peek(*marks)):
            self.take(self.text.index(found) + len(found))
        return found

    def skip(self, characters: str) -> Waiting[None]:
        while True:
            self.take(len(self.text) - len(self.text.lstrip(characters)))
            if self.text or self.ended:
                return
            yield

    def until(self, marks: Sequence[str], emit: Emit, trim: str = "") -> Waiting[str]:
        """Emit text up to the first of `marks`, and return that mark, or "" at the end.

        The mark is not consumed, nor are the characters of `trim` just before it.
        """
        initials = {mark[0] for mark in marks}
        while True:
            text = self.text
            if (
                not self.ended and initials.isdisjoint(text) and text[-1:] not in trim
            ):  # most tokens
                emit(self.take(len(text)))
                yield
                continue
            starts = [(start, mark) for mark in marks if (start := text.find(mark)) >= 0]
            if self.ended and not starts:
                emit(self.take(len(text)))
                return ""
            unsure = ((possible_start(text, mark), "") for mark in marks)
            end, found = min(starts or unsure, default=(len(text), ""))
            emit(self.take(max(len(text[:end].rstrip(trim)), end - _MOST_SPACE)))
            if found:
                return found
            yield

    def json_value(self, emit: Emit) -> Waiting[bool]:
        """Emit one JSON value as it is written, and return whether it was whole. A broken one ends
        at a tag, or with the text."""
        yield from self.skip(SPACE)
        if not self.text.startswith(("{", "[", '"')):
            return bool((yield from self.until((",", "}", "<"), emit)))
        depth, in_string, at = 0, False, 0
        while True:
            while found := (_IN_STRING if in_string else _OUTSIDE_STRING).search(self.text, at):
                sign = found[0]
                at = found.end() + (sign == "\\")
                in_string ^= sign == '"'
                depth += (sign in "{[") - (sign in "}]")
                if sign == "<" or not (depth or in_string):
                    emit(self.take(at - (sign == "<")))
                    return sign != "<"
            at = max(0, at - len(self.text))  # 1 if the text ends on a backslash
            emit(self.take(len(self.text)))
            if self.ended:
                return False
            yield

    def rest(self) -> Waiting[str]:
        """Wait for the end, and return all the text that is left. It is not consumed."""
        while not self.ended:
            yield
        return self.text

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self._kept is not None:
            self._kept.append(taken)
        return taken
