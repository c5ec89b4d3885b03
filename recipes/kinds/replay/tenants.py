"""A simulated trial's hit rate and TTFT, tenant by tenant."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.percentiles import percentile
from engine_bridge.telemetry.window import Metrics
from recipes.judge.client import ttft_ms
from recipes.judge.observation import Observation
from recipes.kinds.tuning.recorded import Recorded
from recipes.load.workloads.calls import Call
from recipes.results.replay import ReplayedTenant
from recipes.results.runs import DIGITS

MOST_TENANTS = 1000


def tenants_by_tokens(recorded: Recorded) -> list[str | None]:
    """The tenants, the one that had the most tokens computed first."""
    tokens: Counter[str | None] = Counter()
    for place, each in enumerate(recorded.conversations):
        spec = each.turns[0]
        new = (spec.prompt_tokens or 0) - recorded.cached_tokens.get(place, 0)
        tokens[spec.user] += new + (spec.output_tokens or 0)
    return [user for user, _ in tokens.most_common()]


class TenantFigures:
    def __init__(self, recorded: Recorded, observed: Observation) -> None:
        self._tenants = tenants_by_tokens(recorded)
        self._calls = [c for c in observed.calls if c.conversation in recorded.cached_tokens]
        self._cached: dict[str | None, int] = {}
        for event in observed.request_events:
            if event.phase == "admission":
                self._cached.setdefault(event.client_id, event.cached_tokens)

    @property
    def hit_rate(self) -> float | None:
        return self._hit_rate(self._calls)

    def tenants(self) -> list[ReplayedTenant]:
        calls = defaultdict(list)
        for call in self._calls:
            calls[call.spec.user].append(call)
        return [
            ReplayedTenant(
                user=user,
                requests=len(calls[user]),
                hit_rate=self._hit_rate(calls[user]),
                **_ttft(calls[user]),
            )
            for user in self._tenants[:MOST_TENANTS]
        ]

    def beside_largest(self) -> Metrics:
        """The TTFT of all tenants but the one with the most tokens."""
        others = [call for call in self._calls if call.spec.user != self._tenants[0]]
        return {f"others_{name}": value for name, value in _ttft(others).items()}

    def _hit_rate(self, calls: Sequence[Call]) -> float | None:
        admitted = [call for call in calls if call.name in self._cached]
        cached = sum(self._cached[call.name] for call in admitted)
        return ratio(cached, sum(call.prompt_tokens or 0 for call in admitted))


def _ttft(calls: Sequence[Call]) -> Metrics:
    times = sorted(round(ttft_ms(call), DIGITS) for call in calls if call.ending == "completed")
    levels = {"ttft_p50_ms": 0.5, "ttft_p99_ms": 0.99}
    return {name: percentile(times, level) if times else None for name, level in levels.items()}
