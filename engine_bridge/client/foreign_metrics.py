"""One scrape of vLLM's, SGLang's, llama.cpp's or TGI's /metrics, under names of our own."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample as Series

from engine_bridge.protocol.samples import Bucket

# By server: its prefix, and for each figure the names it has had, the newest first.
SERVERS: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "vllm": (
        "vllm:",
        {
            "running": ("num_requests_running",),
            "waiting": ("num_requests_waiting",),
            "kv_usage": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
            "prompt_tokens": ("prompt_tokens_total",),
            "output_tokens": ("generation_tokens_total",),
            "requests": ("request_success_total",),
            "retractions": ("num_preemptions_total",),
            "cache_hits": ("prefix_cache_hits_total", "gpu_prefix_cache_hits_total"),
            "cache_queries": ("prefix_cache_queries_total", "gpu_prefix_cache_queries_total"),
            "ttft": ("time_to_first_token_seconds_bucket",),
            "itl": ("inter_token_latency_seconds_bucket", "time_per_output_token_seconds_bucket"),
            "tpot": ("request_time_per_output_token_seconds_bucket",),
            "e2e": ("e2e_request_latency_seconds_bucket",),
            "queue": ("request_queue_time_seconds_bucket",),
        },
    ),
    "sglang": (
        "sglang:",
        {
            "running": ("num_running_reqs",),
            "waiting": ("num_queue_reqs",),
            "kv_usage": ("token_usage",),
            "prompt_tokens": ("prompt_tokens_total",),
            "output_tokens": ("generation_tokens_total",),
            "requests": ("num_requests_total", "e2e_request_latency_seconds_count"),
            "retractions": ("num_retracted_requests_total",),
            "cache_hits": ("cached_tokens_total",),
            "cache_queries": ("prompt_tokens_total",),
            "cache_hit_rate": ("cache_hit_rate",),
            "ttft": ("time_to_first_token_seconds_bucket",),
            "itl": ("inter_token_latency_seconds_bucket", "time_per_output_token_seconds_bucket"),
            "e2e": ("e2e_request_latency_seconds_bucket",),
        },
    ),
    "llama.cpp": (
        "llamacpp:",
        {
            "running": ("requests_processing",),
            "waiting": ("requests_deferred",),
            "kv_usage": ("kv_cache_usage_ratio",),
            "prompt_tokens": ("prompt_tokens_total",),
            "output_tokens": ("tokens_predicted_total",),
            "cache_hits": ("prompt_tokens_cached_total",),
            "cache_misses": ("prompt_tokens_total",),
        },
    ),
    "tgi": (
        "tgi_",
        {
            "running": ("batch_current_size",),
            "waiting": ("queue_size",),
            "prompt_tokens": ("request_input_length_sum",),
            "output_tokens": ("request_generated_tokens_sum",),
            "requests": ("request_success",),
        },
    ),
}
GAUGES = ("running", "waiting", "kv_usage", "cache_hit_rate")
_FRACTIONS = ("kv_usage", "cache_hit_rate")
_HISTOGRAMS = ("ttft", "itl", "tpot", "e2e", "queue")
_LARGEST = 2**62
_CREATED = re.compile(r"[\w:]+_created(?:\{.*\})? (\d\.\d{13,}e\+09|\d{10}\.\d{4,})")

Buckets = dict[float, float]  # observations at or under each bound, in seconds


@dataclass(frozen=True)
class Scrape:
    """One parsed /metrics page. A figure that is missing or NaN there is absent here."""

    server: str
    model: str | None
    values: dict[str, float]
    histograms: dict[str, Buckets]
    process: str | None = None  # the same under each of a server's names, if the page can tell

    @property
    def figures(self) -> list[str]:
        """The names of the figures that the server gives. Some appear only after a request."""
        given = [*self.values, *self.histograms]
        return given if self.values.get("output_tokens") else list(SERVERS[self.server][1])


def parse_scrape(text: str) -> Scrape | None:
    """None if the text has no metric of a server that we know."""
    lines = [line.strip() for line in text.removeprefix("\ufeff").splitlines()]
    for server, (prefix, figures) in SERVERS.items():
        wanted = tuple(name for names in figures.values() for name in names)
        # A wrapper such as Ray puts its own name in front, and may write the colon as "_".
        start = re.compile(rf"(?:[\w:.]*?[_:.])??{prefix.replace(':', '[:_]')}")
        spellings = defaultdict(list)
        for line in lines:
            if (match := start.match(line)) and line.startswith(wanted, match.end()):
                spellings[match[0][:-1]].append(line[match.end() :])
        # One spelling only: a wrapper may give the same figures under both.
        for spelling in sorted(spellings, key=len):
            if found := _series_by_name(spellings[spelling]):
                return replace(_scrape(server, figures, found), process=_process(lines))
    return None


def _process(lines: Iterable[str]) -> str | None:
    """When the first counter was made, to the microsecond. `process_start_time_seconds` counts in
    10 ms, which two servers that one script starts may share."""
    return min((found[1] for line in lines if (found := _CREATED.fullmatch(line))), default=None)


def added_buckets(before: Buckets, after: Buckets) -> list[Bucket]:
    """The buckets that gained samples between two scrapes, with non-cumulative counts."""
    found: list[Bucket] = []
    low, under = 0.0, 0
    for bound in sorted(after):
        up_to = round(after[bound] - before.get(bound, 0))
        if up_to > under:
            found.append((low * 1000, None if bound == math.inf else bound * 1000, up_to - under))
        low, under = bound, max(up_to, under)
    return found


def _series_by_name(lines: Iterable[str]) -> dict[str, list[Series]]:
    """Each line is parsed alone, so that a broken line loses no other."""
    found = defaultdict(list)
    for line in lines:
        try:
            for family in text_string_to_metric_families(line):
                for series in family.samples:
                    found[series.name].append(series)
        except (ValueError, IndexError, OverflowError):
            continue
    return found


def _scrape(
    server: str, figures: Mapping[str, tuple[str, ...]], found: Mapping[str, list[Series]]
) -> Scrape:
    values, histograms = {}, {}
    for figure, names in figures.items():
        for series in (found[name] for name in names if name in found):
            if figure in _HISTOGRAMS:
                if buckets := _buckets(series):
                    histograms[figure] = buckets
                    break
            elif (value := _combined(series, figure)) is not None:
                values[figure] = value
                break
    if {"cache_hits", "cache_misses"} <= values.keys():
        values["cache_queries"] = values["cache_hits"] + values["cache_misses"]
    models = (series.labels.get("model_name") for group in found.values() for series in group)
    return Scrape(server, next(filter(None, models), None), values, histograms)


def _combined(series: list[Series], figure: str) -> float | None:
    """Engines and data-parallel ranks add up. The other ranks of an engine repeat its figure."""
    if figure in GAUGES:
        # Beside a series for each priority, SGLang gives their total under an empty one.
        series = [one for one in series if not one.labels.get("priority")] or series
    engines: dict[frozenset[tuple[str, str]], float] = {}
    for one in series:
        if 0 <= one.value < _LARGEST:
            engine = frozenset(
                label
                for label in one.labels.items()
                if not label[0].endswith("_rank") or label[0] == "dp_rank"
            )
            engines[engine] = max(one.value, engines.get(engine, 0))
        else:
            return None  # a sum without it would read too low
    return fmean(engines.values()) if figure in _FRACTIONS else min(sum(engines.values()), _LARGEST)


def _buckets(series: list[Series]) -> Buckets | None:
    by_bound = defaultdict(list)
    for one in series:
        try:
            by_bound[float(one.labels["le"])].append(one)
        except (KeyError, ValueError):
            return None
    counts = {bound: _combined(group, "bucket") for bound, group in by_bound.items() if bound >= 0}
    buckets = {bound: count for bound, count in counts.items() if count is not None}
    return buckets if len(buckets) == len(counts) > 1 and math.inf in buckets else None
