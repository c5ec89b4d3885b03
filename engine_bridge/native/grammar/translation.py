"""Translates constraints to llguidance's grammars, and validates them. This runs in a worker."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, grammar_from

from engine_bridge.native.grammar.jobs import Checked, GrammarSource, Refused, Translation
from engine_bridge.native.grammar.json_schemas import Node, close_objects, restate

# llguidance's own limits would fail a large schema in mid-reply. A worker's time and memory are
# bounded from outside, so these can be wide.
LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=10_000_000,
    max_lexer_states=1_000_000,
    verbose_errors=False,
)

# A space, or a new line with its indentation. Given more, a small model writes nothing else.
_WHITESPACE = r"(\x20|\x0A[\x20\x09]{0,20})"
_ERROR_CHARACTERS = 500


def translate_all(sources: Sequence[GrammarSource]) -> Checked | Refused:
    translations = []
    for index, source in enumerate(sources):
        try:
            translations.append(_translate(source))
        except (ValueError, RecursionError) as error:
            return Refused(one_line_error(str(error)), index)
    return Checked(translations)


def one_line_error(error: str) -> str:
    """One of llguidance's errors, which may quote a whole grammar, as one line."""
    return " ".join(error.partition("<backtrace>")[0][:_ERROR_CHARACTERS].split())


def _translate(source: GrammarSource) -> Translation:
    if source.kind == "json_schema":
        return _of_schema(json.loads(source.text), source.lenient)
    lark = grammar = _validated(grammar_from(source.kind, source.text))
    if source.kind == "regex":
        lark = json.loads(grammar)["grammars"][0]["lark_grammar"]
    return Translation(grammar, f"%lark {{\n{lark}\n}}")


def _of_schema(schema: Node, lenient: bool) -> Translation:
    restate(schema, _enforceable if lenient else None)
    as_given = _schema_text(schema, lenient)
    if '"oneOf"' in as_given:  # closing could hide that its branches overlap
        _of_schema_text(as_given)
    if close_objects(schema):
        try:
            return _of_schema_text(_schema_text(schema, lenient))
        except ValueError:
            pass  # any error must be about the schema that the client knows
    return _of_schema_text(as_given)


def _enforceable(schema: Node) -> bool:
    try:
        _of_schema_text(_schema_text(schema, lenient=False))
    except ValueError:
        return False
    return True


def _schema_text(schema: Node, lenient: bool) -> str:
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": lenient}}
    return json.dumps(schema | options, ensure_ascii=False, separators=(",", ":"))


def _of_schema_text(text: str) -> Translation:
    return Translation(_validated(grammar_from("json_schema", text)), f"%json {text}")


def _validated(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if failed:
        raise ValueError(messages[0])
    return grammar
