"""The trace formats, told apart by their column names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from recipes.load.datasets.columns import column_for, unit_in
from recipes.load.datasets.reading import listed
from recipes.load.datasets.text import plain_name

TEXT_INPUT = "text_input"  # AIPerf's
CHAT_COLUMNS = ("messages", "payload", "body")


@dataclass(frozen=True)
class TraceLayout:
    """The column that holds each field of a request."""

    SESSION_FIELDS: ClassVar = (
        *("cached", "cache_writes", "user", "session", "turn"),
        *("pause", "pause_after", "reply", "context_mode"),
    )

    name: str
    time: str
    unit: str | None  # of a time that is a bare number; None where the values must tell
    prompt: str
    output: str
    max_tokens: str | None = None
    block_ids: str | None = None
    text: str | None = None  # a row may have its prompt's text here, in place of a length
    needs: tuple[str, ...] = ("prompt", "output")  # the fields whose columns must be there
    cached: str | None = None  # the prompt's first tokens, which an earlier request had too
    cache_writes: str | None = None
    user: str | None = None
    session: str | None = None
    turn: str | None = None
    pause: str | None = None  # from the last turn's reply to this turn
    pause_after: str | None = None  # from this turn's reply to the next turn
    reply: str | None = None  # how long the reply took; the rest of the time to the next is a pause
    context_mode: str | None = None
    prompt_is_new: bool = False  # `prompt` leaves out `cached` and `cache_writes`
    later_turns_are_new: bool = False  # `prompt` leaves out the session's turns and their replies

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.time, self.prompt, self.output, self.max_tokens, self.block_ids, self.text

    @property
    def all_columns(self) -> list[str]:
        more = (getattr(self, field) for field in self.SESSION_FIELDS)
        return [column for column in (*self.columns, *more) if column]

    def fits(self, names: Sequence[str]) -> bool:
        return plain_name(self.prompt) in names and plain_name(self.output) in names

    def for_header(self, cells: Sequence[str], stated: Mapping[str, str]) -> Self:
        """The layout with the `stated` columns, and the header's own names for the rest. Raises
        ValueError if a column that it uses is doubled, misspelt or missing."""
        names, layout = [plain_name(cell) for cell in cells], self._named_as(cells, stated)
        known = [plain_name(column) for column in layout.all_columns]
        others = {name: cell for name, cell in zip(names, cells, strict=True) if name not in known}
        for column in filter(None, stated.values()):
            if plain_name(column) not in names:
                raise ValueError(f"columns names {column!r:.40}, but there are {listed(cells)}")
        for column in layout.all_columns:
            found = names.count(plain_name(column))
            if found > 1:
                raise ValueError(f"there are {found} columns named {column}")
            if found or column not in layout.columns:
                continue
            cutoff = 0.88 if column == layout.max_tokens else 0.8  # many names end in `tokens`
            if close := get_close_matches(plain_name(column), others, n=1, cutoff=cutoff):
                raise ValueError(
                    f"unknown column {others[close[0]]!r:.40}; did you mean {column!r}?"
                )
            if field := next((f for f in self.needs if getattr(layout, f) == column), None):
                raise ValueError(
                    f"a trace in the {self.name} format needs the column {column!r}; if another "
                    f'holds that, give columns = {{{field} = "NAME"}}'
                )
        return layout

    def _named_as(self, cells: Sequence[str], stated: Mapping[str, str]) -> Self:
        spelt = {plain_name(cell): cell.strip() for cell in cells}
        found: dict[str, Any] = {}
        if self.name == "plain":
            found = {
                f: spelt.get(plain_name(c := getattr(self, f)), c) for f in ("prompt", "output")
            }
        taken = {plain_name(column) for column in stated.values()}
        free = [cell for cell in cells if plain_name(cell) not in taken]
        if plain_name(self.time) not in spelt and (time := column_for("time", free)):
            found["time"] = time
        if self.name != "stepdeck":
            found |= {
                f: getattr(self, f) or column_for(f, free) for f in ("cached", "user", "session")
            }
            if self.max_tokens and (limit := column_for("max_tokens", free)):
                found["max_tokens"] = limit
        found |= stated
        if found.get("session"):
            found = {f: column_for(f, free) for f in ("turn", "pause", "pause_after")} | found
        for pause in filter(None, map(found.get, ("pause", "pause_after"))):
            if not found.get("session"):
                raise ValueError(f'{pause} needs sessions; give columns = {{session = "NAME"}}')
            if plain_name(pause) != "delay" and not unit_in(pause):
                raise ValueError(f"{pause} has no unit; rename it {pause}_s or {pause}_ms")
        if time := found.get("time"):
            own = self.unit if self.name == "TraceLab" or plain_name(time) == "arrivedat" else None
            found["unit"] = unit_in(time) or (own if own != "dates" else None)
        # Anthropic's and Bedrock's usage counts the cache's tokens apart from the input's.
        prompt, cached = found.get("prompt", self.prompt), found.get("cached") or ""
        if plain_name(prompt).endswith("inputtokens") and "cachereadinput" in plain_name(cached):
            found |= {"prompt_is_new": True, "cache_writes": column_for("cache_writes", free)}
        elif plain_name(prompt) != plain_name(self.prompt):
            found |= {"prompt_is_new": False, "later_turns_are_new": False}
        return replace(self, **found)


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
    context_mode="context_mode",
    later_turns_are_new=True,
)
TRACELAB = TraceLayout(
    "TraceLab",
    "arrival_time",
    "ms",
    "input_len",
    "output_len",
    cached="prefix_len",
    prompt_is_new=True,
)
TRACELAB_ROUNDS = TraceLayout(
    "TraceLab",
    "timing_events",
    "dates",
    "input_tokens_total",
    "output_tokens",
    cached="prefix_tokens",
    reply="reply_ms",
)
WEKA = TraceLayout("WEKA", "t", "s", "in", "out", block_ids="hash_ids", needs=_TIMED)
# The `requests` view, stored or exported.
EXPORT = replace(_PLAIN, name="stepdeck", time="unix_time", needs=_TIMED, user="user")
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
NAMED = {layout.name.lower(): layout for layout in (*reversed(LAYOUTS), EXPORT, TRACELAB)} | {
    name.lower(): replace(MOONCAKE, name=name, unit=unit, later_turns_are_new=unit == "ms")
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
    if "timingevents" in names and TRACELAB_ROUNDS.fits(names):
        return TRACELAB_ROUNDS
    if "prefixlen" in names and TRACELAB.fits(names):
        # Its replay files may call the session `id`.
        return replace(TRACELAB, session=None if "sessionid" in names else "id")
    return next((layout for layout in LAYOUTS if layout.fits(names)), None) or own_layout(names, {})


def own_layout(names: Sequence[str], stated: Mapping[str, str]) -> TraceLayout | None:
    """The layout of a log whose lengths are in `stated` columns, or have telling names."""
    prompt, output = (stated.get(f) or column_for(f, names) for f in ("prompt", "output"))
    if prompt and output and {plain_name(prompt), plain_name(output)} <= set(names):
        return replace(_PLAIN, prompt=prompt, output=output)
    return None


def text_layout(names: Sequence[str], column: str | None = None) -> TraceLayout | None:
    """AIPerf's format, whose rows have real text: in `column`, or else in a usual one."""
    timed = ("text", "prompt", *CHAT_COLUMNS) if {"timestamp", "sessionid"} & set(names) else ()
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
