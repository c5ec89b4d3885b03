"""Command-line options that commands share, and those made from the settings' own definitions."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from console.session.settings import FINDING_KEYS, FLEET_KEYS, flag_name
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.other_names import VLLM_NAMES
from engine_bridge.protocol.policy import spell
from engine_bridge.protocol.validation import Integer, Strict
from engine_bridge.sizing.defaults import GPU_DEFAULTS
from engine_bridge.support.docstrings import field_docstrings
from engine_bridge.support.times import parse_age

Command = Callable[..., None]

KEYS = ("api_key", "admin_key")
CHANGE_HELP = "New policy values, such as chunk=512. `stepdeck serve --help` explains each key."
RANGE_HELP = "A run's id or `last`, or a part of it: RUN@FROM..TO, such as last@14:00..14:30."
_SECTIONS = {
    "EngineOptions": "Engine, fixed when it starts",
    "Policy": "Policy, which `stepdeck policy set` can switch later",
    "ServerOptions": "API server",
    "ClientOptions": "Recording",
}

RangeArgument = Annotated[str, typer.Argument(metavar="RANGE", help=RANGE_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MinutesFlag = Annotated[
    float | None, typer.Option(help="--duration as a number of minutes.", show_default=False)
]
ServerFlag = Annotated[
    str | None,
    typer.Option(
        "--server", metavar="NAME", help="Only this server of a fleet.", show_default=False
    ),
]
DbFlag = Annotated[
    Path | None,
    typer.Option(
        "--db",
        metavar="FILE",
        help="The history: the SQLite file that holds every run.",
        show_default="~/.local/share/stepdeck/history.db on Linux",
    ),
]
UrlFlag = Annotated[
    str | None, typer.Option("--url", help="A running server's address.", show_default=False)
]


def duration_seconds(duration: str) -> float:
    """--duration's value, in which a bare number is seconds."""
    try:
        return parse_age(duration if duration[-1:].isalpha() else f"{duration}s")
    except BadInput:
        raise BadInput(f"--duration must be like 90, 15m or 2h, not {duration!r}") from None


def duration_minutes(duration: str | None, minutes: float | None) -> float | None:
    if duration is not None and minutes is not None:
        raise BadInput("give --duration or --minutes, not both")
    return minutes if duration is None else duration_seconds(duration) / 60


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


def _help(key: str, description: str) -> str:
    theirs = next((name for name, (ours, _) in VLLM_NAMES.items() if ours == key), None)
    if theirs is None or key in ("max_num_seqs", "kv_cache_memory_bytes"):  # vLLM has these too
        return description
    return f"{description} Nearest in vLLM: {flag_name(theirs)}."


def _metavar(annotation: object) -> str:
    """Its choices, N for a whole number, or else VALUE."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = [kind for kind in get_args(annotation) if kind is not NoneType]
    if is_union:
        return _metavar(kinds[0]) if len(kinds) == 1 else "VALUE"
    if get_origin(annotation) is Literal:
        return "|".join(map(str, kinds))
    return "N" if annotation in (int, Integer) else "VALUE"


def _section(model: type[Strict], key: str) -> str | None:
    if key in FLEET_KEYS:
        return "Which servers, by default the local one"
    return "Keys" if key in KEYS else _SECTIONS.get(model.__name__)


def _parameter(model: type[Strict], key: str) -> inspect.Parameter:
    field, name = model.model_fields[key], flag_name(key)
    is_switch = field.annotation is bool
    option = typer.Option(
        f"{name}/--no-{name[2:]}" if is_switch else name,
        help=_help(key, field_docstrings(model)[key]),
        metavar=None if is_switch else _metavar(field.annotation),
        show_default=_default_text(key, field.default),
        rich_help_panel=_section(model, key),
    )
    annotation: object = Annotated[str | None, option]
    if is_switch:
        annotation = Annotated[bool | None, option]
    elif key in FINDING_KEYS:
        annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
