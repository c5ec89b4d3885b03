"""A request to /v1/responses, as the chat that it stands for."""

from collections.abc import Sequence

from engine_bridge.native.api_server.messages import text_of_content
from engine_bridge.native.api_server.schemas import (
    Chat,
    CommonParams,
    Object,
    Responses,
    ToolChoice,
    invalid,
)
from engine_bridge.native.api_server.unsupported import NOT_STORED, OUTPUT_LOGPROBS, Unsupported

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def as_chat(params: Responses) -> Chat:
    text_format = params.text.format
    return Chat(
        **{name: getattr(params, name) for name in CommonParams.__struct_fields__},
        messages=_messages(params),
        max_tokens=params.max_output_tokens,
        response_format=text_format and text_format | {"json_schema": text_format},
        reasoning_effort=params.reasoning.effort,
        chat_template_kwargs=params.chat_template_kwargs,
        tools=[_nested(tool) for tool in params.tools],
        tool_choice=_tool_choice(params.tool_choice),
        parallel_tool_calls=params.parallel_tool_calls,
        logprobs=OUTPUT_LOGPROBS in params.include or params.top_logprobs > 0,
        top_logprobs=params.top_logprobs,
    )


def _nested(tool: object) -> Object:
    """A Responses tool as a chat's, which has the function's keys one level down."""
    keys = tool if isinstance(tool, dict) else {}
    function = {key: keys[key] for key in _FUNCTION_KEYS if keys.get(key) is not None}
    return {"type": keys.get("type"), "function": function}


def _tool_choice(choice: ToolChoice) -> ToolChoice:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_nested(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case dict():
            return _nested(choice)
    return choice


def _messages(params: Responses) -> list[Object]:
    given = params.input
    items: Sequence[Object] = (
        [{"role": "user", "content": given}] if isinstance(given, str) else given
    )
    if not items:
        raise invalid("input", "must not be empty")
    turns: list[Object] = []
    if params.instructions:
        turns.append({"role": "system", "content": [params.instructions]})
    for index, item in enumerate(items):
        turn = _turn(item, f"input[{index}]")
        if turns and _continues(turns[-1], turn):
            for key in turn.keys() - {"role"}:
                turns[-1].setdefault(key, []).extend(turn[key])
        else:
            turns.append(turn)
    for turn in turns:
        if "reasoning" in turn:
            turn["reasoning"] = "\n".join(turn["reasoning"])
    return turns


def _continues(last: Object, turn: Object) -> bool:
    """Whether `turn` belongs to the `last` chat message. A reply's reasoning, text and calls are
    separate items but one message, and most templates take only one system message."""
    if last["role"] != turn["role"]:
        return False
    if turn["role"] == "assistant":
        return "content" not in turn or "content" not in last
    return bool(turn["role"] == "system")


def _turn(item: Object, place: str) -> Object:
    """An item as a message. Its content and reasoning are lists, so that turns can be joined."""
    match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
        case "message":
            if not (role := _ROLES.get(str(item.get("role")))):
                raise invalid(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
            return {"role": role, "content": [_text(item, "content", place)]}
        case "reasoning":
            texts = [_text(item, "content", place)] if item.get("content") else []
            return {"role": "assistant", "reasoning": texts}
        case "function_call":
            if not isinstance(item.get("name"), str):
                raise invalid(f"{place}.name", "must be a string")
            function = {"name": item["name"], "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            output = _text(item, "output", place)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case "item_reference":
            raise Unsupported(place, f"is an item_reference, which is {NOT_STORED}")
        case kind:
            raise Unsupported(place, f"is of type {kind!r:.40}, which is not supported")


def _text(item: Object, key: str, place: str) -> str:
    return text_of_content(item.get(key), f"{place}.{key}")
