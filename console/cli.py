"""The `stepdeck` program. It imports only the command that was asked for."""

import errno
import importlib
import io
import keyword
import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import typer

from engine_bridge.protocol.errors import BadInput, ExitCode, StepdeckError, unknown
from engine_bridge.protocol.policy import RETIRED, Policy
from engine_bridge.support.display import printable
from engine_bridge.support.imports import uncollected_imports

COMMANDS = {
    "serve": "Run the engine alone",
    "attach": "Open the console on a running engine",
    "record": "Record a running engine, with no screen",
    "policy": "Show or switch the engine's policy",
    "run": "Run a recipe",
    "recipes": "List the bundled recipes",
    "ab": "Test a change against the current policy",
    "runs": "List the stored runs",
    "servers": "Load, latency and policy of each server of a recording",
    "show": "Report on a run, or a range of one",
    "compare": "Compare two runs or ranges, or before and after a switch",
    "replay": "Replay a run in the console",
    "stalls": "The longest token gaps, and what filled each",
    "request": "One request's whole wait, and what it waited behind",
    "clients": "Who causes stalls, and who suffers them",
    "cache": "Why the prefix cache missed, and what another pool would hit",
    "findings": "What was wrong, and when",
    "query": "Read the history with SQL",
    "export": "Write a run as data or as a report",
    "import": "Read vLLM's iteration log as a run",
    "prune": "Delete old runs",
    "plan-memory": "What a model needs, and how many requests fit",
    "calibrate": "Fit a cost model to a run's steps",
    "tune": "Search for the best policy, then prove it",
    "capacity": "The highest rate within your limits, and the replicas needed",
    "doctor": "What this install can do",
}

_SWITCHES = {key for key, field in Policy.model_fields.items() if field.annotation is bool}
_TRUTH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_START_ENGINES = (None, "serve", "run", "ab", "tune", "capacity")
_INTERRUPTED = 130
# Empty, these mean "none", which sets a saved value aside.
_MAY_BE_EMPTY = (
    *("--label", "--search", "--slo", "--on-alert"),
    *("--allow-hosts", "--simulate", "--vllm-args"),
)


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


def application(name: str | None) -> typer.Typer:
    """The command of that name, or the one that runs when none is named."""
    module_name = (name or "home").replace("-", "_")
    suffix = "_" if keyword.iskeyword(module_name) else ""
    with uncollected_imports():
        module = importlib.import_module(f"console.commands.{module_name}{suffix}")
    app: typer.Typer | None = getattr(module, "app", None)
    if app is None:
        app = typer.Typer(add_completion=False)
        app.command(context_settings={"help_option_names": ["--help", "-h"]})(module.command)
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
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    if name is not None and name not in COMMANDS:
        raise BadInput(unknown("command", name, COMMANDS))
    if name in _START_ENGINES:
        arguments = _with_vllm_args(arguments)
    if name is None and {"--help", "-h"} & set(arguments):
        listing = "".join(f"  {command:<13}{job}\n" for command, job in COMMANDS.items())
        print(f"Commands, each with its own --help:\n{listing}\nWith no command:")
    command, arguments = typer.main.get_command(application(name)), _usual_spelling(arguments)
    _refuse_dropped_values(command, arguments)
    command(arguments, prog_name=f"stepdeck {name or ''}".strip())


def _refuse_dropped_values(command: Any, arguments: list[str]) -> None:
    """Refuse an option that is given twice, of which the parser would keep the last, or that is
    empty, as from an unset shell variable, which a command would take for not given."""
    context = command.context_class(command, resilient_parsing=True)
    values, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, times in Counter(given).items():
        flag, value = max(option.opts, key=len), values.get(option.name)
        if not flag.startswith("-"):
            continue
        if times > 1 and option.secondary_opts:
            raise BadInput(f"give {flag} or {option.secondary_opts[0]}, and only once")
        if times > 1 and not (option.multiple or option.is_flag):
            why = _one_server(arguments) if flag == "--url" else "it takes one value"
            raise BadInput(f"{flag} is given {times} times, but {why}")
        if "" in (value if option.multiple else [value]) and flag not in _MAY_BE_EMPTY:
            raise BadInput(f"{flag} is empty; give it a value, or leave it out")
    if rest and (subcommand := getattr(command, "commands", {}).get(rest[0])):
        _refuse_dropped_values(subcommand, rest[1:])


def _one_server(arguments: list[str]) -> str:
    from engine_bridge.protocol.boot import without_secrets

    urls = [
        without_secrets(word.partition("=")[2] or following)
        for word, following in pairwise([*arguments, ""])
        if word.partition("=")[0] == "--url"
    ]
    return f"this command works on one server, not on {', '.join(urls)}; give one --url"


def _with_vllm_args(arguments: list[str]) -> list[str]:
    """Flags after `--` are vLLM's. Any other word there is an argument of ours, as ever."""
    place = arguments.index("--") if "--" in arguments else len(arguments)
    ours, theirs = arguments[:place], arguments[place + 1 :]
    if not (theirs and theirs[0].startswith("-")):
        return arguments
    if any(word.replace("_", "-").startswith("--vllm-args") for word in ours):
        raise BadInput("give vLLM's flags after `--` or in --vllm-args, not both")
    return [*ours, f"--vllm-args={shlex.join(theirs)}"]


def _usual_spelling(arguments: list[str]) -> list[str]:
    """Normalize flags that are written like policy keys: `--max_num_seqs 8`, `--overlap off`."""
    usual = []
    while arguments and arguments[0] != "--":
        word = arguments.pop(0)
        flag, equals, value = word.partition("=")
        key = flag[2:].replace("-", "_")
        if not flag.startswith("--") or not key.isidentifier():
            usual.append(word)
            continue
        if key in RETIRED:
            raise BadInput(f"{flag}: {Policy.refusal(key)}")
        if key in _SWITCHES and not equals and arguments and arguments[0].lower() in _TRUTH:
            value = arguments.pop(0)
        if key in _SWITCHES and value.lower() in _TRUTH:
            key, equals, value = key if _TRUTH[value.lower()] else f"no_{key}", "", ""
        usual.append(f"--{key.replace('_', '-')}{equals}{value}")
    return usual + arguments
