"""What a replay measures beyond a trial's own metrics."""

from collections import Counter

from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.percentiles import percentile
from engine_bridge.telemetry.window import Metrics
from recipes.judge.client import ttft_ms
from recipes.judge.observation import Observation
from recipes.kinds.tuning.recorded import Recorded
from recipes.results.runs import DIGITS


def hit_rate(recorded: Recorded, observed: Observation) -> float | None:
    """As `Recorded.hit_rate` counts it: at each request's first admission."""
    names = {call.name for call in observed.calls if call.conversation in recorded.sent}
    cached = prompts = 0
    for event in observed.request_events:
        if event.phase == "admission" and event.client_id in names:
            names.remove(event.client_id)
            cached, prompts = cached + event.cached_tokens, prompts + event.prompt_tokens
    return ratio(cached, prompts)


def largest_tenant(recorded: Recorded) -> str | None:
    """The tenant that had the most tokens computed."""
    tokens: Counter[str | None] = Counter()
    for place, each in enumerate(recorded.conversations):
        spec = each.turns[0]
        new = (spec.prompt_tokens or 0) - recorded.cached_tokens.get(place, 0)
        tokens[spec.user] += new + (spec.output_tokens or 0)
    return tokens.most_common(1)[0][0]


def others_ttft(recorded: Recorded, observed: Observation) -> Metrics:
    """The TTFT of all tenants but the largest."""
    flood = largest_tenant(recorded)
    others = (c for c in observed.calls if c.spec.user != flood and c.ending == "completed")
    times = sorted(round(ttft_ms(call), DIGITS) for call in others)
    levels = {"others_ttft_p50_ms": 0.5, "others_ttft_p99_ms": 0.99}
    return {name: percentile(times, level) if times else None for name, level in levels.items()}
