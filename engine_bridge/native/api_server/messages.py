"""Validates chat messages, and normalises them for chat templates."""

import json
from typing import Any

import msgspec

from engine_bridge.native.api_server.schemas import Object, invalid
from engine_bridge.native.text.tokenizer import Message

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Each type of content part that is text, with the key that holds the text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}


def text_of_content(content: object, place: str) -> str:
    if isinstance(content, list):
        return "\n".join(_text_of_part(part, place) for part in content)
    if not isinstance(content, str):
        raise invalid(place, "must be a string or a list of text parts")
    return content


def plain_message(message: Message, place: str) -> Object:
    """A validated message with string content. `place` is its path in the body, for errors."""
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise invalid(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
    if content is None and role in ("assistant", "function"):
        content = message.get("refusal") or ""
    plain = {key: value for key, value in message.items() if value is not None}
    plain["role"] = "tool" if role == "function" else role
    plain["content"] = text_of_content(content, f"{place}.content")
    if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
        plain["reasoning"] = plain["reasoning_content"] = reasoning  # templates read either
    old_call = plain.pop("function_call", None)  # the form from before `tool_calls`
    if calls := plain.pop("tool_calls", None) or (old_call and [{"function": old_call}]):
        if not (isinstance(calls, list) and role == "assistant"):
            raise invalid(f"{place}.tool_calls", "must be a list, in a message of the assistant")
        plain["tool_calls"] = [
            _plain_call(call, f"{place}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    return plain


def _text_of_part(part: object, place: str) -> str:
    if isinstance(part, str):
        return part
    if not (isinstance(part, dict) and (key := _TEXT_KEYS.get(str(part.get("type"))))):
        raise invalid(place, 'only parts of type "text" are supported')
    if not isinstance(text := part.get(key), str):
        raise invalid(place, f'a text part needs a string as its "{key}"')
    return text


def _plain_call(call: object, place: str) -> Object:
    match call:
        case {"function": {"name": str(name), **function}}:
            named = {"name": name, "arguments": _arguments(function.get("arguments"))}
            return {"id": call.get("id") or "", "type": "function", "function": named}  # type: ignore[attr-defined]
    raise invalid(place, 'must have a "function" with a "name"')


def _arguments(given: Any) -> Object:
    """A call's arguments as the object that templates want. Broken JSON is wrapped, not refused,
    since a client may send the model's own broken call back with the error that it caused."""
    if isinstance(given, str):
        try:
            given = msgspec.json.decode(given.strip() or "{}")
        except (msgspec.DecodeError, RecursionError):
            return {"invalid_json": given}
    if given is None:
        return {}
    return given if isinstance(given, dict) else {"invalid_json": json.dumps(given)}
