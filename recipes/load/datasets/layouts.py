"""The trace formats, told apart by their column names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Self

from recipes.load.datasets.text import plain_name

TEXT_INPUT, DELAY, SESSION = "text_input", "delay", "session_id"  # AIPerf's

_OTHER_TIME = re.compile(
    r"(?:timestamp(?:start)?(?:unix)?|arrivedat|arrivaltime|relativetimestamp|createdat|time|ts)"
    r"(?P<unit>s|secs?|seconds|ms|milliseconds|us|ns)?"
)


@dataclass(frozen=True)
class TraceLayout:
    name: str
    time: str
    unit: str | None  # of a time that is a bare number; None where the values must tell
    prompt: str
    output: str
    max_tokens: str | None = None
    block_ids: str | None = None
    text: str | None = None  # a row may have its prompt's text here, in place of a length
    needs: tuple[str, ...] = ("prompt", "output")  # the fields whose columns must be there

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.time, self.prompt, self.output, self.max_tokens, self.block_ids, self.text

    def fits(self, names: Sequence[str]) -> bool:
        return plain_name(self.prompt) in names and plain_name(self.output) in names

    def for_header(self, cells: Sequence[str]) -> Self:
        """The layout with the header's own name for the time. Raises ValueError if a column that
        it uses is doubled, misspelt or missing."""
        names, layout = [plain_name(cell) for cell in cells], self
        if plain_name(self.time) not in names:
            for name, cell in zip(names, cells, strict=True):
                if layout is self and (other := _OTHER_TIME.fullmatch(name)):
                    layout = replace(self, time=cell.strip(), unit=other["unit"])
        known = [plain_name(column) for column in layout.columns if column]
        others = {name: cell for name, cell in zip(names, cells, strict=True) if name not in known}
        for column in filter(None, layout.columns):
            found = names.count(plain_name(column))
            if found > 1:
                raise ValueError(f"there are {found} columns named {column}")
            if found:
                continue
            if close := get_close_matches(plain_name(column), others, n=1, cutoff=0.8):
                raise ValueError(
                    f"unknown column {others[close[0]]!r:.40}; did you mean {column!r}?"
                )
            if column in (getattr(layout, field) for field in self.needs):
                raise ValueError(f"a trace in the {self.name} format needs the column {column!r}")
        return layout


_TIMED = ("time", "prompt", "output")
_PLAIN = TraceLayout("plain", "arrived_at", "s", "prompt_tokens", "output_tokens", "max_tokens")
# Four tools use these columns, and disagree on the unit.
MOONCAKE = TraceLayout(
    "Mooncake",
    "timestamp",
    None,
    "input_length",
    "output_length",
    block_ids="hash_ids",
    text=TEXT_INPUT,
    needs=(),
)
WEKA = TraceLayout("WEKA", "t", "s", "in", "out", block_ids="hash_ids", needs=_TIMED)
# The `requests` view, stored or exported.
EXPORT = replace(_PLAIN, name="stepdeck", time="unix_time", needs=_TIMED)
LAYOUTS = (
    TraceLayout("Azure", "TIMESTAMP", "dates", "ContextTokens", "GeneratedTokens", needs=_TIMED),
    TraceLayout("BurstGPT", "Timestamp", "s", "Request tokens", "Response tokens", needs=_TIMED),
    TraceLayout("Vidur", "arrived_at", "s", "num_prefill_tokens", "num_decode_tokens"),
    MOONCAKE,
    _PLAIN,
    replace(_PLAIN, output="completion_tokens"),
    replace(_PLAIN, prompt="input_tokens"),
    replace(_PLAIN, prompt="prompt_tokens_count", output="output_tokens_count"),
    WEKA,
)
# What `format` may name, besides a container.
NAMED = {layout.name.lower(): layout for layout in (*reversed(LAYOUTS), EXPORT)} | {
    name.lower(): replace(MOONCAKE, name=name, unit=unit)
    for name, unit in (
        *(("Mooncake", "ms"), ("AIPerf", "ms")),
        *(("GuideLLM", "s"), ("Bailian", "s"), ("vLLM", "s")),
    )
}


def find_layout(names: Sequence[str]) -> TraceLayout | None:
    """The format with both of its lengths among these plain names."""
    if plain_name(EXPORT.time) in names and EXPORT.fits(names):
        return EXPORT
    if "parentchatid" in names and MOONCAKE.fits(names):
        return NAMED["bailian"]
    return next((layout for layout in LAYOUTS if layout.fits(names)), None)


def text_layout(names: Sequence[str], column: str | None = None) -> TraceLayout | None:
    """AIPerf's format, whose rows have real text: in `column`, or else in a usual one."""
    timed = ("text", "prompt") if plain_name(MOONCAKE.time) in names else ()
    for name in [column] if column else (TEXT_INPUT, *timed):
        if plain_name(name) in names:
            return replace(NAMED["aiperf"], text=name)
    return None


def nearest_layout(names: Sequence[str]) -> TraceLayout | None:
    """A format with one of its lengths among these plain names."""
    for layout in LAYOUTS[:-1]:  # WEKA's names are too common to hint at anything
        if plain_name(layout.prompt) in names or plain_name(layout.output) in names:
            return layout
    return None


def known_columns() -> str:
    first = {layout.name: layout for layout in reversed(LAYOUTS)}
    return "; ".join(f"{e.time}, {e.prompt}, {e.output} ({name})" for name, e in first.items())
