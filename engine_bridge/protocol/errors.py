"""Errors meant for a person: one message that names the cause and the fix, and an exit code."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    UNAVAILABLE = 4


class StepdeckError(Exception):
    """Shown as its message alone, never as a traceback."""

    exit_code = ExitCode.BAD_INPUT


class BadInput(StepdeckError):
    """A flag, setting, file or request that cannot be used as given."""


class Unavailable(StepdeckError):
    """The engine or the history cannot be reached now."""

    exit_code = ExitCode.UNAVAILABLE


class Busy(Unavailable):
    """The engine refused a switch because it has work, or because the policy changed meanwhile."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones, with the likeliest one."""
    name, choices = name[:200], sorted(known)
    if close := get_close_matches(name.lower().replace("-", "_"), choices, n=1):
        return f"unknown {what} {name!r}; did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}; choose from {', '.join(choices)}"
