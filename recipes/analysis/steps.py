"""What a trial keeps of its steps: their metrics and distributions, and where the time went."""

from collections import defaultdict
from collections.abc import Sequence
from math import fsum

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.launches import as_worked
from engine_bridge.telemetry.steps import Metrics, StepTotals
from recipes.analysis.quantiles import distributions, percentiles
from recipes.results.metrics import STEP_METRICS
from recipes.results.runs import ClassTime, Distribution, StallShape, StepProfile, Trial
from storage.inspect.steps import TimedStep

Steps = Sequence[StepEvent] | Sequence[TimedStep]

_KEPT = {"stall": ("p50", "p99", "max"), "decode_step": ("p50", "p99")}


def injection_window(steps: Sequence[StepEvent], turns: Sequence[RequestEvent]) -> list[StepEvent]:
    """The steps from the first injection to the last one's first token. `turns` are the injected
    requests' events."""
    if not turns:
        return []
    start = min(event.time for event in turns)
    answers: dict[str, float] = {}
    for event in turns:
        if event.phase in ("first_token", "end"):
            answers.setdefault(event.request_id, event.time)
    end = max(answers.values(), default=float("inf"))
    return [step for step in steps if start <= step.started_at < end]


def retime(trial: Trial, steps: Sequence[StepEvent], injected: Sequence[RequestEvent]) -> None:
    """Work out again the step times of a trial that was measured before launches were booked."""
    counted = trial.metrics.get("steps")
    if counted not in (None, len(steps)):
        steps = injection_window(steps, injected)
    if not steps or counted not in (None, len(steps)):
        return  # some of its steps were not stored
    steps = list(map(as_worked, steps))
    kept = step_distributions(steps)
    found = step_metrics(StepTotals.of(steps), kept)
    trial.metrics |= {name: found[name] for name in found if trial.metrics.get(name) is not None}
    trial.distributions |= kept
    trial.profile = trial.profile and step_profile(steps)


def step_distributions(steps: Steps) -> dict[str, Distribution]:
    times = _times_by_class(steps)
    return distributions({"stall": sorted(times["stall"]), "decode_step": sorted(times["decode"])})


def step_metrics(totals: StepTotals, kept: dict[str, Distribution]) -> Metrics:
    """The step metrics. Percentiles come from the `kept` distributions, so that the two agree."""
    found = totals.metrics() if totals.sums.steps else {}
    for name, levels in _KEPT.items():
        found |= percentiles(name, kept, levels)
    return {name: found.get(name) for name in STEP_METRICS}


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
