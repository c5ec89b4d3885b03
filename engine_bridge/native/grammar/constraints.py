"""Validates a client's structured output constraint, and converts it to an llguidance grammar."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Self

from llguidance import LLMatcher, LLParserLimits, grammar_from

from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.request import Grammar

Schema = Mapping[str, Any] | bool

MAX_CHARACTERS = 2**18
LIMITS = LLParserLimits(verbose_errors=False)

# A space, or a new line with its indentation. Given more, a small model writes nothing else.
_WHITESPACE = r"(\x20|\x0A[\x20\x09]{0,20})"
_ERROR_CHARACTERS = 500
_NAMES = {"json_schema": "JSON schema", "choice": "list of choices", "lark": "grammar"}
# Threads of their own, so that slow schemas hold up no tokenizing.
_checkers = ThreadPoolExecutor(2, "schemas")


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Literal["json_schema", "regex", "choice", "grammar", "lark"]
    text: str

    @classmethod
    def json_schema(cls, schema: Schema) -> Self:
        return cls("json_schema", _schema_text(schema))

    @classmethod
    def json_object(cls) -> Self:
        return cls.json_schema({"type": "object"})

    @classmethod
    def regex(cls, pattern: str) -> Self:
        return cls("regex", pattern)

    @classmethod
    def choice(cls, choices: Sequence[str]) -> Self:
        if not choices:
            raise BadInput("the list of choices is empty")
        return cls("choice", json.dumps(list(choices), ensure_ascii=False))

    @classmethod
    def grammar(cls, text: str) -> Self:
        """A client's grammar, in GBNF or Lark."""
        return cls("grammar", text)

    @classmethod
    def lark(cls, text: str) -> Self:
        """llguidance's Lark. `<[7]>` is the token with that id, and `lark_json` embeds a schema."""
        return cls("lark", text)

    async def checked(self) -> Grammar:
        """The grammar for `Sampling`. Raises BadInput for a bad or oversized constraint."""
        if (size := len(self.text)) > MAX_CHARACTERS:
            raise BadInput(
                f"the {self._name} has {size} characters, more than the limit of {MAX_CHARACTERS}"
            )
        return await asyncio.get_running_loop().run_in_executor(_checkers, grammar_of, self)

    @property
    def _name(self) -> str:
        return _NAMES.get(self.kind, self.kind)


def lark_json(schema: Schema, lenient: bool = False) -> str:
    """The right-hand side of a Lark rule that matches JSON of this schema. `lenient` passes over
    the keywords that llguidance cannot enforce."""
    return f"%json {_schema_text(schema, lenient)}"


@lru_cache(maxsize=64)
def grammar_of(constraint: Constraint) -> Grammar:
    """A constraint as a validated grammar. This takes up to a second, without the GIL. The engine
    core checks the names of special tokens."""
    try:
        constraint.text.encode()  # a lone surrogate cannot cross the wire
        grammar = grammar_from(constraint.kind, constraint.text)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    except (ValueError, RecursionError) as error:
        failed, messages = True, [str(error)]
    if failed:
        raise BadInput(f"the {constraint._name} cannot be used: {one_line_error(messages[0])}")
    return Grammar(grammar)


def one_line_error(error: str) -> str:
    """One of llguidance's errors, which may quote a whole grammar, as one line."""
    return " ".join(error.partition("<backtrace>")[0][:_ERROR_CHARACTERS].split())


def _schema_text(schema: Schema, lenient: bool = False) -> str:
    if isinstance(schema, bool):
        if not schema:
            raise BadInput("the JSON schema is false, which nothing matches")
        schema = {}
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": lenient}}
    return json.dumps({**schema, **options}, ensure_ascii=False, separators=(",", ":"))
