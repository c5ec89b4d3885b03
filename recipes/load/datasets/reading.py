"""The format options that a recipe gives for a file, and a summary of how it was parsed."""

from collections.abc import Iterable
from dataclasses import dataclass

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class FormatOptions:
    """A recipe cell's format options for its file. Those that are None are inferred."""

    format: str | None = None
    prompt_column: str | None = None
    time_unit: str | None = None
    block_tokens: int | None = None
    columns: tuple[tuple[str, str], ...] = ()  # a field of a layout, and its column or "" for none


NO_FORMAT_OPTIONS = FormatOptions()


@dataclass(frozen=True)
class Reading:
    """How a file was read, for a run's notes."""

    format: str
    container: str = ""  # such as "a table"; empty where the format says it all
    columns: tuple[str, ...] = ()  # each with its unit, if it has one
    ignored: tuple[str, ...] = ()

    def sentence(self, source: str, rows: str) -> str:
        parts = [f"{source} was read as {self.format}{self.container and f' in {self.container}'}"]
        parts += [f"columns: {', '.join(self.columns)}"] if self.columns else []
        parts += [f"ignored: {listed(self.ignored)}"] if self.ignored else []
        return "; ".join([*parts, rows])


def listed(names: Iterable[str]) -> str:
    shown = [name.strip()[:40] for name in names if name.strip()]
    text = ", ".join(shown[:_NAMES_SHOWN])
    if len(shown) > _NAMES_SHOWN:
        text += f" and {len(shown) - _NAMES_SHOWN} more"
    return text
