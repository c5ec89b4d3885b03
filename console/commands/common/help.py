"""A command's --help, as plain text. Typer's own tables cut long flags short at 80 columns."""

import inspect
import re
import shutil
import textwrap
from collections import defaultdict
from typing import Any

_TEXT_COLUMN = 26
_WIDEST = 100
# What stands for a flag's value, the same on every command.
_PLACEHOLDERS = {
    "N": ("limit", "repeats", "candidates", "request_tokens"),
    "KEY": ("api_key", "admin_key", "hash_key", "cluster_key"),
    "PORT": ("port", "link_port", "pod_port"),
    "SECONDS": ("timeout", "client_timeout", "step_timeout", "shutdown_timeout"),
    "DURATION": ("duration", "keep_steps", "older_than"),
    "TIME": ("since", "until"),
    "NAME": ("served_model_name", "namespace", "tenant_header"),
    "SIZE": ("kv_cache_memory_bytes", "max_body_bytes", "memory"),
    "TEXT": ("label", "search"),
    "URL": ("url",),
    "HOST": ("host",),
    "HOST:PORT": ("dns",),
    "SELECTOR": ("pods",),
    "MODEL": ("model",),
    "GPU|COST": ("simulate",),
    "PATH": ("vllm",),
    "FLAGS": ("vllm_args",),
    "LIMITS": ("slo",),
    "COMMAND": ("on_alert",),
    "DAYS": ("retention_days",),
    "FILE": ("output",),
}


def help_page(context: Any) -> str:
    """`context` is that of the command, or of its subcommand."""
    command = context.command
    width = max(60, min(shutil.get_terminal_size().columns, _WIDEST)) - 1
    subcommands = getattr(command, "commands", {})
    usage = ["Usage:", context.command_path]
    if subcommands:
        usage.append("[COMMAND]" if command.invoke_without_command else "COMMAND")
    sections: dict[str, list[str]] = defaultdict(list)
    for name, subcommand in subcommands.items():
        sections["Commands"] += _entry(name, _paragraphs(subcommand.help)[0], width)
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            name = (parameter.metavar or parameter.name.upper()).strip("[]")
            usage.append(name if parameter.required else f"[{name}]")
            sections["Arguments"] += _entry(name, _explanation(parameter), width)
        elif not parameter.hidden:
            entry = _entry(_spelling(parameter), _explanation(parameter), width)
            sections[parameter.rich_help_panel or "Flags"] += entry
    parts = [[" ".join([*usage, "[FLAGS]"])]]
    parts += [_wrapped(paragraph, width) for paragraph in _paragraphs(command.help)]
    parts += [[f"{title}:", *lines] for title, lines in sections.items()]
    return "\n\n".join("\n".join(lines) for lines in parts)


def _paragraphs(text: str) -> list[str]:
    return inspect.cleandoc(text).split("\n\n")


def _spelling(option: Any) -> str:
    names = ", ".join(sorted(option.opts + option.secondary_opts, key=len))
    if option.is_flag:
        return names
    shared = next((word for word, keys in _PLACEHOLDERS.items() if option.name in keys), None)
    return f"{names} {shared or option.metavar or option.name.upper()}"


def _explanation(parameter: Any) -> str:
    default = parameter.show_default
    if default is True:
        is_plain = parameter.default in (None, False, (), "")
        default = None if is_plain else parameter.default
    return f"{parameter.help} Default: {default}." if default else str(parameter.help)


def _entry(name: str, text: str, width: int) -> list[str]:
    """The name is never wrapped: one too long for its column has a line to itself."""
    head = f"  {name}  "
    lines = [" " * _TEXT_COLUMN + line for line in _wrapped(text, width - _TEXT_COLUMN)]
    if len(head) > _TEXT_COLUMN:
        return [head.rstrip(), *lines]
    return [head + lines[0][len(head) :], *lines[1:]]


def _wrapped(text: str, width: int) -> list[str]:
    text = re.sub(r"\s+", " ", text)
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
