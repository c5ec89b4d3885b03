"""Converts a /v1/responses request to the equivalent chat request."""

from engine_bridge.native.api_server.messages import text_of_content
from engine_bridge.native.api_server.responses_tools import (
    chat_tool_choice,
    chat_tools,
    flat_name,
    input_items,
)
from engine_bridge.native.api_server.schemas import (
    Chat,
    CommonParams,
    Object,
    Responses,
    invalid,
)
from engine_bridge.native.api_server.unsupported import NOT_STORED, OUTPUT_LOGPROBS, Unsupported

_ROLES = ("system", "developer", "user", "assistant")


def as_chat(params: Responses) -> Chat:
    text_format = params.text.format
    return Chat(
        **{name: getattr(params, name) for name in CommonParams.__struct_fields__},
        messages=_messages(params),
        max_tokens=params.max_output_tokens,
        response_format=text_format and text_format | {"json_schema": text_format},
        reasoning_effort=params.reasoning.effort,
        chat_template_kwargs=params.chat_template_kwargs,
        tools=chat_tools(params),
        tool_choice=chat_tool_choice(params.tool_choice),
        parallel_tool_calls=params.parallel_tool_calls,
        logprobs=OUTPUT_LOGPROBS in params.include or params.top_logprobs > 0,
        top_logprobs=params.top_logprobs,
    )


def _messages(params: Responses) -> list[Object]:
    merged: list[Object] = []
    if params.instructions:
        merged.append({"role": "system", "content": [params.instructions]})
    for index, item in enumerate(input_items(params)):
        if item.get("type") == "additional_tools":
            continue
        message = _as_message(item, f"input[{index}]")
        if merged and _continues(merged[-1], message):
            for key in message.keys() - {"role"}:
                merged[-1].setdefault(key, []).extend(message[key])
        else:
            merged.append(message)
    turn = max((i for i, message in enumerate(merged) if message["role"] == "user"), default=0)
    for index, message in enumerate(merged):
        if index < turn and params.reasoning.context == "current_turn":
            message.pop("reasoning", None)
        elif "reasoning" in message:
            message["reasoning"] = "\n".join(message["reasoning"])
    return merged


def _continues(last: Object, message: Object) -> bool:
    """Whether `message` belongs to the `last` chat message. A reply's reasoning, text and calls are
    separate items but one message, and most templates take only one system message."""
    if last["role"] != message["role"]:
        return False
    if message["role"] == "assistant":
        return "content" not in message or "content" not in last
    return bool(message["role"] == "system")


def _as_message(item: Object, place: str) -> Object:
    """An input item as a chat message. Content and reasoning are lists, so that messages merge."""
    match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise invalid(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
            return {"role": role, "content": [_text(item, "content", place)]}
        case "reasoning":
            key = "content" if item.get("content") else "summary"  # some clients keep only that
            texts = [_text(item, key, place)] if item.get(key) else []
            return {"role": "assistant", "reasoning": texts}
        case "function_call":
            if not isinstance(item.get("name"), str):
                raise invalid(f"{place}.name", "must be a string")
            function = {"name": flat_name(item), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            output = _text(item, "output", place)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case "item_reference":
            remedy = "set store: false in the client, so that it sends whole items"
            raise Unsupported(place, f"is an item_reference, which is {NOT_STORED}; {remedy}")
        case kind:
            raise Unsupported(place, f"is of type {kind!r:.40}, which is not supported")


def _text(item: Object, key: str, place: str) -> str:
    return text_of_content(item.get(key), f"{place}.{key}")
