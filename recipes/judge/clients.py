"""Load, latency, stall and queue time for each `user`, for the command and the console alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct

from engine_bridge.support.arithmetic import ratio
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
    queue_caused_ms: float
    queue_suffered_ms: float
    cache_hit_rate: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p99_ms: float | None
    e2e_p50_ms: float | None
    e2e_p99_ms: float | None
    # Over a fleet: the stall time that it caused on each server that it used, the most first.
    stall_caused_ms_by_server: dict[str, float] = {}

    @property
    def caused_ms(self) -> float:
        return self.stall_caused_ms + self.queue_caused_ms

    @property
    def name(self) -> str:
        return NO_USER if self.user is None else self.user


def clients(digest: Digest) -> list[Client]:
    """Totals for each user, ordered by the stall and queue time that they caused, largest first."""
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
    for name in ("queue_caused_ms", "queue_suffered_ms"):
        columns[name] = np.bincount(rows["user"], rows[name], count).round(3).tolist()
    admitted = is_finished(rows, "queue")
    cached, looked_up = (
        np.bincount(rows["user"], rows[name] * admitted, count).tolist()
        for name in ("cached_tokens", "prompt_tokens")
    )
    columns["cache_hit_rate"] = list(map(ratio, cached, looked_up))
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
        if c.requests
        or c.output_tokens
        or c.caused_ms
        or c.stall_suffered_ms
        or c.queue_suffered_ms
    )
    return sorted(seen, key=lambda client: (-client.caused_ms, -client.requests, client.name))


def add_servers(found: Iterable[Client], digests: Iterable[tuple[str, Digest]]) -> None:
    """Fill in `stall_caused_ms_by_server`, from each server's name and digest."""
    by_user: defaultdict[str | None, dict[str, float]] = defaultdict(dict)
    for server, digest in digests:
        rows, count = digest.requests, len(digest.users)
        caused = np.bincount(rows["user"], rows["caused_ms"], count).round(3).tolist()
        for user, ms in zip(digest.users, caused, strict=True):
            by_user[user][server] = ms
    for client in found:
        ranked = sorted(by_user[client.user].items(), key=lambda each: -each[1])
        client.stall_caused_ms_by_server = dict(ranked)


def _percentiles_by_user(
    rows: Records, latency: Latency, count: int
) -> Iterator[list[float | None]]:
    places = np.flatnonzero(~np.isnan(rows[latency]))  # whole rows are slow to copy
    places = places[np.argsort(rows[latency][places])]
    places = places[np.argsort(rows["user"][places], kind="stable")]
    values, users, start = rows[latency][places].tolist(), rows["user"][places], 0
    with_unfinished = set(users[~is_finished(rows, latency)[places]].tolist())
    for user, end in enumerate(np.bincount(users, None, count).cumsum().tolist()):
        if user in with_unfinished:
            waits = waits_among(rows[places[start:end]], latency)
            yield [waits.percentile(level / 100) for level in _LEVELS]
        else:  # the same, and far quicker where users are many
            own = values[start:end]
            yield [percentile(own, level / 100) if own else None for level in _LEVELS]
        start = end
