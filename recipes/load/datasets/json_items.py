"""The items of a JSON array or a JSON Lines file, one at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from recipes.load.datasets import text
from recipes.load.datasets.text import TextFile, refusal

# Comments and code fences come along when a file is copied from a page.
_COMMENT = r"(?://|#|```)[^\n]*+"
_START = re.compile(rf"""(?:\s|{_COMMENT})*+(?:\{{\s*["'}}]|\[\s*[{{"\]])""")
_BETWEEN = re.compile(rf"(?:[\s,\ufeff]|{_COMMENT})*+")
_DECODER = json.JSONDecoder(strict=False)


def is_json(file: TextFile) -> bool:
    return _START.match(file.head) is not None


def json_items(file: TextFile) -> Iterator[tuple[int, Any]]:
    cursor = _Cursor(file)
    in_array = cursor.next_character() == "["
    if in_array:
        cursor.advance(cursor.at + 1)
    while (character := cursor.next_character()) and not (in_array and character == "]"):
        yield cursor.line, cursor.value()
    if in_array:
        if not character:
            raise refusal(file.path, cursor.line, "the array has no closing ]; is the file cut?")
        cursor.advance(cursor.at + 1)
        if cursor.next_character():
            raise refusal(file.path, cursor.line, "there is more text after the JSON array")


class _Cursor:
    """A place in the file. Only the text from there to the end of a chunk is held."""

    def __init__(self, file: TextFile) -> None:
        self._path = file.path
        self._chunks = file.chunks()
        self._text = ""
        self.at = 0
        self.line = 1

    def advance(self, to: int) -> None:
        self.line += self._text.count("\n", self.at, to)
        self.at = to

    def next_character(self) -> str:
        """Move to the next thing that is not a separator, and give its first character."""
        while True:
            between = _BETWEEN.match(self._text, self.at)
            assert between is not None
            # A chunk may end inside a comment, or inside the marks that open one.
            if between.end() + 3 <= len(self._text) or not self._read_more():
                self.advance(between.end())
                return self._text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.at)
            except json.JSONDecodeError as error:
                if self._may_be_cut(error) and self._read_more():
                    continue
                self.advance(error.pos)
                raise refusal(self._path, self.line, f"not valid JSON: {error.msg}") from None
            except RecursionError:
                raise refusal(self._path, self.line, "nested too deeply") from None
            except ValueError:
                raise refusal(self._path, self.line, "a number has too many digits") from None
            self.advance(end)
            return value

    def _may_be_cut(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16

    def _read_more(self) -> bool:
        """Double the buffer, so that a long item is parsed only a few times. False at the end."""
        held = len(self._text) - self.at
        if held > text.MAX_RECORD_CHARS:
            raise text.too_long(self._path, self.line)
        parts: list[str] = []
        for chunk in self._chunks:
            parts.append(chunk)
            if sum(map(len, parts)) >= held:
                break
        if parts:
            self._text, self.at = self._text[self.at :] + "".join(parts), 0
        return bool(parts)
