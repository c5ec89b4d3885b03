"""Load, latency and stall time for each `user`, for the command and the console alike."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from engine_bridge.support.display import NO_USER
from engine_bridge.telemetry.digests import OUTCOMES, Digest, Records
from engine_bridge.telemetry.percentiles import percentile

_FAILURES = [OUTCOMES.index(outcome) for outcome in ("rejected", "failed", "oom")]


class Client(Struct, kw_only=True):
    """Stall time counts once for each decoding request that a stall step held up."""

    user: str | None
    requests: int
    failed: int
    prompt_tokens: int
    output_tokens: int
    stall_caused_ms: float
    stall_suffered_ms: float
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p99_ms: float | None
    e2e_p50_ms: float | None
    e2e_p99_ms: float | None

    @property
    def name(self) -> str:
        return NO_USER if self.user is None else self.user


def clients(digest: Digest) -> list[Client]:
    """Those who caused the most stall time come first."""
    rows, count = digest.requests, len(digest.users)
    counts = {
        "requests": rows["arrives"],
        "failed": np.isin(rows["outcome"], _FAILURES),
        "prompt_tokens": rows["prompt_tokens"] * rows["arrives"],
        "output_tokens": rows["output_tokens"],
    }
    columns = {
        name: np.bincount(rows["user"], values, count).astype(int).tolist()
        for name, values in counts.items()
    }
    for name in ("caused_ms", "suffered_ms"):
        columns[f"stall_{name}"] = np.bincount(rows["user"], rows[name], count).round(3).tolist()
    for latency in ("ttft", "tpot", "e2e"):
        samples = list(_by_user(rows["user"], rows[latency], count))
        for level in (50, 99):
            columns[f"{latency}_p{level}_ms"] = [
                percentile(own, level / 100) if own else None for own in samples
            ]
    found = (
        Client(user=user, **dict(zip(columns, figures, strict=True)))
        for user, *figures in zip(digest.users, *columns.values(), strict=True)
    )
    seen = (
        c
        for c in found
        if c.requests or c.stall_caused_ms or c.stall_suffered_ms or c.output_tokens
    )
    return sorted(seen, key=lambda client: (-client.stall_caused_ms, -client.requests, client.name))


def _by_user(users: Records, values: Records, count: int) -> Iterator[list[float]]:
    """Each user's measured values, in rising order."""
    known = ~np.isnan(values)
    users, values = users[known], values[known]
    ordered, start = values[np.lexsort((values, users))].tolist(), 0
    for end in np.bincount(users, None, count).cumsum().tolist():
        yield ordered[start:end]
        start = end
