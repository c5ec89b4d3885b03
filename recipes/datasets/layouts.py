"""The trace formats, told apart by their column names."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from recipes.datasets.text import plain_name

SECONDS, MILLISECONDS = 1_000_000, 1_000


@dataclass(frozen=True)
class TraceLayout:
    name: str
    time: str
    unit_us: int | None  # of a time that is a bare number; None where only dates are allowed
    prompt: str
    output: str
    max_tokens: str | None = None
    block_ids: str | None = None
    needs_time: bool = True

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.time, self.prompt, self.output, self.max_tokens, self.block_ids

    def fits(self, names: Sequence[str]) -> bool:
        return plain_name(self.prompt) in names and plain_name(self.output) in names

    def check(self, cells: Sequence[str]) -> None:
        """Raise ValueError if a column that this format uses is doubled, misspelt or missing."""
        names = [plain_name(cell) for cell in cells]
        known = [plain_name(column) for column in self.columns if column]
        others = {name: cell for name, cell in zip(names, cells, strict=True) if name not in known}
        for column in filter(None, self.columns):
            found = names.count(plain_name(column))
            if found > 1:
                raise ValueError(f"there are {found} columns named {column}")
            if found:
                continue
            if close := get_close_matches(plain_name(column), others, n=1, cutoff=0.8):
                raise ValueError(
                    f"unknown column {others[close[0]]!r:.40}; did you mean {column!r}?"
                )
            if column in (self.prompt, self.output) or (column == self.time and self.needs_time):
                raise ValueError(f"a trace in the {self.name} format needs the column {column!r}")


# The `requests` view, stored or exported.
EXPORT = TraceLayout(
    "stepdeck", "unix_time", SECONDS, "prompt_tokens", "output_tokens", "max_tokens"
)
LAYOUTS = (
    TraceLayout("Azure", "TIMESTAMP", None, "ContextTokens", "GeneratedTokens"),
    TraceLayout("BurstGPT", "Timestamp", SECONDS, "Request tokens", "Response tokens"),
    TraceLayout(
        "Vidur", "arrived_at", SECONDS, "num_prefill_tokens", "num_decode_tokens", needs_time=False
    ),
    TraceLayout(
        "Mooncake", "timestamp", MILLISECONDS, "input_length", "output_length", block_ids="hash_ids"
    ),
    TraceLayout(
        "plain",
        "arrived_at",
        SECONDS,
        "prompt_tokens",
        "output_tokens",
        max_tokens="max_tokens",
        needs_time=False,
    ),
)


def find_layout(names: Sequence[str]) -> TraceLayout | None:
    """The format with both of its lengths among these plain names."""
    if plain_name(EXPORT.time) in names and EXPORT.fits(names):
        return EXPORT
    return next((layout for layout in LAYOUTS if layout.fits(names)), None)


def nearest_layout(names: Sequence[str]) -> TraceLayout | None:
    """A format with one of its lengths among these plain names."""
    for layout in LAYOUTS:
        if plain_name(layout.prompt) in names or plain_name(layout.output) in names:
            return layout
    return None


def known_columns() -> str:
    return "; ".join(f"{each.time}, {each.prompt}, {each.output} ({each.name})" for each in LAYOUTS)
