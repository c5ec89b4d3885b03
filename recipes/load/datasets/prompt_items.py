"""Parses one item of a prompt file (ShareGPT, OpenAI batch, Alpaca and others) into prompts."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from engine_bridge.protocol.errors import unknown
from recipes.load.datasets.counts import parse_count
from recipes.load.datasets.layouts import find_layout
from recipes.load.datasets.reading import listed
from recipes.load.datasets.rows import Message, PromptRow, Turn
from recipes.load.datasets.text import plain_name, sendable

IS_A_TRACE = 'this is a trace, with lengths but no text; use a cell of kind "trace"'

# Plain names. Of several in one item, the first here is taken.
CONVERSATION_KEYS = ("conversations", "conversation", "messages", "conversationa", "turns")
TEXT_KEYS = (
    *("prompt", "text", "textinput", "texts", "prompts", "instruction", "question", "questions"),
    *("query", "problem", "input", "inputs", "content", "context", "prompt0", "prompt1"),
)
_SYSTEM_KEYS = ("systemprompt", "system", "prefix")
_LIMIT_KEYS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens")
_LENGTH_KEYS = ("outputtokens", "outputtokenscount", "completiontokenscount", "outputlength")
_LONGEST_DELAY_MS = 1e11
_TOOL_KEYS = ("tools", "functions")
_CALL_KEYS = ("toolcalls", "functioncall")
# The types of parts in Anthropic's API, and of items in the Responses API, that hold no plain text.
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "function", "observation", "ipython"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "functioncall"), "assistant"
    ),
}


class ItemReader:
    """Reads items, and keeps which formats and keys it met. Raises ValueError with the cause."""

    def __init__(self, prompt_column: str | None, separator: str = ",") -> None:
        self.formats: dict[str, None] = {}
        self.spellings: dict[str, str] = {}  # of the items' keys, by plain name
        self.used: dict[str, None] = {}
        self._column = prompt_column and plain_name(prompt_column)
        self._separator = separator

    def prompts(self, item: object) -> Iterator[PromptRow]:
        if isinstance(item, str) and not self._column:
            self.formats["prompts"] = None
            yield PromptRow(text=sendable(item))
            return
        record = self._record({"messages": item} if isinstance(item, list) else item, "a prompt")
        wrapper = None if self._column else self._take(record, ("body", "payload"))
        if wrapper:
            if "embeddings" in str(record.get("url")).lower():
                raise ValueError("this request asks for embeddings, which generate no text")
            record = self._record(record[wrapper], wrapper)
            if (given := record.get("input")) is not None:  # the Responses API
                said = given if isinstance(given, list) else [{"role": "user", "content": given}]
                system = {"role": "system", "content": record.get("instructions")}
                record["messages"] = [system, *said]
                self.used |= dict.fromkeys(("input", "instructions"))
        limit = self._count(record, _LIMIT_KEYS)
        if limit == 0:
            raise ValueError("max_tokens must be at least 1")
        name, prompts = self._contents(record, limit, whole=bool(wrapper))
        if wrapper:
            name = "OpenAI batch" if wrapper == "body" else "requests"
        self.formats[name] = None
        yield from prompts

    def _contents(
        self, record: dict[str, Any], limit: int | None, *, whole: bool
    ) -> tuple[str, list[PromptRow]]:
        key, length = self._prompt_key(record), self._count(record, _LENGTH_KEYS)
        value = _unquoted(record[key]) if key in CONVERSATION_KEYS else record[key]
        system = self._take(record, _SYSTEM_KEYS)
        told = [_text(record[system], system)] if system else []
        if (tools := self._take(record, _TOOL_KEYS)) and record[tools] not in ([], "[]"):
            told.append(_as_text(record[tools]))
        opening = (Message("system", "\n\n".join(told)),) if told else ()
        if key == "turns" and not _has_speakers(value):
            turns = [self._turn(turn, length) for turn in value]
        elif key in ("prompt0", "prompt1") and not self._column:
            turns = list(self._numbered_turns(record, int(key[-1]), length))
        elif _has_speakers(value) or (key in CONVERSATION_KEYS and not isinstance(value, str)):
            messages = _messages(value, key)
            # An agent's chat that awaits a reply is one request, with the calls made so far.
            awaits = bool(messages) and messages[-1].role == "user"
            whole = whole or (awaits and (bool(tools) or any(map(_is_of_a_tool, value))))
            turns, reply = _turns_of(messages, length, whole=whole)
            name = "chat messages" if key in ("messages", "prompt") else "ShareGPT"
            return name, [_conversation(opening, turns, limit, reply)]
        else:
            texts = [""] if record.get("role") not in (None, "", "user") else _texts(value, key)
            if key == "instruction" and (more := self._take(record, ("input",))):  # Alpaca's
                texts = [f"{text}\n\n{_text(record[more], more)}" for text in texts]
            if not opening:
                return "prompts", [PromptRow(text, (), limit, length) for text in texts]
            asked = ([Turn((Message("user", text),), length)] for text in texts)
            return "prompts", [_conversation(opening, turns, limit) for turns in asked]
        return "turns of questions", [_conversation(opening, turns, limit)]

    def _prompt_key(self, record: dict[str, Any]) -> str:
        keys = [self._column] if self._column else [*CONVERSATION_KEYS, *TEXT_KEYS]
        for key in keys:
            # A table may count its turns in a column of that name.
            if key in record and (key != "turns" or isinstance(_unquoted(record[key]), list)):
                self.used[key] = None
                return key
        if not self._column and find_layout(list(record)):
            raise ValueError(IS_A_TRACE)
        found = listed(self.spellings.get(key, key) for key in record) or "nothing"
        if self._column:
            raise ValueError(f"prompt_column names none of its keys, which are {found}")
        raise ValueError(f"no key is known to hold a prompt; set prompt_column to one of: {found}")

    def _turn(self, turn: object, length: int | None) -> Turn:
        """One turn, from MT-bench's plain text or from AIPerf's object."""
        delay_ms = 0
        if isinstance(turn, dict):
            record = self._record(turn, "a turn")
            if not (key := self._take(record, TEXT_KEYS)):
                raise ValueError("a turn has no text")
            turn = "\n".join(_texts(record[key], key))
            length = self._count(record, _LENGTH_KEYS) or length
            delay_ms = record["delay"] if self._take(record, ["delay"]) else 0
            if type(delay_ms) not in (int, float) or not 0 <= delay_ms < _LONGEST_DELAY_MS:
                raise ValueError(f"delay must be a number of milliseconds, not {delay_ms!r:.40}")
        return Turn((Message("user", _text(turn, "a turn")),), length, delay_ms / 1000)

    def _numbered_turns(
        self, record: dict[str, Any], first: int, length: int | None
    ) -> Iterator[Turn]:
        """GuideLLM's columns `prompt_0`, `prompt_1` and so on."""
        for n in takewhile(lambda n: self._take(record, [f"prompt{n}"]), count(first)):
            own = self._count(record, [f"{key}{n}" for key in _LENGTH_KEYS])
            yield self._turn(record[f"prompt{n}"], own or length)

    def _record(self, item: object, what: str) -> dict[str, Any]:
        record = _record(item, what)
        if not record.keys() <= self.spellings.keys() and isinstance(item, dict):
            self.spellings = {plain_name(key): key for key in item} | self.spellings
        return record

    def _take(self, record: dict[str, Any], keys: Iterable[str]) -> str | None:
        """The first of these keys that has a value."""
        key = next((key for key in keys if record.get(key) not in (None, "")), None)
        if key:
            self.used[key] = None
        return key

    def _count(self, record: dict[str, Any], keys: Iterable[str]) -> int | None:
        key = self._take(record, keys)
        return parse_count(record[key], self.spellings[key], self._separator) if key else None


def _record(item: object, what: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError(f"{what} must be an object, not {item!r:.40}")
    return {plain_name(key): value for key, value in item.items()}


def _unquoted(value: Any) -> Any:
    """The value, decoded if it is a JSON list stored as text in a table."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _has_speakers(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not {"content", "value"}.isdisjoint(map(plain_name, first))


def _conversation(
    opening: tuple[Message, ...], turns: list[Turn], limit: int | None, reply: str = ""
) -> PromptRow:
    if not (turns and turns[0].messages[-1].content.strip()):
        return PromptRow()
    messages = turns[0].messages
    if opening and messages[0].role == "system":  # many templates take only one
        opening = (Message("system", f"{messages[0].content}\n\n{opening[0].content}"),)
        messages = messages[1:]
    first = Turn(opening + messages, turns[0].output_tokens)
    return PromptRow(turns=(first, *turns[1:]), max_tokens=limit, last_reply=reply)


def _turns_of(
    messages: list[Message], length: int | None, *, whole: bool
) -> tuple[list[Turn], str]:
    """The turns, each ending with the user's messages, and the reply to the last turn."""
    roles = [message.role for message in messages]
    ends = [
        end
        for end, role in enumerate(roles, 1)
        if role == "user" and roles[end : end + 1] != ["user"]
    ]
    ends = ends[-1:] if whole else ends
    spans = zip([0, *ends], ends, strict=False)
    turns = [Turn(tuple(messages[start:end]), length) for start, end in spans]
    return turns, messages[ends[-1]].content if ends and ends[-1] < len(messages) else ""


def _messages(items: object, key: str) -> list[Message]:
    if not isinstance(items, list):
        raise ValueError(f"{key} must be a list, not {items!r:.40}")
    messages: list[Message] = []
    asked = False
    for number, item in enumerate(items, 1):
        record = _record(item, f"message {number}")
        if record.get("type") == "reasoning":  # which the Responses API keeps sealed
            continue
        if record.get("type") in (*_CALL_TYPES, *_RESULT_TYPES):
            record = {
                "role": "assistant" if record["type"] in _CALL_TYPES else "tool",
                "content": [item],
            }
        if (speaker := record.get("from", record.get("role"))) is None:
            raise ValueError(f"message {number} has neither `from` nor `role`")
        if not (role := _ROLES.get(plain_name(str(speaker)))):
            raise ValueError(f"message {number}: {unknown('role', f'{speaker!s:.40}', _ROLES)}")
        content = record.get("value", record.get("content"))
        calls = [_as_text(record[name]) for name in _CALL_KEYS if record.get(name)]
        if content is None and role != "user" and not calls:
            continue
        said = [] if calls and not content else [_text(content, f"message {number}")]
        text = "\n".join(said + calls)
        asked = asked or (role == "user" and bool(text.strip()))
        # ShareGPT's long conversations are cut in pieces, and many a piece begins with a reply.
        if messages and role == messages[-1].role and _is_of_a_tool(item):
            # Parallel calls and their results: some templates insist that the roles alternate.
            messages[-1] = Message(role, f"{messages[-1].content}\n{text}")
        elif asked or role == "system":
            messages.append(Message(role, text))
    return messages


def _is_of_a_tool(message: dict[str, Any]) -> bool:
    """Whether a message has a call of a tool, or its result."""
    record = _record(message, "a message")
    content = record.get("content")
    parts = [message, *(content if isinstance(content, list) else ())]
    return (
        record.get("role") in ("tool", "function")
        or any(record.get(key) for key in _CALL_KEYS)
        or any(
            part.get("type") in (*_CALL_TYPES, *_RESULT_TYPES)
            for part in parts
            if isinstance(part, dict)
        )
    )


def _as_text(value: object) -> str:
    """Tools or calls as text, which every server and chat template passes on whole."""
    return sendable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _part_text(part: dict[str, Any], what: str) -> Any:
    if part.get("type") in _CALL_TYPES:
        return _as_text(part)
    if part.get("type") in _RESULT_TYPES:
        return _text(part.get("content", part.get("output")) or "", what)
    return part.get("text", part.get("thinking"))


def _texts(value: object, key: str) -> list[str]:
    """A value's texts. AIPerf's `texts` has several: strings, or objects with `contents`."""
    if key not in ("texts", "prompts") or not isinstance(value, list):
        return [_text(value, key)]
    groups = (each.get("contents") if isinstance(each, dict) else [each] for each in value)
    return [_text(text, key) for group in groups for text in _as_list(group)] or [""]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(content: object, what: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [_part_text(part, what) for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError(f"{what} has a part that is not text, such as an image")
        content = "\n".join(parts)
    if not isinstance(content, str):
        raise ValueError(
            f"{what} must be text, not {'null' if content is None else repr(content):.40}"
        )
    return sendable(content)
