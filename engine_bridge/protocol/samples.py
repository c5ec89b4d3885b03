"""What another server's /metrics said at one moment. None is "not reported", never 0."""

from msgspec import Struct

WINDOW_S = 30.0
Bucket = tuple[float, float | None, int]  # of a histogram: its bounds in ms, and its own count


class Sample(Struct, kw_only=True, tag_field="type", tag="sample"):
    """Rates cover the time since the sample before. Percentiles and the hit rate cover the last
    WINDOW_S seconds, or in the first sample the server's whole life."""

    seq: int = 0
    time: float  # seconds since the first sample
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None  # 0 to 1
    prompt_tokens_total: int | None = None  # these three count from the server's start
    output_tokens_total: int | None = None
    retractions_total: int | None = None
    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    requests_per_s: float | None = None
    cache_hit_rate: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p99_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p99_ms: float | None = None
    # The percentiles that lie past their histogram's last bucket: each is "over" its value.
    lower_bounds: list[str] = []
    # By latency, the buckets that have gained samples since the sample before.
    histograms: dict[str, list[Bucket]] = {}
