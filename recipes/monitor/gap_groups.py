"""The history's longest token gaps, placed on a `State`'s time axis and grouped by prompt."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from engine_bridge.protocol.events import StepEvent
from engine_bridge.support.times import BootTime
from engine_bridge.telemetry.gaps import TokenGap
from engine_bridge.telemetry.launches import as_worked
from engine_bridge.telemetry.limits import Limit
from recipes.monitor.findings import stall_at
from recipes.monitor.remedies import Remedy
from recipes.monitor.state import State
from recipes.monitor.timeline import Segment, time_on
from recipes.monitor.updates import Begin, Page, Skipped
from recipes.monitor.view import LATENCY_WINDOW_S
from storage.db.records import Range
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

    @property
    def middle(self) -> float:
        """The midpoint in time of the step that ended the worst gap."""
        return self.time - self.worst.step_ms / 2000


def gap_groups(
    history: History, segments: Sequence[Segment], window: tuple[float, float] | None
) -> list[GapGroup]:
    """Gap groups, the longest gap first. Plain decode gaps count only if there are no others."""
    gaps = _longest(history, segments, window)
    gaps = [gap for gap in gaps if gap.cause != "decode"] or gaps
    found: dict[Hashable, GapGroup] = {}
    for gap in gaps:
        prompts = [span.request_id for span, _ in gap.by_size]
        by_prompt = gap.cause == "prompt" and prompts
        key = (gap.boot_id, gap.cause, prompts[0] if by_prompt else (gap.seq, *gap.delayed))
        if key in found:
            found[key].count += 1
        else:
            found[key] = GapGroup(key, gap, time_on(segments, gap.boot_id, gap.time), 1)
    return list(found.values())


def gap_remedy(history: History, gap: TokenGap, limits: Collection[Limit] = ()) -> Remedy:
    """The remedy for a stored gap, as the live console would have offered it at the time."""
    events = history.events
    policy = events.policy_at(gap.boot_id, gap.seq) or {}
    if gap.cause == "retraction" and policy.get("admission") == "estimate":
        return Remedy({"admission": "reserve"})
    if gap.cause != "prompt":
        return Remedy({})
    so_far = Range(gap.boot_id, 1, gap.launched_seq or gap.seq)
    after = events.seek_time(so_far, gap.time - LATENCY_WINDOW_S)
    window = Range(gap.boot_id, after + 1, so_far.last_seq)
    if events.thinned_until(window) is not None:
        return Remedy({})  # a remedy is sized by the ordinary steps, which are gone
    recent = list(events.scan(window))
    state = State()
    state.apply(Begin(replace(events.boot(gap.boot_id), policy=policy), 0.0))
    state.apply(Skipped(events.open_requests(so_far, after), {}))
    state.apply(Page(recent))
    steps = (each for each in reversed(recent) if isinstance(each, StepEvent))
    stall = next(step for step in steps if step.prefill_tokens == gap.prefill_tokens)
    found = stall_at(state, as_worked(stall), state.now, None, limits)
    return Remedy(found.remedy, found.note)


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
