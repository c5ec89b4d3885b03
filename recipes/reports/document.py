"""The description of a report. Every string is plain text, which each renderer escapes."""

from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["plain", "good", "bad", "warn", "dim"]


@dataclass(frozen=True)
class Phrase:
    """A paragraph or a table cell. The text must be clear without the tone's colour."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Bullets:
    items: list[Phrase]


@dataclass(frozen=True)
class Command:
    """A line to copy into a shell."""

    text: str


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True
    spare: bool = False  # dropped first on a narrow screen


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[str | Phrase]]

    def phrases(self) -> list[list[Phrase]]:
        return [[Phrase(c) if isinstance(c, str) else c for c in row] for row in self.rows]


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]
    joined: bool = True
    colour: str = "ink"  # a meaning in render/palette.py
    marker: str = ""  # its character in a text plot; by default the next unused one


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False  # a log scale is used only where the values span enough to need one
    log_y: bool = False
    x_ticks: dict[float, str] = field(default_factory=dict)
    marks: dict[float, str] = field(default_factory=dict)  # vertical lines, by x
    levels: dict[float, str] = field(default_factory=dict)  # horizontal lines, by y
    essential: bool = False  # no table says the same, so text reports draw it too
    rows: int | None = None  # its height in text, where the usual one would be too much


@dataclass(frozen=True)
class Interval:
    label: str
    change: float
    low: float | None
    high: float | None
    tone: Tone


@dataclass(frozen=True)
class IntervalChart:
    title: str
    intervals: list[Interval]


@dataclass(frozen=True)
class StackedBars:
    """Milliseconds by part, one bar to a label."""

    title: str
    parts: list[str]
    bars: dict[str, list[float]]


Chart = Plot | IntervalChart | StackedBars
Block = Phrase | Bullets | Command | Table | Chart

PART_COLOURS = ("decode", "prefill", "stall", "muted")  # of a StackedBars' parts, in order
# A figure or a request's state has the same colour in the console and in every report.
FIGURE_COLOURS = {
    "output": "decode",
    "prompt": "prefill",
    "ttft_median": "ink",
    "ttft_tail": "prefill",
    "itl_median": "decode",
    "itl_tail": "stall",
    "running": "ink",
    "waiting": "pressure",
    "other": "ink",
    **{step_class: step_class for step_class in ("decode", "prefill", "stall")},
}
STATE_COLOURS = {
    "queued": "pressure",
    "prefill": "prefill",
    "decode": "decode",
    **dict.fromkeys(("retracted", "failed", "oom", "rejected"), "failure"),
}


def arm_colour(place: int) -> str:
    """An arm keeps the colour of its place in the run, in every chart."""
    return "arm-" + "abcdef"[place % 6]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]
    detail: bool = False  # folded in Markdown and HTML; in the terminal only when asked for
    supporting: bool = False  # folded in Markdown alone, where a comment must be short


@dataclass(frozen=True)
class Report:
    title: str
    facts: list[str]  # such as the model and the device
    simulated: bool
    sections: list[Section]
    conclusion: list[Block] = field(default_factory=list)  # the answer, which comes first


SIMULATED = "Simulated: these figures come from a cost model, not from hardware."


TONES: dict[str, Tone] = {
    "pass": "good",
    "better": "good",
    "fail": "bad",
    "worse": "bad",
    "invalid": "warn",
    "inconclusive": "warn",
    "same": "dim",
}


def judged(word: str) -> Phrase:
    """A verdict or an outcome in its tone."""
    return Phrase(word, TONES.get(word, "plain"))


def significant_outcome(outcome: str) -> Phrase:
    """The outcome as a phrase if it is `better` or `worse`, and otherwise an empty one."""
    return judged(outcome) if outcome in ("better", "worse") else Phrase("", "dim")
