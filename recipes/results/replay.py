"""What a replay reports besides its trials: each arm's deployment and hit rate."""

from msgspec import Struct


class ReplayedArm(Struct, kw_only=True):
    arm: str
    replicas: int
    kv_tokens: int  # of each replica
    routing: str | None  # None where each request stays on its recorded replica
    hit_rate: float | None


class ReplaySummary(Struct, kw_only=True):
    requests: int
    recorded_hit_rate: float | None
    arms: list[ReplayedArm] = []
