"""What `stepdeck cache` finds, as plain data. Counts are prompt tokens, and rates their shares."""

from typing import Literal

from msgspec import Struct, field

MissCause = Literal["new", "evicted", "computing", "elsewhere", "unusable", "caching_off"]


class CacheUse(Struct, kw_only=True):
    """The hits and misses of some requests. What needs recorded prefixes is None without them."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    hit_rate: float | None = None
    reusable_rate: float | None = None  # what their server had computed before, cached or not
    misses: dict[MissCause, int] | None = None

    def miss_rate(self, cause: MissCause) -> float | None:
        if self.misses is None or not self.prompt_tokens:
            return None
        return self.misses.get(cause, 0) / self.prompt_tokens


class TenantUse(CacheUse):
    user: str | None
    evicted_by_it: int | None = None  # anyone's tokens that were missed, and that it pushed out


class ServerUse(CacheUse):
    server: str


class PeriodUse(CacheUse):
    unix_time: float  # its middle


class PoolSize(Struct):
    kv_tokens: int  # of each replica
    hit_rate: float


class CacheAnalysis(CacheUse):
    kv_tokens: int | None = None  # of each replica; the mean, where they differ
    curve: list[PoolSize] = field(default_factory=list)
    # How far the curve's rates may be off. One that misses the real rate is left out.
    curve_error: float | None = None
    hybrid: bool = False  # it has recurrent or window layers, whose room is only estimated
    # Medians over the evicted tokens, from a prefix's last use to its eviction and to its next use.
    evicted_after_s: float | None = None
    wanted_after_s: float | None = None
    tenants: list[TenantUse] = field(default_factory=list)  # those with the most misses first
    servers: list[ServerUse] = field(default_factory=list)
    periods: list[PeriodUse] = field(default_factory=list)
    # Requests without a recorded prefix. Beside others that have one, they are in no figure.
    unrecorded_requests: int = 0
    older_tokens: int = 0  # reusable, but last used before anything that was read
    hash_key_groups: list[list[str]] = field(default_factory=list)  # servers that compare

    def hit_rate_at(self, factor: float) -> float | None:
        """The curve at that multiple of the pool, which must be one of its points."""
        size = round((self.kv_tokens or 0) * factor)
        return next((point.hit_rate for point in self.curve if point.kv_tokens == size), None)
