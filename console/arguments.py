"""Reads a command's arguments: other spellings, --help, and mistakes that Typer would let pass."""

import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import typer

from console.session.settings import flag_name
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.other_names import VLLM_NAMES, our_name_for
from engine_bridge.protocol.policy import Policy

_SWITCHES = {key for key, field in Policy.model_fields.items() if field.annotation is bool}
_TRUTH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_START_ENGINES = (None, "serve", "run", "ab", "tune", "capacity")
_VLLM_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-dp": "--data-parallel-size"}
_ONLY_VLLMS = ("-pp", "-dcp", "-pcp", "-dpn", "-dpr", "-dpl", "-dpa", "-dpp", "-dpb", "-ep", "-cc")
_TO_VLLM = "With --vllm, vLLM's own flags go after `--`"
# Empty, these mean "none", which sets a saved value aside.
_MAY_BE_EMPTY = (
    *("--label", "--search", "--slo", "--on-alert"),
    *("--allow-hosts", "--simulate", "--vllm-args"),
)


def run_command(app: typer.Typer, name: str | None, arguments: list[str]) -> None:
    if name in _START_ENGINES:
        arguments = _with_vllm_args(arguments)
    command, program = typer.main.get_command(app), f"stepdeck {name or ''}".strip()
    arguments = _usual_spelling(arguments)
    for context, values, given, rest in _parsed(command, program, arguments):
        needs_subcommand = _subcommands(context.command) and not context.command.callback
        if values.get("help") or (needs_subcommand and not arguments):
            from console.commands.common.help import help_page

            print(help_page(context))
            raise SystemExit(0 if arguments else BadInput.exit_code)
        _refuse_dropped_values(values, given, arguments)
        if name == "serve" and rest and rest[0] == arguments[0]:
            raise BadInput(f"`serve` takes no argument; name the model with --model {rest[0]}")
    command(arguments, prog_name=program)


def _subcommands(command: Any) -> dict[str, Any]:
    return getattr(command, "commands", {})


def _parsed(
    command: Any, name: str, arguments: list[str], parent: Any = None
) -> Iterator[tuple[Any, dict[str, Any], list[Any], list[str]]]:
    """For the command and then its subcommand: its context, values, options and other words."""
    context = command.context_class(
        command, parent, name, resilient_parsing=True, help_option_names=["--help", "-h"]
    )
    values, rest, given = command.make_parser(context).parse_args(list(arguments))
    yield context, values, given, rest
    if rest and (subcommand := _subcommands(command).get(rest[0])):
        yield from _parsed(subcommand, rest[0], rest[1:], context)


def _refuse_dropped_values(values: dict[str, Any], given: list[Any], arguments: list[str]) -> None:
    """Refuse an option that is given twice, of which the parser would keep the last, or that is
    empty, as from an unset shell variable, which a command would take for not given."""
    for option, times in Counter(given).items():
        flag = max(option.opts, key=len)
        value: Any = values.get(option.name)
        if not flag.startswith("-"):
            continue
        if times > 1 and option.secondary_opts:
            raise BadInput(f"give {flag} or {option.secondary_opts[0]}, and only once")
        if times > 1 and not (option.multiple or option.is_flag):
            why = _one_server(arguments) if flag == "--url" else "it takes one value"
            raise BadInput(f"{flag} is given {times} times, but {why}")
        if "" in (value if option.multiple else [value]) and flag not in _MAY_BE_EMPTY:
            raise BadInput(f"{flag} is empty; give it a value, or leave it out")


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
    usual: list[str] = []
    while arguments and arguments[0] != "--":
        word = arguments.pop(0)
        flag, equals, value = word.partition("=")
        if usual[-1:] != ["--vllm-args"]:
            if flag in _ONLY_VLLMS:
                raise BadInput(f"{flag} is vLLM's flag, and we have none like it. {_TO_VLLM}")
            flag = _VLLM_SHORT_FLAGS.get(flag, flag)
        key = flag[2:].replace("-", "_")
        if not flag.startswith("--") or not key.isidentifier() or usual[-1:] == ["--vllm-args"]:
            usual.append(word)
            continue
        _refuse_other_name(key.removeprefix("no_"))
        if key in _SWITCHES and not equals and arguments and arguments[0].lower() in _TRUTH:
            value = arguments.pop(0)
        if key in _SWITCHES and value.lower() in _TRUTH:
            key, equals, value = key if _TRUTH[value.lower()] else f"no_{key}", "", ""
        usual.append(f"--{key.replace('_', '-')}{equals}{value}")
    return usual + arguments


def _refuse_other_name(key: str) -> None:
    if answer := our_name_for(key, flag_name):
        to_vllm = f". {_TO_VLLM}" if key in VLLM_NAMES else ""
        raise BadInput(answer + to_vllm)
