"""Splits a chat's reply into reasoning, content and tool calls as it streams."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from engine_bridge.native.text.cursor import Cursor, Waiting
from engine_bridge.native.text.markup import MISTRAL_ID, MISTRAL_NAMED, CallFormat, ReasoningFormat
from engine_bridge.native.text.parameters import parameter_types, value_as_json
from engine_bridge.native.text.stream import SPACE

Kind = Literal["reasoning", "content", "call", "arguments"]

_ARGUMENTS_KEYS = ("arguments", "parameters")
_END_OF_VALUE = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")


class Part(NamedTuple):
    """A parsed piece of a reply. A `call` starts a tool call, and its text is the function name."""

    kind: Kind
    text: str


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """The reasoning and tool calls that the parser should look for in a reply."""

    reasoning: ReasoningFormat | None = None
    thinking: bool = False  # the prompt has opened the reasoning already
    calls: CallFormat | None = None
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # their parameters
    parallel: bool = True  # or else calls after the first are dropped

    @property
    def reasoning_markers(self) -> tuple[str, str] | None:
        """The markers that are still to come around the reasoning, as `Detokenizing` takes them."""
        if not (marks := self.reasoning):
            return None
        return "" if self.thinking else marks.opening, marks.closing


class ReplyParser:
    """A streaming parser of reasoning and tool calls. Text that looks like a call but never gets as
    far as a name stays content, so none is lost."""

    def __init__(self, expected: ReplyFormat) -> None:
        self.thinking = expected.thinking
        self._expected = expected
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._calls_begun = 0
        self._content = partial(self._emit, "content")
        self._arguments = partial(self._emit, "arguments")
        self._parsing = self._reply()

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._cursor.text += text
        self._cursor.ended = last
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: Kind, text: str) -> None:
        surplus = self._calls_begun > 1 and not self._expected.parallel
        if text and not (surplus and kind in ("call", "arguments")):
            self._parts.append(Part(kind, text))

    def _begin(self, name: str) -> None:
        self._calls_begun += 1
        self._emit("call", name)

    def _reply(self) -> Waiting[None]:
        cursor, calls = self._cursor, self._expected.calls
        if reasoning := self._expected.reasoning:
            yield from self._reasoning(reasoning)
        if calls and not calls.opening:
            yield from self._calls(calls)
        elif calls:
            while (yield from cursor.until([calls.opening], self._content, SPACE)):
                yield from self._calls(calls)
        yield from cursor.until((), self._content)

    def _reasoning(self, marks: ReasoningFormat) -> Waiting[None]:
        cursor = self._cursor
        if (yield from cursor.accept(marks.opening)) or self.thinking:
            self.thinking = True
            yield from cursor.skip("\n")
            yield from cursor.until([marks.closing], partial(self._emit, "reasoning"), "\n")
            yield from cursor.accept(marks.closing)
            self.thinking = False
            yield from cursor.skip("\n")

    def _calls(self, calls: CallFormat) -> Waiting[None]:
        """One call, or a list of them, with the markers around it."""
        cursor = self._cursor
        cursor.keep()
        listed = (yield from cursor.accept(calls.opening)) and (yield from cursor.accept("["))
        if not (listed and (yield from cursor.peek("]"))):
            while (yield from self._call(calls)):
                cursor.keep()
                if not (yield from cursor.accept(",", ";")):
                    break
            else:
                self._content(cursor.kept())
                return
        cursor.kept()
        if listed:
            yield from cursor.accept("]")
        if calls.closing:
            yield from cursor.accept(calls.closing)
        yield from cursor.skip(SPACE)

    def _call(self, calls: CallFormat) -> Waiting[bool]:
        if (yield from self._cursor.accept("{")):
            return (yield from self._json_call(bare=not calls.opening))
        if (yield from self._cursor.accept("<function=")):
            return (yield from self._xml_call())
        return calls is MISTRAL_NAMED and (yield from self._named_call())

    def _json_call(self, bare: bool) -> Waiting[bool]:
        """Parse a call in JSON. If it is `bare`, only a known name tells it from other JSON."""
        cursor, name, held, begun = self._cursor, None, "", False
        while (key := (yield from self._string())) and (yield from cursor.accept(":")):
            if key == "name" and not begun:
                name = yield from self._string()
                if not name or (bare and name not in self._expected.functions):
                    return False
            elif key in _ARGUMENTS_KEYS and not begun:
                if begun := bool(name and (yield from cursor.peek("{"))):
                    self._begin(str(name))
                    yield from cursor.json_value(self._arguments)
                else:  # they stand before the name, or are JSON inside a string
                    held = (yield from self._string()) or (yield from self._raw_value())
            elif bare and not name and key != "type":
                return False
            else:
                yield from self._raw_value()
            if not (yield from cursor.accept(",")):
                break
        if (yield from cursor.accept("}")) and name and not begun:
            self._begin(name)
            self._arguments("{}" if held.strip() in ("", "null") else held)
            return True
        return begun

    def _named_call(self) -> Waiting[bool]:
        cursor, naming = self._cursor, MISTRAL_NAMED.naming
        name = (yield from self._text_until(naming, MISTRAL_ID)).strip()
        yield from self._text_until(naming)
        if not (name and (yield from cursor.accept(naming))):
            return False
        self._begin(name)
        yield from cursor.json_value(self._arguments)
        return True

    def _xml_call(self) -> Waiting[bool]:
        cursor = self._cursor
        name = (yield from self._text_until(">", "\n")).strip()
        if not (name and (yield from cursor.accept(">"))):
            return False
        self._begin(name)
        self._arguments("{")
        schema, separator = self._expected.functions.get(name, {}), ""
        while (yield from cursor.accept("<parameter=")):
            key = yield from self._text_until(">")
            yield from cursor.accept(">")
            self._arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._xml_value(parameter_types(schema, key))):
                return True  # cut short, which must show in the arguments
            separator = ", "
        if (yield from cursor.accept("</function>")) or not cursor.ended:
            self._arguments("}")
        return True

    def _xml_value(self, types: set[str]) -> Waiting[bool]:
        """Parse a parameter's value. It has no quotes, so only `types` tell text from a number."""
        cursor, pieces = self._cursor, list[str]()
        streamed = types == {"string"}
        first = True

        def emit(text: str) -> None:
            nonlocal first
            if text and first:
                text, first = text.removeprefix("\n"), False
            if streamed:
                self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])
            else:
                pieces.append(text)

        if streamed:
            self._arguments('"')
        if not (yield from cursor.until(_END_OF_VALUE, emit)):
            self._arguments("".join(pieces))
            return False
        yield from cursor.accept("</parameter>")
        self._arguments('"' if streamed else value_as_json("".join(pieces), types))
        return True

    def _text_until(self, *marks: str) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._cursor.until(marks, pieces.append)
        return "".join(pieces)

    def _raw_value(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._cursor.json_value(pieces.append)
        return "".join(pieces)

    def _string(self) -> Waiting[str]:
        """The JSON string that comes next, or "" if none does."""
        if not (yield from self._cursor.peek('"')):
            return ""
        try:
            return str(json.loads((yield from self._raw_value()), strict=False)).encode().decode()
        except ValueError:  # cut short, or with half a surrogate pair
            return ""
