"""Follow another server through its /metrics."""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import httpx

from engine_bridge.client.balancers import SeveralServers
from engine_bridge.client.foreign_metrics import (
    GAUGES,
    SERVERS,
    Scrape,
    added_buckets,
    parse_scrape,
)
from engine_bridge.client.http import HttpClient, base_url, error_message, route_url
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.samples import WINDOW_S, Sample
from engine_bridge.telemetry.histogram import in_buckets

_TIMEOUT_S = 10.0
_STEADY_SCRAPES, _MOST_SCRAPES = 4, 16
_LEAP = 10  # a counter rising this many times faster than ever may be another server's
_HOW_TO_ENABLE = "start llama-server with --metrics, or SGLang with --enable-metrics"


class Sampler:
    """Turns successive scrapes into samples. Rates come from counters, never from rate gauges."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Scrape]] = deque()
        self._began = 0.0
        self._seq = 0

    def sample(self, scrape: Scrape, now: float) -> Sample:
        """The next sample. A counter that fell means a restart, so `seq` and `time` start over."""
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
        # The first sample has the server's whole life, which is no part of the recording.
        earlier = self._recent[-1][1].histograms if self._recent else scrape.histograms
        fields["histograms"] = {
            name: added_buckets(earlier.get(name, {}), buckets)
            for name, buckets in scrape.histograms.items()
        }
        fields |= _over_window(self._recent[0][1] if self._recent else None, scrape)
        self._recent.append((now, scrape))
        return Sample(seq=self._seq, time=now - self._began, **fields)


class MetricsReader:
    """Reads a server's /metrics. The first `read` sets `server`, `model` and `figures`."""

    def __init__(self, url: str, keys: Keys, hostname: str | None = None) -> None:
        self.url = re.sub(r"/metrics(?=\?|$)", "", base_url(url))
        self._http = HttpClient(self.url, keys, _TIMEOUT_S, hostname)
        self.server: str | None = None
        self.model: str | None = None
        self.figures: list[str] = []
        self.process: str | None = None
        self._page = route_url(self.url, "/metrics")
        self._sampler = Sampler()
        self._one_server = _SingleServerCheck(self._scrape, self._page)

    def read(self) -> Sample:
        """Sample the server now. A sample with `seq` 1 begins a new boot."""
        scrape = self._one_server.scrape()
        sample = self._sampler.sample(scrape, time.monotonic())
        if sample.seq == 1:
            self.server, self.model = scrape.server, scrape.model or self._served_model()
            self.figures, self.process = scrape.figures, scrape.process
        return sample

    def close(self) -> None:
        self._http.close()

    def _scrape(self) -> Scrape:
        reply = self._http.request("GET", "/metrics", reconnect=True)
        # Some servers mount the route, and answer only under its closing slash.
        if 300 <= reply.status < 400:
            reply = self._http.request("GET", "/metrics/", reconnect=True)
        if reply.status in (401, 403):
            raise BadInput(f"{self._page} needs a valid key; give it with --api-key")
        if not reply.ok:
            said = f"{reply.status} {error_message(reply.body)}".strip()
            raise Unavailable(f"{self._page} answered {said}; {_HOW_TO_ENABLE}")
        if (scrape := parse_scrape(reply.body.decode(errors="replace"))) is None:
            known = ", ".join(SERVERS)
            raise Unavailable(f"{self._page} holds no metric of {known}; {_HOW_TO_ENABLE}")
        return scrape

    def _served_model(self) -> str | None:
        if asked := httpx.URL(self.url).params.get("model"):
            return str(asked)
        try:
            return str(self._http.request("GET", "/v1/models").fields()["data"][0]["id"])
        except (Unavailable, LookupError, TypeError):
            return None


class _SingleServerCheck:
    """Scrapes, and tells a restart from servers that answer in turn.

    Either makes a counter fall, but only the second makes it fall again, from no lower and to no
    lower. So the first scrape, a fall and a leap are each followed at once by more scrapes.
    """

    def __init__(self, scrape: Callable[[], Scrape], page: str) -> None:
        self._scrape = scrape
        self._page = page
        self._latest: tuple[float, Scrape] | None = None
        self._falls: deque[tuple[float, Scrape, Scrape]] = deque(maxlen=_MOST_SCRAPES)
        self._fastest = 0.0  # the highest rise a second that was found to be real

    def scrape(self) -> Scrape:
        latest, self._latest = self._latest, None  # so that after an error all is checked again
        scrape, now = self._scrape(), time.monotonic()
        rate = 0.0
        if latest:
            rises = (_rise(name, latest[1], scrape) for name in scrape.values if name not in GAUGES)
            rate = max(filter(None, rises), default=0) / max(now - latest[0], 1e-3)
        if not latest or self._fell(latest[1], scrape) or rate > _LEAP * max(self._fastest, 10):
            scrape = self._steady(scrape)
        self._latest, self._fastest = (time.monotonic(), scrape), max(self._fastest, rate)
        return scrape

    def _steady(self, scrape: Scrape) -> Scrape:
        steady = 0
        for _ in range(_MOST_SCRAPES):
            before, scrape = scrape, self._scrape()
            steady = 0 if self._fell(before, scrape) else steady + 1
            if steady == _STEADY_SCRAPES:
                break
        return scrape

    def _fell(self, before: Scrape, after: Scrape) -> bool:
        if not _restarted(before, after):
            return False
        now = time.monotonic()
        again = any(
            then > now - WINDOW_S and not _restarted(high, before) and not _restarted(low, after)
            for then, high, low in self._falls
        )
        self._falls.append((now, before, after))
        if again:
            raise SeveralServers.at(self._page)
        return True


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
    for name in filter(after.histograms.__contains__, ("ttft", "itl")):
        earlier = before.histograms.get(name, {}) if before else {}
        added = added_buckets(earlier, after.histograms[name])
        for percent in (50, 99) if added else ():
            field = f"{name}_p{percent}_ms"
            fields[field] = in_buckets(added).percentile(percent / 100)
            if added[-1][:2] == (fields[field], None):
                fields["lower_bounds"].append(field)
    return fields
