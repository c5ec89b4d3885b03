"""One request's life as one row for each phase, on a shared time axis."""

from collections.abc import Sequence

from engine_bridge.support.display import milliseconds
from engine_bridge.telemetry.lives import RequestLife, StallStep, TimeSpan
from recipes.reports.document import STATE_COLOURS
from recipes.reports.render.lines import Line, join_cells

_NAME, _SUMMARY = 10, 22


def waterfall(
    request: RequestLife, stalls: Sequence[StallStep], now: float, width: int
) -> list[Line]:
    start = request.first_seen
    length = max((now if request.ended is None else request.ended) - start, 1e-6)
    room = max(width - _NAME - _SUMMARY - 2, 10)
    preempted = request.spans("retracted", now)
    phases = [
        ("queue", STATE_COLOURS["queued"], request.spans("queued", now), ""),
        ("prefill", "prefill", request.chunks, "chunk"),
        ("decode", "decode", request.spans("decode", now), ""),
        ("stalled", "stall", [TimeSpan(stall.start, stall.end) for stall in stalls], "step"),
        ("preempted", STATE_COLOURS["retracted"], preempted, "time"),
    ]
    lines: list[Line] = []
    for name, style, spans, noun in phases:
        cells = [("┈", "faint")] * room
        for index, span in enumerate(spans):
            first = min(max(int((span.start - start) / length * room), 0), room - 1)
            last = min(max(round((span.end - start) / length * room), first + 1), room)
            glyph = "▄" if name == "prefill" and index % 2 else "▆"  # tells the chunks apart
            cells[first:last] = [(glyph, style)] * (last - first)
        total = sum(span.end - span.start for span in spans) * 1000
        count = f"{len(spans)} {noun}{'s' if len(spans) != 1 else ''}" if noun and spans else ""
        summary = milliseconds(total if spans else None).rjust(9)
        lines.append(
            [(name.ljust(_NAME), style), *join_cells(cells), f" {summary}  ", (count, "muted")]
        )
    middle, end = milliseconds(length * 500), milliseconds(length * 1000)
    axis = "0".ljust((room - len(middle)) // 2) + middle
    lines.append([(" " * _NAME + axis + end.rjust(room - len(axis)), "muted")])
    return lines
