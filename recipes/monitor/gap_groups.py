"""The history's longest token gaps, placed on a `State`'s time axis and grouped by prompt."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from engine_bridge.protocol.events import StepEvent
from engine_bridge.support.times import BootTime
from engine_bridge.telemetry.gaps import TokenGap
from engine_bridge.telemetry.launches import as_worked
from engine_bridge.telemetry.percentiles import percentile
from recipes.monitor.remedies import Change, stall_remedy
from recipes.monitor.timeline import Segment, time_on
from storage.db.records import Range
from storage.history import History
from storage.inspect.gaps import longest_gaps

GAPS_READ = 120
_NEARBY_EVENTS = 1000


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


def gap_remedy(history: History, gap: TokenGap) -> Change:
    """The change that might have shortened a stored gap, under the policy of its time."""
    events = history.events
    policy = events.policy_at(gap.boot_id, gap.seq) or {}
    if gap.cause == "retraction" and policy.get("admission") == "estimate":
        return {"admission": "reserve"}
    if gap.cause != "prompt":
        return {}
    nearby = Range(gap.boot_id, max(gap.seq - _NEARBY_EVENTS, 1), gap.launched_seq or gap.seq)
    steps = [as_worked(each) for each in events.scan(nearby) if isinstance(each, StepEvent)]
    stall = next(step for step in reversed(steps) if step.prefill_tokens == gap.prefill_tokens)
    usual = sorted(step.duration_ms for step in steps if step.step_class == "decode")
    prompt = stall.largest_prefill
    turns = events.of_request(gap.boot_id, prompt.request_id) if prompt else []
    usual_ms = percentile(usual, 0.1) if usual else 0.0
    return stall_remedy(stall, usual_ms, turns[0].prompt_tokens if turns else 0, policy)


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
