"""Builds one grammar for a whole reply: its reasoning, response format and tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from engine_bridge.native.api_server.schemas import Generation, Object, StructuredOutputs, invalid
from engine_bridge.native.api_server.tools import Function, Toolset
from engine_bridge.native.api_server.unsupported import Unsupported
from engine_bridge.native.grammar.constraints import (
    MAX_CHARACTERS,
    BadConstraint,
    Constraint,
    translated,
)
from engine_bridge.native.grammar.jobs import Translation
from engine_bridge.native.text.markup import CallFormat
from engine_bridge.native.text.parser import ReplyFormat
from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.request import Grammar


@dataclass(frozen=True, slots=True)
class Format:
    """A constraint on the reply's content, and the request parameter that asked for it."""

    param: str
    constraint: Constraint

    async def translated(self) -> Translation:
        try:
            return (await translated(self.constraint))[0]
        except BadConstraint as error:
            raise invalid(self.param, str(error)) from None


def read_format(params: Generation, name: str) -> Format | None:
    """The format that the request asks for, if any. `name` is the route's response_format."""
    if params.response_format is None and params.structured_outputs is None:
        return None
    found = []
    for param, given, read in (
        (name, params.response_format, _of_response_format),
        ("structured_outputs", params.structured_outputs, _of_structured_outputs),
    ):
        try:
            if given is not None and (constraint := read(given)):  # type: ignore[arg-type]
                found.append(Format(param, constraint))
        except BadInput as error:
            raise invalid(param, str(error)) from None
    if len(found) > 1:
        raise invalid("structured_outputs", f"cannot be given together with {name}")
    return found[0] if found else None


def _of_response_format(given: Object) -> Constraint | None:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)} if schema:  # as llama.cpp takes
            return Constraint.json_schema(schema)
        case {"type": "json_object"} if given.get("schema") not in (None, {}):
            raise BadInput('its "schema" must be an object')
        case {"type": "json_object"}:
            return Constraint.json_object()
        case {"type": "json_schema", "json_schema": {"schema": dict(schema) | bool(schema)}}:
            return Constraint.json_schema(schema)
        case {"type": "json_schema", "schema": dict(schema)}:
            return Constraint.json_schema(schema)
        case {"type": "json_schema"}:
            raise BadInput('a json_schema needs an object as its "schema"')
    raise BadInput('its type must be "text", "json_object" or "json_schema"')


def _of_structured_outputs(given: StructuredOutputs) -> Constraint:
    kinds = given.json, given.json_object or None, given.regex, given.choice, given.grammar
    if sum(kind is not None for kind in kinds) != 1:
        raise BadInput("give exactly one of json, json_object, regex, choice and grammar")
    if given.regex is not None:
        return Constraint.regex(given.regex)
    if given.choice is not None:
        return Constraint.choice(given.choice)
    if given.grammar is not None:
        return Constraint.grammar(given.grammar)
    if isinstance(given.json, str):
        if len(given.json) > MAX_CHARACTERS:
            raise BadInput(f"json is longer than the limit of {MAX_CHARACTERS} characters")
        try:
            return Constraint.json_schema(msgspec.json.decode(given.json, type=Object))
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadInput(f"json is no JSON schema: {error}") from None
    return Constraint.json_object() if given.json is None else Constraint.json_schema(given.json)


async def reply_grammar(
    content: Format | None,
    tools: Toolset | None,
    expected: ReplyFormat | None,
    markers: Mapping[str, int],
) -> Grammar | None:
    """The grammar of the whole reply, if it needs one. `markers` are the single-token markers."""
    if not (content or (tools and tools.constrained)):
        return None
    alone = await content.translated() if content else None
    if not (expected and (tools or expected.reasoning)):
        return Grammar(alone.grammar) if alone else None
    lark = _Lark(markers)
    answers = []
    if tools and expected.calls:
        if content and not (tools.required or expected.calls.opening):
            cause = "cannot be told from this model's calls, which are bare JSON"
            raise Unsupported(content.param, f'{cause}; set tool_choice to "none" or "required"')
        calls = lark.calls(expected.calls, tools, await _argument_rules(tools.functions))
        if tools.required or content:
            answers.append(f"{lark.literal(expected.calls.opening)} {calls}")
        else:
            answers.append(lark.text_or_calls(expected.calls, calls))
    if alone and not (tools and tools.required):
        answers.append(lark.rule("content", alone.rule))
    lark.rule("start", f"{lark.reasoning(expected)} ({' | '.join(answers)})")
    param = content.param if content and not tools else "tools"
    return Grammar((await Format(param, Constraint.lark(lark.text())).translated()).grammar)


async def _argument_rules(functions: Sequence[Function]) -> list[str]:
    """For each function, the right-hand side of the rule for its arguments."""
    schemas = [
        Constraint.json_schema(_arguments_schema(each), lenient=not each.strict)
        for each in functions
    ]
    try:
        return [each.rule for each in await translated(*schemas)]
    except BadConstraint as error:
        place = "" if error.index is None else f"in function {functions[error.index].name!r}, "
        raise invalid("tools", f"{place}{error}") from None


def _arguments_schema(function: Function) -> Object:
    """Arguments are an object, and an empty one if the function lists no parameters."""
    schema = {"type": "object"} | function.parameters
    if schema.get("properties") == {} and not schema.get("required"):
        others = {"patternProperties", "propertyNames", "allOf", "anyOf", "oneOf", "$ref"}
        if others.isdisjoint(schema):
            return {"additionalProperties": False} | schema
    return schema


class _Lark:
    """A builder of llguidance Lark grammars. Methods add rules, and return a reference to them."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._rules = [r"TEXT: /(.|\n)*/"]

    def text(self) -> str:
        return "\n".join(self._rules)

    def rule(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name.partition("[")[0]

    def literal(self, text: str) -> str:
        any_marker = "|".join(map(re.escape, self._markers))
        return " ".join(
            f"<[{self._markers[piece]}]>"
            if piece in self._markers
            else json.dumps(piece, ensure_ascii=False)
            for piece in (re.split(f"({any_marker})", text) if any_marker else [text])
            if piece
        )

    def text_through(self, name: str, marker: str) -> str:
        """A rule that matches any text up to and including the first `marker`."""
        lazy = "" if marker in self._markers else "[lazy]"
        return self.rule(name + lazy, f"TEXT {self.literal(marker)}")

    def reasoning(self, expected: ReplyFormat) -> str:
        if not (marks := expected.reasoning):
            return ""
        rest = self.text_through("reasoning", marks.closing) + r" /\n{1,2}/?"
        return rest if expected.thinking else f"({self.literal(marks.opening)} {rest})?"

    def calls(self, spelling: CallFormat, tools: Toolset, schemas: Sequence[str]) -> str:
        """The rule for tool calls, from just after their opening marker."""
        choices = []
        for index, function in enumerate(tools.functions):
            arguments = self.rule(f"arguments_{index}", schemas[index])
            choices.append(f"{self.literal(function.name + spelling.naming)} {arguments}")
        call = self.rule("call", " | ".join(choices))
        several = tools.parallel and spelling.between
        more = f"({self.literal(spelling.between)} {call})*" if several else ""
        before, after = self.literal(spelling.before), self.literal(spelling.after)
        return self.rule("calls", f"{before} {call} {more} {after}")

    def text_or_calls(self, spelling: CallFormat, calls: str) -> str:
        if spelling.opening:
            return f"TEXT | {self.text_through('preamble', spelling.opening)} {calls}"
        return rf"/[^{{\s](.|\n)*/ | {calls}"
