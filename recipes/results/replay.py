"""What a replay reports besides its trials: each arm's deployment, hit rate and tenants."""

from msgspec import Struct


class ReplayedTenant(Struct, kw_only=True):
    user: str | None
    requests: int
    hit_rate: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None


class ReplayedArm(Struct, kw_only=True):
    arm: str
    replicas: int
    kv_tokens: int  # of each replica
    routing: str | None  # None where each request stays on its recorded replica
    hit_rate: float | None
    tenants: list[ReplayedTenant]  # those with the most tokens first


class Replay(Struct, kw_only=True):
    requests: int
    recorded_hit_rate: float | None
    arms: list[ReplayedArm] = []
