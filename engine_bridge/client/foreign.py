"""Follow another server through its /metrics."""

import json
import time
from collections import deque
from typing import Any

import httpx

from engine_bridge.client.foreign_metrics import GAUGES, SERVERS, Scrape, parse_scrape, quantile
from engine_bridge.client.http import base_url, http_client
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.samples import WINDOW_S, Sample

MAX_REPLY_BYTES = 32 * 2**20
_TIMEOUT_S = 10.0
_HOW_TO_ENABLE = "start llama-server with --metrics, or SGLang with --enable-metrics"


class Sampler:
    """Turns successive scrapes into samples. Rates come from counters, never from rate gauges."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Scrape]] = deque()
        self._began = 0.0
        self._seq = 0

    def sample(self, scrape: Scrape, now: float) -> Sample:
        """A counter that fell means a restart: `seq` and `time` then begin again."""
        if self._recent and _restarted(self._recent[-1][1], scrape):
            self._recent.clear()
        if not self._recent:
            self._began, self._seq = now, 0
        while len(self._recent) > 1 and self._recent[0][0] < now - WINDOW_S:
            self._recent.popleft()
        self._seq += 1
        values = scrape.values
        fields: dict[str, Any] = {"kv_usage": values.get("kv_usage")}
        for name in ("running", "waiting"):
            fields[name] = _whole(values.get(name))
        for name in ("prompt_tokens", "output_tokens", "retractions"):
            fields[f"{name}_total"] = _whole(values.get(name))
        if self._recent and now > self._recent[-1][0]:
            then, before = self._recent[-1]
            for name in ("prompt_tokens", "output_tokens", "requests"):
                if (rise := _rise(name, before, scrape)) is not None:
                    fields[f"{name}_per_s"] = rise / (now - then)
        fields |= _over_window(self._recent[0][1] if self._recent else None, scrape)
        self._recent.append((now, scrape))
        return Sample(seq=self._seq, time=now - self._began, **fields)


class MetricsReader:
    """`server` and `model` are known after the first `read`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = base_url(url).removesuffix("/metrics")
        self.server: str | None = None
        self.model: str | None = None
        self._sampler = Sampler()
        self._http = http_client(self.url, api_key, _TIMEOUT_S)

    def read(self) -> Sample:
        """Sample the server now. A sample with `seq` 1 begins a new boot."""
        # Some servers mount the route, and answer only under its closing slash.
        code, text = self._get("/metrics")
        if code in (307, 308):
            code, text = self._get("/metrics/")
        if code in (401, 403):
            raise BadInput(f"{self.url}/metrics needs a valid key; give it with --api-key")
        if code != 200:
            raise Unavailable(f"{self.url}/metrics answered {code}; {_HOW_TO_ENABLE}")
        if (scrape := parse_scrape(text)) is None:
            raise Unavailable(
                f"{self.url}/metrics holds no metric of {', '.join(SERVERS)}; {_HOW_TO_ENABLE}"
            )
        sample = self._sampler.sample(scrape, time.monotonic())
        if sample.seq == 1:
            self.server, self.model = scrape.server, scrape.model or self._served_model()
        return sample

    def close(self) -> None:
        self._http.close()

    def _served_model(self) -> str | None:
        try:
            return str(json.loads(self._get("/v1/models")[1])["data"][0]["id"])
        except (Unavailable, ValueError, LookupError, TypeError, RecursionError):
            return None

    def _get(self, path: str) -> tuple[int, str]:
        body = bytearray()
        try:
            with self._http.stream("GET", self.url + path) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        limit = f"{MAX_REPLY_BYTES // 2**20} MiB"
                        raise Unavailable(f"{self.url}{path} sent more than the limit of {limit}")
        except httpx.HTTPError as error:
            raise Unavailable(f"no server answers at {self.url} ({error})") from None
        return response.status_code, body.decode(errors="replace")


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _restarted(before: Scrape, after: Scrape) -> bool:
    counters = (name for name in after.values if name not in GAUGES)
    return before.server != after.server or any(
        (_rise(name, before, after) or 0) < 0 for name in counters
    )


def _rise(name: str, before: Scrape | None, after: Scrape) -> float | None:
    """How far a counter rose since `before`, or else since the server started."""
    start = before.values.get(name) if before else 0.0
    return None if start is None or name not in after.values else after.values[name] - start


def _over_window(before: Scrape | None, after: Scrape) -> dict[str, Any]:
    hits, queries = _rise("cache_hits", before, after), _rise("cache_queries", before, after)
    fields: dict[str, Any] = {"lower_bounds": []}
    if hits is None:
        fields["cache_hit_rate"] = after.values.get("cache_hit_rate")
    elif queries:
        fields["cache_hit_rate"] = hits / queries
    for name, buckets in after.histograms.items():
        earlier = before.histograms.get(name, {}) if before else {}
        added = {bound: count - earlier.get(bound, 0) for bound, count in buckets.items()}
        for percent in (50, 99):
            if found := quantile(added, percent / 100):
                field = f"{name}_p{percent}_ms"
                fields[field] = found[0] * 1000
                fields["lower_bounds"] += [field] * found[1]
    return fields
