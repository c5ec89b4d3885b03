"""A trial's problems and a run's notes: typed strings, so code tests the type and JSON has text."""

from enum import StrEnum
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
_WARNING = "Warning: "


class Gate(StrEnum):
    """What a problem is about. docs/metrics.md says when each applies."""

    NO_TRUE_OVERLAP = "no true overlap"
    STARVATION = "starvation"
    FOREIGN_TRAFFIC = "foreign traffic"
    POLICY_CHANGE = "policy change"
    RESTART = "restart"
    TELEMETRY_GAP = "telemetry gap"
    UNEQUAL_LENGTHS = "unequal output lengths"
    NO_RESULT = "no result"
    LOAD_GENERATOR = "load generator"
    SATURATION = "saturation"
    UNCOUNTED_TOKENS = "uncounted tokens"
    LENGTHS = "lengths"
    CHUNKS = "chunks"
    EXTRAPOLATION = "extrapolation"
    UNANSWERED = "unanswered"
    CUT_SHORT = "cut short"


class Problem(str):
    """A failed validity check, as `gate: cause`. For lost requests the gate is their outcome, such
    as `timeout`."""

    gate: str
    cause: str
    invalidates: bool  # known only while the trial is measured; later its `valid` says so

    @classmethod
    def of(cls, gate: str, cause: str, *, invalidates: bool = False) -> "Problem":
        problem = cls(f"{gate}: {cause}")
        problem.gate, problem.cause, problem.invalidates = gate, cause, invalidates
        return problem


class Note(str):
    """Something that the reader of a run should know."""


class WarningNote(Note):
    """A note that bears on the answer, and so stands beside it."""

    @classmethod
    def of(cls, text: str) -> "WarningNote":
        return cls(_WARNING + text)


def as_note(text: str) -> Note:
    return text if isinstance(text, Note) else Note(text)


def to_plain(value: object) -> Any:
    """A result or a part of one, as JSON's types."""
    return msgspec.to_builtins(value, enc_hook=str.__str__)


def from_plain(plain: object, kind: type[T]) -> T:
    return msgspec.convert(plain, kind, dec_hook=_decoded)


def _decoded(kind: type, text: object) -> Problem | Note:
    if not isinstance(text, str):
        raise TypeError(f"Expected `str`, got `{type(text).__name__}`")
    if kind is Problem:
        return Problem.of(*text.partition(": ")[::2])
    return WarningNote(text) if text.startswith(_WARNING) else Note(text)
