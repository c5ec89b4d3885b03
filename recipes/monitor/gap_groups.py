"""The history's longest token gaps, placed on the console's time axis and grouped by prompt."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from engine_bridge.telemetry.gaps import TokenGap
from recipes.monitor.timeline import Segment, time_on
from storage.history import History
from storage.inspect.gaps import longest_gaps

GAPS_READ = 120


@dataclass
class GapGroup:
    key: Hashable
    worst: TokenGap
    time: float
    count: int
    names: dict[str, str]  # the client's own id, where it gave one, for each request named

    @property
    def prompt_names(self) -> list[str]:
        return [self.names[span.request_id] for span in self.worst.prompts]


def gap_groups(
    history: History, reels: Sequence[Segment], window: tuple[float, float] | None
) -> list[GapGroup]:
    """The longest first. Plain decode steps are left out, unless there is nothing else."""
    stalls = _longest(history, reels, window)
    stalls = [stall for stall in stalls if stall.cause != "decode"] or stalls
    found: dict[Hashable, GapGroup] = {}
    names: dict[tuple[str, str], str] = {}

    def name_of(boot_id: str, request_id: str) -> str:
        if (boot_id, request_id) not in names:
            turns = history.events.of_request(boot_id, request_id)
            names[boot_id, request_id] = (turns and turns[0].client_id) or request_id
        return names[boot_id, request_id]

    for stall in stalls:
        prompts = [span.request_id for span in stall.prompts]
        by_prompt = stall.cause == "prompt" and prompts
        key = (stall.boot_id, stall.cause, prompts[0] if by_prompt else (stall.seq, *stall.delayed))
        if key in found:
            found[key].count += 1
        else:
            known = {each: name_of(stall.boot_id, each) for each in (*prompts, *stall.delayed)}
            found[key] = GapGroup(key, stall, time_on(reels, stall.boot_id, stall.time), 1, known)
    return list(found.values())


def _longest(
    history: History, reels: Sequence[Segment], window: tuple[float, float] | None
) -> list[TokenGap]:
    if window is None:
        return longest_gaps(history, [reel.span for reel in reels], limit=GAPS_READ)
    stalls = []
    for reel in reels:
        if reel.start <= window[1] and window[0] <= reel.end:
            to_unix = history.events.boot(reel.span.boot_id).started_unix - reel.origin
            since, until = (moment + to_unix for moment in window)
            stalls += longest_gaps(history, [reel.span], since, until, limit=GAPS_READ)
    return sorted(stalls, key=lambda stall: stall.gap_ms, reverse=True)[:GAPS_READ]
