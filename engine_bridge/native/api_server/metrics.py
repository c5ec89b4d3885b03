"""`/metrics`, computed from telemetry events. vLLM's metrics keep their names, and the rest start
with `stepdeck:`.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from engine_bridge.protocol.events import Event, RequestEvent, StepClass, StepEvent
from engine_bridge.protocol.status import ReplicaStatus, Status
from engine_bridge.telemetry.lives import RequestLife, RequestLives

_LABELS = ["model_name", "engine"]
# These hold every bound of vLLM's, so that a query for one of its buckets finds it.
_SECONDS = sorted(
    {round(m * 10.0**e, 6) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 5, 7.5)}
    | {0.02, 0.06, 0.08, 0.2, 0.3, 0.8, 2, 20, 30, 60, 80, 120, 160, 240, 480, 640, 960, 1000}
    | {1920, 2560, 7680}
)
_TOKENS = [m * 10.0**e for e in range(7) for m in (1, 2, 5)]
_STEP_TOKENS = sorted({*_TOKENS, *(2.0**e for e in range(3, 15))})
_ITERATION_TOKENS = "vllm:iteration_tokens_total"

_COUNTERS = {
    "vllm:prompt_tokens": "Prompt tokens, computed or cached.",
    "vllm:generation_tokens": "Output tokens.",
    "vllm:num_preemptions": "Requests preempted.",
    "vllm:prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "vllm:prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "vllm:spec_decode_num_drafts": "Decodes that verified draft tokens.",
    "vllm:spec_decode_num_draft_tokens": "Draft tokens proposed for speculative decoding.",
    "vllm:spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": "From arrival to the first token.",
    "vllm:inter_token_latency_seconds": "Between two tokens of a request.",
    "vllm:request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "vllm:e2e_request_latency_seconds": "From arrival to the end.",
    "vllm:request_queue_time_seconds": "From arrival to admission.",
    "vllm:request_prefill_time_seconds": "From admission to the first token.",
    "vllm:request_decode_time_seconds": "From the first token to the end.",
    "vllm:request_inference_time_seconds": "From admission to the end.",
    "vllm:request_prompt_tokens": "Prompt tokens of a finished request.",
    "vllm:request_generation_tokens": "Output tokens of a finished request.",
    "vllm:request_params_max_tokens": "max_tokens of a finished request.",
    "vllm:request_params_n": "Choices for a prompt, once all have finished.",
    "vllm:request_max_num_generation_tokens": "Output tokens of a prompt's longest choice.",
    _ITERATION_TOKENS: "Tokens computed in a step.",
}
_GAUGES = {
    "vllm:num_requests_running": "Requests that hold a batch slot.",
    "vllm:num_requests_waiting": "Requests waiting for a batch slot.",
    "vllm:kv_cache_usage_perc": "The part of the KV pool that requests hold; 1 is all of it.",
    "stepdeck:replica_up": "0 once the replica is down.",
    "stepdeck:policy_version": "The version of the policy that the replica runs.",
    "stepdeck:prefill_compute_share": "The share of contended time now aimed at for prefill.",
    "stepdeck:decode_pressure": "How late decodes are, under an automatic share.",
    "stepdeck:prefill_pressure": "How late the oldest prompt is, under an automatic share.",
    "stepdeck:prefill_backlog_tokens": "Prompt tokens still to compute.",
}
# vLLM's word for each outcome. A rejected request never reached its scheduler.
_FINISHED = {"stop": "stop", "length": "length", "cancelled": "abort", "failed": "error"}
_FINISHED["oom"] = "error"


def _gauge_values(replica: ReplicaStatus) -> tuple[float | None, ...]:
    """The values of _GAUGES, in order. None is left out of the scrape."""
    fairness = replica.fairness
    return (
        replica.running,
        replica.waiting,
        replica.kv_used_blocks / replica.kv_total_blocks if replica.up else None,
        replica.up,
        replica.policy_version,
        fairness.effective_prefill_compute_share,
        fairness.decode_pressure,
        fairness.prefill_pressure,
        fairness.local_prefill_backlog_tokens,
    )


class _Histogram:
    """A Prometheus histogram that takes a step's many equal samples in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, float]]:
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


@dataclass(slots=True)
class _Group:
    """The choices for one prompt, which vLLM calls a sequence group."""

    size: int = 1
    ended: int = 0
    longest: int = 0


class _ReplicaMetrics:
    """One replica's counters and histograms."""

    def __init__(self, groups: dict[str, _Group]) -> None:
        self.counts: Counter[str] = Counter()
        self.finished = Counter(dict.fromkeys(_FINISHED.values(), 0))
        self.compute_s = dict.fromkeys(get_args(StepClass), 0.0)
        self.histograms = {
            name: _Histogram(_SECONDS if name.endswith("seconds") else _TOKENS)
            for name in _HISTOGRAMS
        } | {_ITERATION_TOKENS: _Histogram(_STEP_TOKENS)}
        self._groups = groups
        self._lives = RequestLives()

    def step(self, step: StepEvent) -> None:
        prompt_tokens = step.prefill_tokens + step.cached_tokens - step.recomputed_tokens
        self.counts["vllm:prompt_tokens"] += prompt_tokens
        self.counts["vllm:generation_tokens"] += step.output_tokens
        self.counts["vllm:num_preemptions"] += step.retracted
        if step.draft_tokens:
            self.counts["vllm:spec_decode_num_drafts"] += step.draft_reqs
            self.counts["vllm:spec_decode_num_draft_tokens"] += step.draft_tokens
            self.counts["vllm:spec_decode_num_accepted_tokens"] += step.accepted_tokens
        self.compute_s[step.step_class] += step.duration_ms / 1000
        self._observe("iteration_tokens_total", step.prefill_tokens + step.decode_tokens)
        waits = self._lives.on_step(step)
        gap_ms, resumed = waits.decodes_ms, waits.resumed
        self._observe_ms("inter_token_latency", gap_ms, step.decode_reqs)
        for _, away_ms in resumed:
            self._observe_ms("inter_token_latency", away_ms)

    def request(self, event: RequestEvent) -> None:
        life = self._lives.on_event(event)
        if event.phase == "admission" and not life.retractions:
            self.counts["vllm:prefix_cache_queries"] += event.prompt_tokens
            self.counts["vllm:prefix_cache_hits"] += event.cached_tokens
        elif event.phase == "first_token":
            self._observe_ms("time_to_first_token", life.ttft_ms)
            self._observe_since("request_prefill_time", life.admitted, event.time)
        elif event.outcome == "rejected":
            self.counts["stepdeck:requests_rejected"] += 1
            self._groups.pop(event.request_id, None)
        elif event.outcome:
            self.finished[_FINISHED[event.outcome]] += 1
            group = self._groups.pop(event.request_id, None) or _Group()
            group.ended, group.longest = group.ended + 1, max(group.longest, event.output_tokens)
            if event.outcome in ("stop", "length"):
                self._completed(life, event.time, group)

    def _completed(self, life: RequestLife, now: float, group: _Group) -> None:
        self._observe_ms("request_queue_time", life.queue_ms)
        self._observe_ms("e2e_request_latency", life.total_ms(now))
        self._observe_ms("request_time_per_output_token", life.tpot_ms(now) or 0.0)
        self._observe_since("request_inference_time", life.admitted, now)
        self._observe_since("request_decode_time", life.first_token, now)
        self._observe("request_prompt_tokens", life.prompt_tokens)
        self._observe("request_generation_tokens", life.output_tokens)
        self._observe("request_params_max_tokens", life.max_tokens)
        if group.ended == group.size:
            self._observe("request_params_n", group.size)
            self._observe("request_max_num_generation_tokens", group.longest)

    def _observe_since(self, name: str, start: float | None, now: float) -> None:
        self._observe_ms(name, None if start is None else (now - start) * 1000)

    def _observe_ms(self, name: str, ms: float | None, times: int = 1) -> None:
        if ms is not None:
            self._observe(f"{name}_seconds", ms / 1000, times)

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        self.histograms[f"vllm:{name}"].observe(value, times)


class _Scrape(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class PrometheusMetrics:
    def __init__(self, replicas: int) -> None:
        self._groups: dict[str, _Group] = {}  # by the ids of open requests that have siblings
        self._tallies = [_ReplicaMetrics(self._groups) for _ in range(replicas)]

    def group(self, request_ids: Sequence[str], size: int) -> None:
        """Register sequence groups: each `size` consecutive requests are one prompt's choices."""
        for start in range(0, len(request_ids), size):
            self._groups |= dict.fromkeys(request_ids[start : start + size], _Group(size))

    def observe(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, StepEvent):
                self._tallies[event.replica].step(event)
            elif isinstance(event, RequestEvent):
                self._tallies[event.replica].request(event)

    def scrape(self, status: Status) -> bytes:
        return generate_latest(_Scrape([*_gauges(status), *self._totals(status.model)]))

    def _totals(self, model: str) -> Iterator[Metric]:
        tallies = [([model, str(index)], tally) for index, tally in enumerate(self._tallies)]
        rejected = {"stepdeck:requests_rejected": "Requests refused for length or a full queue."}
        for name, meaning in (_COUNTERS | rejected).items():
            counter = CounterMetricFamily(name, meaning, labels=_LABELS)
            for labels, tally in tallies:
                counter.add_metric(labels, tally.counts[name])
            yield counter
        finished = CounterMetricFamily(
            "vllm:request_success", "Requests that ended.", labels=[*_LABELS, "finished_reason"]
        )
        compute = CounterMetricFamily(
            "stepdeck:compute_seconds", "Step time by class of step.", labels=[*_LABELS, "class"]
        )
        for labels, tally in tallies:
            for reason, count in tally.finished.items():
                finished.add_metric([*labels, reason], count)
            for step_class, seconds in tally.compute_s.items():
                compute.add_metric([*labels, step_class], seconds)
        yield from (finished, compute)
        for name, meaning in _HISTOGRAMS.items():
            family = HistogramMetricFamily(name, meaning, labels=_LABELS)
            for labels, tally in tallies:
                histogram = tally.histograms[name]
                family.add_metric(labels, histogram.buckets(), histogram.sum)
            yield from _untyped(family) if name == _ITERATION_TOKENS else [family]


def _untyped(histogram: Metric) -> Iterator[Metric]:
    """A histogram's series as untyped metrics, since Prometheus reserves `_total` for counters."""
    for suffix in ("", "_bucket", "_count", "_sum"):
        family = Metric(histogram.name + suffix, histogram.documentation, "unknown")
        family.samples = [sample for sample in histogram.samples if sample.name == family.name]
        yield family


def _gauges(status: Status) -> Iterator[Metric]:
    gauges = [GaugeMetricFamily(name, meaning, labels=_LABELS) for name, meaning in _GAUGES.items()]
    cache = GaugeMetricFamily(
        "vllm:cache_config_info",
        "The KV pool.",
        labels=["engine", "block_size", "num_gpu_blocks", "enable_prefix_caching"],
    )
    for replica in status.replicas:
        for gauge, value in zip(gauges, _gauge_values(replica), strict=True):
            if value is not None:
                gauge.add_metric([status.model, str(replica.replica)], value)
        pool = status.kv_block_tokens, replica.kv_total_blocks, status.policy["prefix_caching"]
        cache.add_metric([str(label) for label in (replica.replica, *pool)], 1)
    yield from (*gauges, cache)
