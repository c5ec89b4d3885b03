"""Tool support for chat templates that lack it: tools, calls and results become message text."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine_bridge.native.text.markup import TAGGED_LIST, CallFormat, Markup
from engine_bridge.native.text.tokenizer import Message

_EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}
_AFTER_RESULT = "Now answer in plain text, unless you need another function."


def fit_to_template(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], markup: Markup
) -> Sequence[Message]:
    """Rewrite `messages` so that the template shows the model its tools, calls and results."""
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        if not markup.shows_calls:
            messages = _as_plain_turns(messages, markup.calls)
        elif markup.calls.short_ids:
            messages = [_with_short_ids(message) for message in messages]
    if tools and not markup.lists_tools:
        messages = _with_instructions(messages, _instructions(tools), markup.shows_system)
    return messages


def _instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    functions = [{k: v for k, v in tool["function"].items() if k != "strict"} for tool in tools]
    # The format comes last, and no other tag is named: a small model copies the last that it saw.
    return (
        "You have these functions to call:\n"
        f"<tools>{json.dumps(functions, ensure_ascii=False)}</tools>\n\n"
        "There are no others. If none of them fits the request, answer it in plain text. "
        "To call one or more, reply in exactly this format and add nothing else:\n"
        f"{TAGGED_LIST.write([_EXAMPLE])}"
    )


def _with_instructions(messages: Sequence[Message], text: str, as_system: bool) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    if as_system:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _as_plain_turns(messages: Sequence[Message], calls: CallFormat) -> list[Message]:
    """Write tool calls and results as message text. A result and the next user message merge, since
    some templates require alternating roles.
    """
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        role, texts = message["role"], [message["content"]]
        if made := message.get("tool_calls"):
            texts = [*filter(None, texts), calls.write(call["function"] for call in made)]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        elif role == "tool":
            texts = [f"The function returned: {message['content']}", _AFTER_RESULT]
            message = {"role": "user"}
        if after_result and message["role"] == "user":
            turns[-1][1][-1:] = texts  # in place of _AFTER_RESULT
        else:
            turns.append((message, texts))
        after_result = role == "tool"
    return [{**message, "content": "\n".join(texts)} for message, texts in turns]


def _with_short_ids(message: Message) -> Message:
    def short(call_id: object) -> str:
        text = str(call_id)
        fits = len(text) == 9 and text.isalnum()
        return text if fits else hashlib.sha256(text.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": short(call.get("id"))} for call in calls]}
    return message
