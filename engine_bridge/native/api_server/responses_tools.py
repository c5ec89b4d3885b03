"""The tools of a /v1/responses request as a chat's, which has no namespaces."""

from collections.abc import Iterator, Sequence

from engine_bridge.native.api_server.schemas import (
    MAX_TOOLS,
    Object,
    Responses,
    ToolChoice,
    invalid,
)
from engine_bridge.native.api_server.unsupported import Unsupported

MAX_ITEMS = 2**14  # they are converted on the event loop, while other clients wait
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


def input_items(params: Responses) -> Sequence[Object]:
    if isinstance(given := params.input, str):
        return [{"role": "user", "content": given}]
    if not given:
        raise invalid("input", "must not be empty")
    if len(given) > MAX_ITEMS:
        raise invalid("input", f"has {len(given)} items, but the limit is {MAX_ITEMS}")
    return given


def flat_name(named: Object) -> object:
    """The name under which the model sees a function or a call, as vLLM spells it."""
    name, namespace = named.get("name"), named.get("namespace")
    return f"{namespace}__{name}" if namespace and isinstance(name, str) else name


def chat_tools(params: Responses) -> list[Object]:
    return [_as_chat_tool(function) for function in _functions(params)]


def namespaced_names(params: Responses) -> dict[str, Object]:
    return {
        str(flat_name(function)): {key: function.get(key) for key in ("name", "namespace")}
        for function in _functions(params)
        if function.get("namespace")
    }


def chat_tool_choice(choice: ToolChoice) -> ToolChoice:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_as_chat_tool(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case dict():
            return _as_chat_tool(choice)
    return choice


def _as_chat_tool(tool: object) -> Object:
    """A Responses tool in the chat format, which nests the function's keys one level down."""
    keys = tool | {"name": flat_name(tool)} if isinstance(tool, dict) else {}
    function = {key: keys[key] for key in _FUNCTION_KEYS if keys.get(key) is not None}
    return {"type": keys.get("type"), "function": function}


def _functions(params: Responses) -> list[Object]:
    """The functions in `tools`, and those that input items add. The latest definition holds."""
    given, added = list(_members(params.tools, "tools")), dict[str, Object]()
    for index, item in enumerate(input_items(params)):
        if item.get("type") == "additional_tools":
            members = _members(item.get("tools"), f"input[{index}].tools")
            added |= {str(flat_name(function)): function for function in members}
    functions = [added.pop(str(flat_name(function)), function) for function in given]
    functions += added.values()
    if len(functions) > MAX_TOOLS:
        raise invalid("tools", f"has {len(functions)} functions, but the limit is {MAX_TOOLS}")
    return functions


def _members(tools: object, place: str, namespace: Object | None = None) -> Iterator[Object]:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise invalid(place, f"must be a list of at most {MAX_TOOLS} tools")
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str()} if not namespace:
                yield from _members(tool.get("tools"), f"{place}[{index}].tools", tool)
            case {"type": "function"} if namespace:
                texts = [
                    str(text) for each in (namespace, tool) if (text := each.get("description"))
                ]
                yield tool | {
                    "namespace": namespace["name"],
                    "description": "\n".join(texts) or None,
                }
            case {"type": "function"}:
                yield tool
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else None
                cause = "only functions and named namespaces of them are supported"
                raise Unsupported(f"{place}[{index}]", f"is of type {kind!r:.40}; {cause}")
