"""The history's longest token gaps, placed on a `State`'s time axis and grouped by prompt."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from engine_bridge.support.times import BootTime
from engine_bridge.telemetry.gaps import TokenGap
from recipes.monitor.timeline import Segment, time_on
from storage.history import History
from storage.inspect.gaps import longest_gaps

GAPS_READ = 120


@dataclass
class GapGroup:
    """The long token gaps that one prompt caused, or one gap with another cause."""

    key: Hashable
    worst: TokenGap
    time: float  # when the worst gap ended
    count: int
    names: dict[str, str]  # the client's own id, where it gave one, for each request named

    @property
    def prompt_names(self) -> list[str]:
        return [self.names[span.request_id] for span in self.worst.prompts]


def gap_groups(
    history: History, segments: Sequence[Segment], window: tuple[float, float] | None
) -> list[GapGroup]:
    """Groups by their longest gap. Plain decode steps are left out, unless there is no other."""
    gaps = _longest(history, segments, window)
    gaps = [gap for gap in gaps if gap.cause != "decode"] or gaps
    found: dict[Hashable, GapGroup] = {}
    names: dict[tuple[str, str], str] = {}

    def name_of(boot_id: str, request_id: str) -> str:
        if (boot_id, request_id) not in names:
            turns = history.events.of_request(boot_id, request_id)
            names[boot_id, request_id] = (turns and turns[0].client_id) or request_id
        return names[boot_id, request_id]

    for gap in gaps:
        prompts = [span.request_id for span in gap.prompts]
        by_prompt = gap.cause == "prompt" and prompts
        key = (gap.boot_id, gap.cause, prompts[0] if by_prompt else (gap.seq, *gap.delayed))
        if key in found:
            found[key].count += 1
        else:
            known = {each: name_of(gap.boot_id, each) for each in (*prompts, *gap.delayed)}
            found[key] = GapGroup(key, gap, time_on(segments, gap.boot_id, gap.time), 1, known)
    return list(found.values())


def _longest(
    history: History, segments: Sequence[Segment], window: tuple[float, float] | None
) -> list[TokenGap]:
    if window is None:
        return longest_gaps(history, [segment.span for segment in segments], limit=GAPS_READ)
    gaps = []
    for segment in segments:
        if segment.start <= window[1] and window[0] <= segment.end:
            since, until = (BootTime(moment - segment.origin) for moment in window)
            gaps += longest_gaps(history, [segment.span], since, until, limit=GAPS_READ)
    return sorted(gaps, key=lambda gap: gap.gap_ms, reverse=True)[:GAPS_READ]
