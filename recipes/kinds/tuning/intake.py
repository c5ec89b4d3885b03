"""Estimates the delay from a request's arrival at the API server to its reaching the scheduler.

No event marks the second moment. But a request that was admitted at the first chance reached the
scheduler after the previous step was planned and before its own was, which bounds the delay.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean, median_low
from typing import NamedTuple

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import RequestEvent, StepEvent

_LONG_PROMPT = 4096
_FEWEST_REQUESTS = 5


class IntakeSample(NamedTuple):
    prompt_tokens: int
    least_ms: float
    most_ms: float


def intakes(events: Sequence[AnyEvent]) -> Iterator[IntakeSample]:
    steps = {(each.replica, each.step): each for each in events if isinstance(each, StepEvent)}
    arrivals: dict[str, float] = {}
    for event in events:
        if not isinstance(event, RequestEvent):
            continue
        if event.phase == "arrival":
            arrivals[event.request_id] = event.time
        elif event.phase == "admission" and event.request_id in arrivals:
            arrived_at = arrivals.pop(event.request_id)
            earlier = [steps.get((event.replica, event.step - back)) for back in (3, 2, 1)]
            ends = [step.time for step in earlier if step]
            if len(ends) < len(earlier) or (earlier[-1] and earlier[-1].waiting):
                continue
            waited_s = event.time - arrived_at
            # With or without overlap, the last two plans were at most this far apart.
            apart_s = max(later - sooner for sooner, later in pairwise(ends))
            idle = ends[-1] < arrived_at
            least_s = waited_s if idle else waited_s - apart_s
            yield IntakeSample(event.prompt_tokens, least_s * 1000, waited_s * 1000)


def fit_intake(seen: Sequence[IntakeSample]) -> dict[str, float]:
    """The cost model's keys: a line through the usual times of short and of long prompts."""
    short = [each for each in seen if each.prompt_tokens < _LONG_PROMPT]
    long = [each for each in seen if each.prompt_tokens >= _LONG_PROMPT]
    if len(seen) < _FEWEST_REQUESTS:
        return {}
    if min(len(short), len(long)) < _FEWEST_REQUESTS:
        return {"intake_ms": _usual_ms(seen)}
    few, many = (fmean(each.prompt_tokens for each in part) for part in (short, long))
    token_ms = max(0.0, (_usual_ms(long) - _usual_ms(short)) / (many - few))
    return {"intake_ms": _usual_ms(short) - token_ms * few, "intake_token_ms": token_ms}


def _usual_ms(seen: Sequence[IntakeSample]) -> float:
    """The typical delay: the median of all the lower and upper bounds."""
    return max(0.0, median_low(end for each in seen for end in (each.least_ms, each.most_ms)))
