"""Splits a chat's reply into reasoning, content and tool calls as it streams."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from engine_bridge.native.text import xml_values
from engine_bridge.native.text.cursor import Cursor, Emit, Waiting
from engine_bridge.native.text.markup import MISTRAL_ID, MISTRAL_NAMED, CallFormat, ReasoningFormat
from engine_bridge.native.text.parameters import parameter_types, value_as_json
from engine_bridge.native.text.stream import SPACE

Kind = Literal["reasoning", "content", "call", "arguments"]

_ARGUMENTS_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("type", "id")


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
    held: bool = False  # a grammar binds the calls, but only those after the reasoning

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
        self.unfinished: set[int] = set()  # the calls, from 0, whose arguments have not ended
        self._expected = expected
        self._truncated = False
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._calls_begun = 0
        self._content = partial(self._emit, "content")
        self._arguments = partial(self._emit, "arguments")
        self._parsing = self._reply()

    def push(self, text: str, last: bool = False, truncated: bool = False) -> list[Part]:
        """The parts that `text` adds. A `truncated` reply was ended by a limit on its tokens."""
        self._cursor.text += text
        self._cursor.ended, self._truncated = last, truncated
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: Kind, text: str) -> None:
        surplus = self._calls_begun > 1 and not self._expected.parallel
        if text and not (surplus and kind in ("call", "arguments")):
            self._parts.append(Part(kind, text))

    def _begin(self, name: str) -> None:
        self.unfinished.add(self._calls_begun)
        self._calls_begun += 1
        self._emit("call", name)

    def _finish(self) -> None:
        self.unfinished.discard(self._calls_begun - 1)

    def _json_arguments(self, name: str) -> Waiting[None]:
        self._begin(name)
        if (yield from self._cursor.json_value(self._arguments)):
            self._finish()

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
            emit, calls = partial(self._emit, "reasoning"), self._expected.calls
            free = calls and calls.opening and not self._expected.held
            if calls and free and (yield from self._until_call(marks.closing, calls, emit)):
                yield from self._calls_in_reasoning(marks.closing, calls)
            yield from cursor.until([marks.closing], emit, "\n")
            yield from cursor.accept(marks.closing)
            self.thinking = False
            yield from cursor.skip("\n")

    def _until_call(self, closing: str, calls: CallFormat, emit: Emit) -> Waiting[bool]:
        """Emit reasoning up to its end or a call. A mere mention of the marker streams on."""
        cursor, named = self._cursor, self._expected.functions if calls is MISTRAL_NAMED else ()
        starts = ("{", "[", "<", *(name[0] for name in named))
        while (yield from cursor.until([closing, calls.opening], emit, "\n")) == calls.opening:
            end = cursor.text.index(calls.opening) + len(calls.opening)
            while not (cursor.ended or cursor.text[end:].strip(SPACE)):
                yield
            if cursor.text[end:].lstrip(SPACE).startswith(starts):
                return True
            emit(cursor.take(end))
        return False

    def _calls_in_reasoning(self, closing: str, calls: CallFormat) -> Waiting[None]:
        """Take the rest of the reply as calls, if the model makes them without leaving its
        reasoning. If an answer follows after all, they were drafts, and nothing is consumed."""
        cursor, trial = self._cursor, ReplyParser(replace(self._expected, reasoning=None))
        parts, outside, fed = list[Part](), "", 0
        while True:
            parts += (fresh := trial.push(cursor.text[fed:], cursor.ended, self._truncated))
            fed = len(cursor.text)
            outside += "".join(part.text for part in fresh if part.kind != "arguments")
            if outside.partition(closing)[2].strip():
                return
            if cursor.ended:
                break
            yield
        names = {part.text for part in parts if part.kind == "call"}
        whole = calls.closing in cursor.text and not (trial.unfinished or self._truncated)
        # An XML draft that breaks off takes the real call after it for a part of its value.
        swallowed = xml_values.breaks_off(cursor.text, closing)
        if names and names <= self._expected.functions.keys() and whole and not swallowed:
            thought = "".join(part.text for part in parts if part.kind == "content")
            self._emit("reasoning", thought.partition(closing)[0].rstrip())
            self._parts += [part for part in parts if part.kind != "content"]
            cursor.take(fed)

    def _calls(self, calls: CallFormat) -> Waiting[None]:
        """One call, or a list of them, with the markers around it."""
        cursor = self._cursor
        cursor.keep()
        listed = (yield from cursor.accept(calls.opening)) and (yield from cursor.accept("["))
        if not (listed and (yield from cursor.peek("]"))):
            while (yield from self._call(calls)):
                cursor.keep()
                if not (yield from cursor.accept(",", ";")) and not (
                    yield from cursor.peek("<function=")
                ):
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
        stray = False  # a key that may hold the arguments under another name
        while (key := (yield from self._string())) and (yield from cursor.accept(":")):
            if key == "name" and not begun:
                name = yield from self._string()
                if not name or (bare and name not in self._expected.functions):
                    return False
            elif key in _ARGUMENTS_KEYS and not begun:
                if begun := bool(name and (yield from cursor.peek("{"))):
                    yield from self._json_arguments(str(name))
                else:  # they stand before the name, or are JSON inside a string
                    held = yield from self._raw_value()
            elif bare and not name and key != "type":
                return False
            else:
                stray |= key not in _LABEL_KEYS
                yield from self._raw_value()
            if not (yield from cursor.accept(",")):
                break
        if (yield from cursor.accept("}")) and name and not begun and (held or not stray):
            self._begin(name)
            self._arguments("{}" if held.strip() in ("", '""', "null") else _unquoted(held) or held)
            self._finish()
            return True
        return begun

    def _named_call(self) -> Waiting[bool]:
        cursor, naming = self._cursor, MISTRAL_NAMED.naming
        name = (yield from self._text_until(naming, MISTRAL_ID)).strip()
        yield from self._text_until(naming)
        if not (name and (yield from cursor.accept(naming))):
            return False
        if not (yield from cursor.peek("{")):
            return False  # clients take empty arguments for {}
        yield from self._json_arguments(name)
        return True

    def _xml_call(self) -> Waiting[bool]:
        cursor = self._cursor
        name = (yield from self._text_until(">", "\n")).strip()
        if not (name and (yield from cursor.accept(">"))):
            return False
        self._begin(name)
        self._arguments("{")
        schema, seen = self._expected.functions.get(name, {}), set[str]()
        while (yield from cursor.accept(xml_values.OPENING)):
            key = yield from self._text_until(">")
            yield from cursor.accept(">")
            self._arguments(f"{', ' if seen else ''}{json.dumps(key, ensure_ascii=False)}: ")
            seen.add(key)
            if not (yield from self._xml_value(schema, key, seen)):
                return True  # cut short, which must show in the arguments
        if (yield from cursor.accept("</function>")) or (yield from cursor.peek("</tool_call>")):
            self._arguments("}")
            self._finish()
        return True

    def _xml_value(self, schema: Mapping[str, Any], key: str, seen: set[str]) -> Waiting[bool]:
        """Parse a parameter's value. It has no quotes, so only the schema tells text from a number.

        Text streams up to its first tag. If that may be a part of it, the reply's end decides.
        """
        cursor, pieces, types = self._cursor, list[str](), parameter_types(schema, key)
        streamed = types == {"string"}

        def emit(text: str) -> None:
            if not text:
                return
            if streamed:
                self._arguments(_escaped(text if pieces else text.removeprefix("\n")))
            pieces.append(text)

        if streamed:
            self._arguments('"')
        yield from cursor.until(xml_values.TAGS, emit, "\n")
        certain = yield from cursor.peek(*xml_values.certain_ends(schema, seen))
        if certain and cursor.text.startswith("\n"):
            length: int | None = cursor.text.index(certain) - 1
        else:
            given = "".join(pieces)
            reply = given + (yield from cursor.rest())
            length = xml_values.value_length(reply, schema, seen, self._truncated)
            length = None if length is None else length - len(given)
        emit(cursor.take(len(cursor.text) if length is None else length))
        value = "".join(pieces).removeprefix("\n")
        if length is None:
            self._arguments("" if streamed else f'"{_escaped(value)}')
            return False
        yield from cursor.accept(xml_values.CLOSING)
        self._arguments('"' if streamed else value_as_json(value, types))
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
        return _unquoted((yield from self._raw_value()))


def _unquoted(written: str) -> str:
    """The text of a JSON string, or "" if `written` is none."""
    try:
        return (
            str(json.loads(written, strict=False)).encode().decode() if written[:1] == '"' else ""
        )
    except ValueError:  # cut short, or with half a surrogate pair
        return ""


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
