"""Command-line options that commands share, and those made from the settings' own definitions."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from console.session.settings import FINDING_KEYS, FLEET_KEYS, flag_name
from engine_bridge.protocol.policy import spell
from engine_bridge.protocol.validation import Strict
from engine_bridge.sizing.defaults import GPU_DEFAULTS

Command = Callable[..., None]

RANGE_HELP = "A run's id or `last`, or a part of it: RUN@FROM..TO, such as last@14:00..14:30."
_METAVARS = {"url": "URL", "dns": "HOST:PORT", "pods": "SELECTOR", "pod_port": "PORT"}

RangeArgument = Annotated[str, typer.Argument(metavar="RANGE", help=RANGE_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
ServerFlag = Annotated[
    str | None,
    typer.Option(
        "--server", metavar="NAME", help="Only this server of a fleet.", show_default=False
    ),
]
DbFlag = Annotated[Path | None, typer.Option("--db", help="The history file.", show_default=False)]
UrlFlag = Annotated[
    str | None, typer.Option("--url", help="The engine's address.", show_default=False)
]


def with_flags(
    *models: type[Strict], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Give a command a flag for each field of `models`, or for those in `only`.

    The command declares `flags: dict[str, Any]` and gets there the ones that were given, still as
    text, for `load_settings(**flags)`.
    """
    added = [
        _parameter(model, key)
        for model in models
        for key in model.model_fields
        if only is None or key in only
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {parameter.name: arguments.pop(parameter.name) for parameter in added}
            command(**arguments, flags={k: v for k, v in given.items() if v is not None})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
        gather.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        gather.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
        return gather

    return decorate


def _default_text(key: str, default: object) -> str | bool:
    if key in GPU_DEFAULTS:
        return f"{spell(default)}; on a GPU, {spell(GPU_DEFAULTS[key])}"
    return False if default in (None, (), {}) else spell(default)


def _parameter(model: type[Strict], key: str) -> inspect.Parameter:
    field, name = model.model_fields[key], flag_name(key)
    is_switch = field.annotation is bool
    option = typer.Option(
        f"{name}/--no-{name[2:]}" if is_switch else name,
        help=field.description,
        metavar=None if is_switch else _METAVARS.get(key, "VALUE"),
        show_default=_default_text(key, field.default),
        rich_help_panel="Servers" if key in FLEET_KEYS else model.__name__.removesuffix("Options"),
    )
    annotation: object = Annotated[str | None, option]
    if is_switch:
        annotation = Annotated[bool | None, option]
    elif key in FINDING_KEYS:
        annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
