"""A client's structured output constraints, and their check in a grammar worker."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, Self

import msgspec

from engine_bridge.native.grammar.jobs import (
    Checked,
    CheckGrammar,
    ForkServerConfig,
    GrammarSource,
    Refused,
    Translation,
)
from engine_bridge.native.grammar.workers import Done, Workers
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.step.request import Grammar

Schema = Mapping[str, Any] | bool

MAX_CHARACTERS = 2**20

_NAMES = {"json_schema": "JSON schema", "choice": "list of choices", "lark": "grammar"}
_checkers = Workers(ForkServerConfig())


class Constraint(GrammarSource, frozen=True):
    @classmethod
    def json_schema(cls, schema: Schema, lenient: bool = False) -> Self:
        if schema is False:
            raise BadInput("the JSON schema is false, which nothing matches")
        text = msgspec.json.encode({} if schema is True else schema).decode()
        return cls("json_schema", text, lenient)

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
        """llguidance's Lark, in which `<[7]>` is the token with that id."""
        return cls("lark", text)


class BadConstraint(BadInput):
    """Its message may quote the constraint, so it is for that client alone."""

    def __init__(self, constraint: Constraint, cause: str, index: int | None = None) -> None:
        name = _NAMES.get(constraint.kind, constraint.kind)
        super().__init__(f"the {name} cannot be used: {cause}")
        self.index = index  # among those checked together, if one of them is to blame


async def translated(*constraints: Constraint) -> list[Translation]:
    """The constraints as validated grammars. The engine core checks what takes the vocabulary."""
    if not (check := _check(constraints)).done():
        await asyncio.wait([asyncio.wrap_future(check)])  # others may share it: never cancel it
    return _translations(constraints, check)


def grammar_of(constraint: Constraint) -> Grammar:
    """One constraint's grammar, for a caller that can block."""
    return Grammar(_translations([constraint], _check((constraint,)))[0].grammar)


@lru_cache(maxsize=32)
def _check(constraints: tuple[Constraint, ...]) -> Future[Done]:
    if (size := sum(len(each.text) for each in constraints)) > MAX_CHARACTERS:
        cause = f"{size} characters are more than the limit of {MAX_CHARACTERS}"
        raise BadConstraint(constraints[0], cause)
    for index, each in enumerate(constraints):
        try:
            each.text.encode()
        except UnicodeError as error:  # a lone surrogate cannot cross the wire
            raise BadConstraint(each, error.args[-1], index) from None
    return _checkers.submit(CheckGrammar(constraints), size)


def _translations(constraints: Sequence[Constraint], check: Future[Done]) -> list[Translation]:
    if error := check.exception():
        _check.cache_clear()
        raise Unavailable(f"no grammar worker started: {error}")
    if isinstance(result := check.result().result, Refused):
        raise BadConstraint(constraints[result.source or 0], result.cause, result.source)
    assert isinstance(result, Checked)
    return result.translations
