"""Load, latency and stall time for each `user`, for the command and the console alike."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from engine_bridge.support.display import NO_USER
from engine_bridge.telemetry.digests import OUTCOMES, Digest, Records, is_finished, waits_among
from engine_bridge.telemetry.percentiles import percentile
from engine_bridge.telemetry.window import LOSSES, Latency

_FAILURES = [place for place, outcome in enumerate(OUTCOMES) if outcome in LOSSES]
_LATENCIES: tuple[Latency, ...] = ("ttft", "tpot", "e2e")
_LEVELS = (50, 99)


class Client(Struct, kw_only=True):
    """One user's totals. Stall time counts once for each decoding request that a stall held up."""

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
    """Totals for each user, ordered by the stall time that they caused, largest first."""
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
    for latency in _LATENCIES:
        samples = list(_percentiles_by_user(rows, latency, count))
        for place, level in enumerate(_LEVELS):
            columns[f"{latency}_p{level}_ms"] = [own[place] for own in samples]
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


def _percentiles_by_user(
    rows: Records, latency: Latency, count: int
) -> Iterator[list[float | None]]:
    rows = rows[~np.isnan(rows[latency])]
    rows = rows[np.lexsort((rows[latency], rows["user"]))]
    values, start = rows[latency].tolist(), 0
    with_unfinished = set(rows["user"][~is_finished(rows, latency)].tolist())
    for user, end in enumerate(np.bincount(rows["user"], None, count).cumsum().tolist()):
        if user in with_unfinished:
            waits = waits_among(rows[start:end], latency)
            yield [waits.percentile(level / 100) for level in _LEVELS]
        else:  # the same, and far quicker where users are many
            own = values[start:end]
            yield [percentile(own, level / 100) if own else None for level in _LEVELS]
        start = end
