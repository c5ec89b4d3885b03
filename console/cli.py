"""The `stepdeck` program. It imports only the command that was asked for."""

import errno
import importlib
import io
import keyword
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from console.overview import COMMANDS, overview
from engine_bridge.protocol.errors import BadInput, ExitCode, StepdeckError, unknown
from engine_bridge.support.display import printable
from engine_bridge.support.imports import uncollected_imports

if TYPE_CHECKING:
    import typer

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    _set_output_encoding()
    try:
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        finally:
            sys.stdout.flush()
    except StepdeckError as error:
        print(f"stepdeck: {printable(error, keep_lines=True)}", file=sys.stderr)
        sys.exit(int(error.exit_code))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # the reader left, as `head` does
        _drop_unwritten_output()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO):
            raise
        _drop_unwritten_output()
        what = printable(error.filename or "the output")
        print(f"stepdeck: cannot write {what}: {error.strerror}", file=sys.stderr)
        sys.exit(int(ExitCode.UNAVAILABLE))


def _drop_unwritten_output() -> None:
    """Point stdout at /dev/null, or Python would report the error again as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def application(name: str | None) -> "typer.Typer":
    """The command of that name, or the one that runs when none is named."""
    module_name = (name or "home").replace("-", "_")
    suffix = "_" if keyword.iskeyword(module_name) else ""
    with uncollected_imports():
        import typer

        module = importlib.import_module(f"console.commands.{module_name}{suffix}")
    app: typer.Typer | None = getattr(module, "app", None)
    if app is None:
        app = typer.Typer(add_completion=False)
        app.command()(module.command)
    app.rich_markup_mode = None  # usage errors as plain text, like our own
    return app


def _set_output_encoding() -> None:
    """Files and pipes get UTF-8, which loses nothing. A terminal gets what it can show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="replace")


def _dispatch(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        from engine_bridge.support.version import VERSION

        print(f"stepdeck {VERSION}")
        return
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    if name is not None and name not in COMMANDS:
        raise BadInput(unknown("command", name, COMMANDS))
    if name is None and {"--help", "-h"} & set(arguments):
        print(overview())
        return
    app = application(name)
    from console.arguments import run_command

    run_command(app, name, arguments)
