"""Finds where a value ends in an XML tool call. The format has no escapes, so a tag may be text."""

import re
from collections.abc import Mapping, Set
from typing import Any

OPENING, CLOSING = "<parameter=", "</parameter>"
# Until one of these comes, all that has come is certainly the value's own text.
TAGS = (CLOSING, OPENING, "<function=", "</function>")

_POSSIBLE_END = re.compile(
    r"(?:(?P<own_line>\n)?(?P<closed></parameter>)\s{0,64}|\n)"
    r"(?=<parameter=(?P<key>[^<>\n]*)>"
    r"|(?P<ending></function>\s*(?:</tool_call>|(?=<function=|<tool_call>|\Z))"
    r"|(?(closed)</tool_call>|(?!))))"
)
_CALL_START = re.compile(r"<tool_call>\s*<function=[^<>\n]*>\s*<parameter=")
_CALL_END = re.compile(r"</parameter>\s*</function>\s*</tool_call>")
_NEXT_CALL = re.compile(
    r"(?:<tool_call>\s*|</function>\n)<function=[^<>\n]*>\s*(?:<parameter=|</function>)"
)
_NO_PROSE = re.compile(r"\s*(?:\Z|</think>|(?:<tool_call>\s*)?<function=)")
_VALUE_END = re.compile(r"</parameter>\s*<(?:parameter=|/function>)")
_BETWEEN_VALUES = f"\n{CLOSING}\n"  # as the template writes it
_MOST_QUOTED = 256  # possible ends in one value; each costs a scan of the reply


def certain_ends(schema: Mapping[str, Any], seen: Set[str]) -> list[str]:
    """What ends a value whatever follows, if it starts a line and the value had no tag before."""
    keys = [f"{CLOSING}\n{OPENING}{key}>" for key in _declared(schema) - seen]
    return [*keys, f"{CLOSING}\n</function>\n</tool_call>\n<tool_call>"]


def value_length(
    reply: str, schema: Mapping[str, Any], seen: Set[str], truncated: bool
) -> int | None:
    """The length of the value that starts `reply`, or None if it never ends.

    `reply` runs to the reply's end, and `seen` holds the call's keys so far. A value ends at the
    first tag after which the rest still reads as a call.
    """
    for found, _ in zip(_POSSIBLE_END.finditer(reply), range(_MOST_QUOTED), strict=False):
        if _in_quoted_call(reply, found):
            continue
        # The template puts a value on lines of its own. A model may keep to one line instead.
        regular = bool(found["closed"] and (found["own_line"] or not reply.startswith("\n")))
        if found["ending"]:
            if _ends_call(reply, found, regular, truncated):
                return found.start()
        elif found["key"] not in seen and _starts_parameter(reply, found, regular, schema):
            return found.start()
    return None


def breaks_off(text: str, marker: str) -> bool:
    """Whether the call in which `marker` comes is followed by another before it has ended."""
    after = text.partition(marker)[2]
    following = _CALL_START.search(after)
    return following is not None and not _CALL_END.search(after, 0, following.start())


def _in_quoted_call(reply: str, found: re.Match[str]) -> bool:
    """Whether the value has opened a call of its own, as a text about this format would."""
    value, rest = reply[: found.start()], reply[found.start() :]
    if _open_calls(value) <= 0:
        return False
    prose_follows = found["ending"] and not _NO_PROSE.match(reply, found.end("ending"))
    return bool(prose_follows) or _open_calls(rest) < -1


def _open_calls(text: str) -> int:
    return len(_CALL_START.findall(text)) - len(_CALL_END.findall(text))


def _ends_call(reply: str, found: re.Match[str], regular: bool, truncated: bool) -> bool:
    ending, after = found["ending"], reply[found.end("ending") :]
    closed = ending.endswith("</tool_call>")
    if truncated and not closed:
        return False
    if not (regular and ending.startswith("</function>")):
        # An end that is spelled loosely counts only where the model plainly meant to stop.
        plain = closed and _NO_PROSE.match(after) and not truncated
        if not plain or _open_calls(after) < 0:
            return False
    return not _VALUE_END.search(_rest_of_call(reply, found))


def _starts_parameter(
    reply: str, found: re.Match[str], regular: bool, schema: Mapping[str, Any]
) -> bool:
    key, value = found["key"], reply[: found.start()]
    if key not in _declared(schema):
        laid_out = found[0] == _BETWEEN_VALUES or (regular and not reply.startswith("\n"))
        return laid_out and value.count(OPENING) <= value.count(CLOSING)
    if found[0] == _BETWEEN_VALUES:
        return True
    if f"\n{CLOSING}\n{OPENING}{key}>" in _rest_of_call(reply, found):
        return False
    # A model may forget the closing tag, mostly after a short value.
    required = isinstance(listed := schema.get("required"), list) and key in listed
    return bool(found["closed"]) or required or "\n" not in value.strip()


def _rest_of_call(reply: str, found: re.Match[str]) -> str:
    following = _NEXT_CALL.search(reply, found.end())
    return reply[found.end() : following.start() if following else None]


def _declared(schema: Mapping[str, Any]) -> Set[str]:
    return listed.keys() if isinstance(listed := schema.get("properties"), dict) else set()
