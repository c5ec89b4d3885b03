"""A checkpoint's chat template, rendered as transformers renders it, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine_bridge.checkpoint.vocabulary import named_tokens, optional_object, read_settings
from engine_bridge.native.text.tokenizer import Message
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import read_utf8


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sources(folder: Path, config: Mapping[str, Any]) -> tuple[str, str]:
    """The usual template, and the one for chats with tools, which is nearly always the same."""
    if (path := folder / "chat_template.jinja").exists():
        return (text := read_utf8(path)), text
    source = config.get("chat_template") or optional_object(folder / "chat_template.json").get(
        "chat_template"
    )
    named = {}
    if isinstance(source, list):
        named = {entry["name"]: entry["template"] for entry in source}
        source = named.get("default")
    if not isinstance(source, str):
        raise BadInput("this model has no chat template; use /v1/completions")
    return source, named.get("tool_use", source)


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder)
        self._special_tokens = named_tokens(settings)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self.source, with_tools = _sources(folder, settings)
        try:
            tree = sandbox.parse(self.source)
            self.variables = {name.name for name in tree.find_all(Name)}
            self._usual = self._with_tools = sandbox.from_string(tree)
            if with_tools != self.source:
                self._with_tools = sandbox.from_string(with_tools)
        except jinja2.TemplateError as error:
            raise BadInput(f"this model's chat template cannot be read: {error}") from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        template = self._with_tools if variables.get("tools") else self._usual
        try:
            return template.render(
                {**self._special_tokens, **defaults, **variables, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadInput(f"the model's chat template refused these messages: {error}") from None
