"""A request's tools, and which of them the model may or must call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine_bridge.native.api_server.schemas import Chat, Object, invalid
from engine_bridge.native.api_server.unsupported import Unsupported

_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class Function(NamedTuple):
    name: str
    parameters: Object
    strict: bool


@dataclass(frozen=True, slots=True)
class Toolset:
    functions: Sequence[Function]  # those that may be called
    required: bool = False
    named: bool = False  # tool_choice names the one to call
    parallel: bool = True
    constrained: bool = False  # a grammar holds the calls to their schemas


def read_functions(tools: Sequence[Object]) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tools[{index}]")
        if functions.setdefault(function.name, function) is not function:
            raise invalid(f"tools[{index}]", f"there is another tool called {function.name!r}")
    return functions


def read_toolset(params: Chat, simulated: bool) -> Toolset | None:
    """The tools that the reply may call. None if it can have no calls."""
    functions, choice = read_functions(params.tools), params.tool_choice
    allowed, named = list(functions.values()), False
    match choice:
        case {"type": "function"}:
            allowed, choice, named = [_chosen(choice, functions)], "required", True
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)},
        }:
            allowed, choice = [_chosen(each, functions) for each in listed], mode
        case dict():
            cause = 'must be "none", "auto", "required", a function or a list of allowed tools'
            raise invalid("tool_choice", cause)
    if choice == "required" and not allowed:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    if choice == "none" or not allowed:
        return None
    exact = len(allowed) < len(functions) or any(function.strict for function in allowed)
    return Toolset(
        list({function.name: function for function in allowed}.values()),
        required=choice == "required",
        named=named,
        parallel=params.parallel_tool_calls and not named,
        constrained=choice == "required" or (exact and not simulated),  # a simulator never calls
    )


def _function(tool: Object, place: str) -> Function:
    if (kind := tool.get("type", "function")) != "function":
        raise Unsupported(place, f"is of type {kind!r:.40}; only functions are supported")
    if not isinstance(function := tool.get("function"), dict):
        raise invalid(place, 'must have an object as its "function"')
    name, parameters = function.get("name"), function.get("parameters")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise invalid(place, "its name must be 1 to 128 letters, digits, or any of _ - . : /")
    if not isinstance(parameters, dict | None):
        raise invalid(place, "its parameters must be a JSON schema")
    return Function(name, parameters or _NO_PARAMETERS, function.get("strict") is True)


def _chosen(choice: object, functions: dict[str, Function]) -> Function:
    match choice:
        case {"function": {"name": str(name)}} if name in functions:
            return functions[name]
        case {"function": {"name": str(name)}}:
            raise invalid("tool_choice", f"names {name!r:.80}, which is not among the tools")
    raise invalid("tool_choice", "must give a function's name")
