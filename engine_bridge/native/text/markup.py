"""Detects a model's reasoning and tool call formats from its chat template."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from engine_bridge.native.text.tokenizer import Message, Tokenizer
from engine_bridge.protocol.errors import BadInput


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A tool call syntax: opening, before, NAME, naming, ARGUMENTS, (between, NAME, ...), after.

    A forced call follows it exactly. The parser also accepts looser forms in a free reply.
    """

    opening: str  # empty if a reply that calls is bare JSON
    before: str = ""
    naming: str = '", "arguments": '
    between: str = ""  # empty if the template takes one call a turn
    after: str = ""
    closing: str = ""  # the marker that `after` ends with
    short_ids: bool = False  # the template refuses ids that are not nine letters and digits

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        each = (
            call["name"] + self.naming + json.dumps(call["arguments"], ensure_ascii=False)
            for call in calls
        )
        return self.opening + self.before + self.between.join(each) + self.after


# Qwen2.5, Qwen3 and Hermes. Qwen3.5 puts XML between the same tags.
TAGGED = CallFormat(
    opening="<tool_call>",
    before='\n{"name": "',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    after="}\n</tool_call>",
    closing="</tool_call>",
)
# For templates that know no tools. SmolLM2 was trained on this spelling.
TAGGED_LIST = CallFormat(
    opening="<tool_call>",
    before='[{"name": "',
    between='}, {"name": "',
    after="}]</tool_call>",
    closing="</tool_call>",
)
LLAMA = CallFormat(opening="", before='{"name": "', naming='", "parameters": ', after="}")
MISTRAL_LIST = CallFormat(
    opening="[TOOL_CALLS]",
    before='[{"name": "',
    between='}, {"name": "',
    after="}]",
    short_ids=True,
)
MISTRAL_NAMED = CallFormat(
    opening="[TOOL_CALLS]", naming="[ARGS]", between="[TOOL_CALLS]", short_ids=True
)
MISTRAL_ID = "[CALL_ID]"  # some write this and an id between the name and its arguments

# The call format, by the first of these strings that appears in the rendered test chat.
_FORMAT_BY_MARKER = {
    "[ARGS]": MISTRAL_NAMED,
    "[TOOL_CALLS]": MISTRAL_LIST,
    "<tool_call>": TAGGED,
    '"probe", "parameters": {"key"': LLAMA,
}
_REASONING = (ReasoningFormat("<think>", "</think>"), ReasoningFormat("[THINK]", "[/THINK]"))
_CALL_MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", MISTRAL_ID)

_SYSTEM = {"role": "system", "content": "RULES"}
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {"name": "listed_tool", "description": "A tool", "parameters": _PARAMETERS}
_CALL = {"name": "probe", "arguments": {"key": "ARGUMENT"}}
_TOOL_CHAT: list[Message] = [
    _QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "123456789", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "123456789", "name": "probe", "content": "RESULT"},
]


class Markup:
    """A model's formats of reasoning and calls, each found on first use by rendering a chat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        tokens, source = self._tokenizer.added_tokens, self._tokenizer.chat_source
        return next((f for f in _REASONING if f.closing in tokens or f.closing in source), None)

    @cached_property
    def calls(self) -> CallFormat:
        if not self.lists_tools:
            return TAGGED_LIST
        text = self._rendered(_TOOL_CHAT) + self._rendered([_QUESTION])
        return next((found for sign, found in _FORMAT_BY_MARKER.items() if sign in text), TAGGED)

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template shows the model its tools."""
        return "listed_tool" in self._rendered([_QUESTION])

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template shows the model its earlier calls and their results."""
        text = self._rendered(_TOOL_CHAT)
        return self.lists_tools and "ARGUMENT" in text and "RESULT" in text

    @cached_property
    def shows_system(self) -> bool:
        return "RULES" in self._rendered([_SYSTEM, _QUESTION], with_tools=False)

    @cached_property
    def shows_later_system(self) -> bool:
        """Whether the template shows system messages that are not the chat's first message."""
        chat = [
            _SYSTEM,
            _SYSTEM,
            _QUESTION,
            {"role": "assistant", "content": "!"},
            _SYSTEM,
            _QUESTION,
        ]
        return self._rendered(chat, with_tools=False).count("RULES") >= chat.count(_SYSTEM)

    @cached_property
    def shows_past_reasoning(self) -> bool:
        """Whether the template shows the reasoning of turns before the user's last message."""
        thought = dict.fromkeys(("reasoning", "reasoning_content"), "THOUGHT")
        chat = [_QUESTION, {"role": "assistant", "content": "!", **thought}, _QUESTION]
        return "THOUGHT" in self._rendered(chat, with_tools=False)

    @cached_property
    def reasoning_tokens(self) -> dict[str, int]:
        """Token ids of the reasoning markers that are single tokens."""
        return self._tokens(self.reasoning or ())

    @cached_property
    def call_tokens(self) -> dict[str, int]:
        return self._tokens(_CALL_MARKERS)

    def _tokens(self, markers: Iterable[str]) -> dict[str, int]:
        added = self._tokenizer.added_tokens
        return {marker: added[marker] for marker in markers if marker in added}

    def _rendered(self, messages: Sequence[Message], with_tools: bool = True) -> str:
        tools = [{"type": "function", "function": _TOOL}] if with_tools else None
        try:
            return self._tokenizer.render_chat(messages, {"tools": tools})
        except BadInput:
            return ""
