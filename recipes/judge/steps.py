"""Step profiles: the time of a range of steps, by step class and by the shape of stalls."""

from collections import defaultdict
from collections.abc import Sequence
from math import fsum

from engine_bridge.protocol.events import RequestEvent, StepEvent
from recipes.results.runs import ClassTime, StallShape, StepProfile
from storage.inspect.steps import TimedStep

Steps = Sequence[StepEvent] | Sequence[TimedStep]


def injection_window(
    steps: Sequence[StepEvent], injected: Sequence[RequestEvent]
) -> list[StepEvent]:
    """The steps from the first injection to the last one's first token. `injected` are the injected
    requests' events."""
    if not injected:
        return []
    start = min(event.time for event in injected)
    answers: dict[str, float] = {}
    for event in injected:
        if event.phase in ("first_token", "end"):
            answers.setdefault(event.request_id, event.time)
    end = max(answers.values(), default=float("inf"))
    return [step for step in steps if start <= step.started_at < end]


def step_profile(steps: Steps) -> StepProfile | None:
    if not steps:
        return None
    by_class = _times_by_class(steps)
    by_shape: dict[tuple[int, int], list[float]] = defaultdict(list)
    for step in steps:
        if step.prefill_tokens and step.step_class == "stall":
            size = 1 << (step.prefill_tokens - 1).bit_length()
            by_shape[size, step.prefill_reqs].append(step.duration_ms)
    decode, prefill, stall = (
        ClassTime(len(by_class[kind]), fsum(by_class[kind]))
        for kind in ("decode", "prefill", "stall")
    )
    began = min(step.started_at for step in steps)
    return StepProfile(
        wall_ms=max(s.started_at * 1000 + s.duration_ms for s in steps) - began * 1000,
        replicas=len({step.replica for step in steps}),
        decode=decode,
        prefill=prefill,
        stall=stall,
        stalls=[
            StallShape(
                prompt_tokens=size,
                prompts=prompts,
                steps=len(ms),
                total_ms=fsum(ms),
                max_ms=max(ms),
            )
            for (size, prompts), ms in sorted(by_shape.items())
        ],
    )


def _times_by_class(steps: Steps) -> dict[str, list[float]]:
    times: dict[str, list[float]] = defaultdict(list)
    for step in steps:
        times[step.step_class if step.prefill_tokens else "decode"].append(step.duration_ms)
    return times
