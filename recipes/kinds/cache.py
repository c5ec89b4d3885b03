"""A stored run's prefix-cache hits and misses: in all, and by tenant, server and time."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any, TypeVar

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.garbage import no_full_collections
from recipes.judge.cache_misses import CacheModel, Explained, Pool, hit_tokens
from recipes.kinds.servers import server_summaries
from recipes.results.cache import (
    CacheAnalysis,
    MissCause,
    PeriodUse,
    PoolSize,
    ServerUse,
    TenantUse,
)
from recipes.runner.traits import pool_tokens
from recipes.stored import StoredRun
from storage.db.records import Range
from storage.inspect.prefixes import (
    AdmittedRequest,
    admitted_requests,
    hash_key_groups,
    shared_prefixes,
)
from storage.inspect.timed_ranges import timed_ranges

POOL_FACTORS = [2 ** (step / 2) for step in range(-8, 5)]
LOOK_BACK_S = 900  # read before a range, to know what the cache held when it began
_CURVE_ERROR, _HYBRID_CURVE_ERROR = 0.03, 0.1  # against runs with other pools
_MOST_OFF_AT_REAL_SIZE = 0.02
_PERIODS = 60
_REQUESTS_PER_PERIOD = 8

_Counted = tuple[AdmittedRequest, Explained | None]
K = TypeVar("K", bound=Hashable)


@no_full_collections()
def cache_analysis(run: StoredRun) -> CacheAnalysis:
    # A server's misses may have been cached on the others, so those are read too.
    requests = admitted_requests(run.history, _with_context(run))
    wanted: defaultdict[str, list[Range]] = defaultdict(list)
    for span in run.spans:
        wanted[span.boot_id].append(span)

    def is_wanted(request: AdmittedRequest) -> bool:
        return any(s.first_seq <= request.seq <= s.last_seq for s in wanted[request.boot_id])

    boots = {name: run.history.events.boot(name) for name in {r.boot_id for r in requests}}
    pools = {name: pool for name, boot in boots.items() if (pool := _pool(boot))}
    recorded = [each for each in requests if each.record and each.boot_id in pools]
    local = shared_prefixes(recorded, across_boots=False)
    side_by_side = run.record.kind in ("recording", "switchback") and len(boots) > 1
    fleet = shared_prefixes(recorded, across_boots=True) if side_by_side else local
    explained = CacheModel(recorded, local, fleet, pools).explain(_caching(run, recorded))

    own = [(each, why) for each, why in zip(recorded, explained, strict=True) if is_wanted(each)]
    others = [r for r in requests if not (r.record and r.boot_id in pools) and is_wanted(r)]
    counted: Sequence[_Counted] = own or [(each, None) for each in others]
    found = CacheAnalysis(**_use(counted), unrecorded_requests=len(others))
    if not counted:
        return _from_metrics(run, found)
    found.tenants = [
        TenantUse(user=user, **_use(each)) for user, each in _grouped(counted, lambda r: r.user)
    ]
    found.tenants.sort(key=lambda each: each.cached_tokens - each.prompt_tokens)
    by_server = _grouped(counted, lambda r: boots[r.boot_id].server)
    found.servers = [ServerUse(server=name, **_use(each)) for name, each in sorted(by_server)]
    if not run.has_trials:
        found.periods = _periods(counted)
    if own:
        found.hash_key_groups = hash_key_groups(list(boots.values())) if side_by_side else []
        found.kv_tokens = round(fmean(pools[name].tokens for name in {r.boot_id for r, _ in own}))
        found.hybrid = any(pool.state_tokens or pool.window_ratio for pool in pools.values())
        found.hybrid |= any(
            each.kv_hybrid
            for boot in boots.values()
            if boot.status
            for each in boot.status.replicas
        )
        _add_model(found, [why for _, why in own], recorded)
    return found


def _with_context(run: StoredRun) -> list[Range]:
    """The run's events on every server, from some time before the range to its end."""
    if run.part is None or run.record.kind not in ("recording", "switchback"):
        return run.spans
    start, end = run.unix_times
    spans = run.history.events.ranges(run.run_id)
    return [each.span for each in timed_ranges(run.history, spans, start - LOOK_BACK_S, end + 1)]


def _pool(boot: Boot) -> Pool | None:
    if status := boot.status:
        block, replicas = status.kv_block_tokens, len(status.replicas) or 1
        kinds = [group.kind for group in status.kv_groups]
    else:
        block, replicas, kinds = boot.kv_block_tokens or 0, boot.replicas or 1, boot.kv_group_kinds
    if not (tokens := pool_tokens((boot.kv_total_blocks or 0) // replicas, block, kinds)):
        return None
    full = max(1, kinds.count("full"))
    state_tokens = kinds.count("recurrent") * block // full
    is_ours = boot.engine == "stepdeck"
    return Pool(boot.server, tokens, block, is_ours, state_tokens, kinds.count("window") / full)


def _caching(run: StoredRun, requests: Sequence[AdmittedRequest]) -> list[bool]:
    """Whether prefix caching was on when each was admitted."""
    events, switches = run.history.events, defaultdict[str, list[int]](list)
    for span in events.ranges(run.run_id):
        scanned = events.scan(span, kinds=[PolicyEvent])
        switches[span.boot_id] += [span.first_seq - 1, *(event.seq for event in scanned)]
    for seqs in switches.values():
        seqs.sort()
    is_on = {
        (boot_id, seq): bool((events.policy_at(boot_id, seq) or {}).get("prefix_caching", True))
        for boot_id, seqs in switches.items()
        for seq in seqs
    }
    return [
        is_on[each.boot_id, seqs[bisect_right(seqs, each.seq) - 1]]
        for each in requests
        for seqs in [switches[each.boot_id]]
    ]


def _use(counted: Sequence[_Counted]) -> dict[str, Any]:
    """The fields of a CacheUse."""
    prompt = cached = reusable = 0
    misses: dict[MissCause, int] = {}
    for request, why in counted:
        prompt += request.prompt_tokens
        cached += request.cached_tokens
        if why:
            reusable += request.reusable_tokens or 0
            for cause, tokens in why.misses.items():
                misses[cause] = misses.get(cause, 0) + tokens
    explained = bool(counted and counted[0][1])
    return {
        "requests": len(counted),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "hit_rate": ratio(cached, prompt),
        "reusable_rate": ratio(reusable, prompt) if explained else None,
        "misses": misses if explained else None,
    }


def _grouped(
    counted: Sequence[_Counted], key: Callable[[AdmittedRequest], K]
) -> Iterable[tuple[K, list[_Counted]]]:
    groups: defaultdict[K, list[_Counted]] = defaultdict(list)
    for each in counted:
        groups[key(each[0])].append(each)
    return groups.items()


def _periods(counted: Sequence[_Counted]) -> list[PeriodUse]:
    start, end = counted[0][0].admitted_at, counted[-1][0].admitted_at
    count = max(1, min(_PERIODS, len(counted) // _REQUESTS_PER_PERIOD))
    length = (end - start) / count or 1.0
    groups = _grouped(counted, lambda r: min(int((r.admitted_at - start) / length), count - 1))
    return [PeriodUse(unix_time=start + (n + 0.5) * length, **_use(each)) for n, each in groups]


def _add_model(
    found: CacheAnalysis, explained: Sequence[Explained], requests: Sequence[AdmittedRequest]
) -> None:
    found.curve = [
        PoolSize(round((found.kv_tokens or 0) * factor), hits / found.prompt_tokens)
        for factor, hits in zip(POOL_FACTORS, hit_tokens(explained, POOL_FACTORS), strict=True)
    ]
    # With caching off, the curve tells what turning it on would hit, so it must differ.
    off_by = abs((found.hit_rate_at(1) or 0) - (found.hit_rate or 0))
    if off_by > _MOST_OFF_AT_REAL_SIZE and not found.miss_rate("caching_off"):
        found.curve = []
    else:
        found.curve_error = _HYBRID_CURVE_ERROR if found.hybrid else _CURVE_ERROR
    found.older_tokens = sum(each.older_tokens for each in explained)
    evictions = [eviction for each in explained for eviction in each.evictions]
    found.evicted_after_s = _median((each.after_s, each.tokens) for each in evictions)
    found.wanted_after_s = _median((each.wanted_after_s, each.tokens) for each in evictions)
    blame: Counter[str | None] = Counter()
    for each in evictions:
        blame[requests[each.by].user] += each.tokens
    for tenant in found.tenants:
        tenant.evicted_by_it = blame.pop(tenant.user, 0)
    found.tenants += [  # those that sent nothing within the range
        TenantUse(user=user, misses={}, evicted_by_it=tokens) for user, tokens in blame.items()
    ]


def _median(weighted: Iterable[tuple[float, int]]) -> float | None:
    ordered = sorted(weighted)
    left = sum(weight for _, weight in ordered) / 2
    for value, weight in ordered:
        if (left := left - weight) <= 0:
            return value
    return None


def _from_metrics(run: StoredRun, found: CacheAnalysis) -> CacheAnalysis:
    """A server that names no requests may still give its hit rate."""
    found.servers = [
        ServerUse(server=each.server, hit_rate=each.cache_hit_rate)
        for each in server_summaries(run)
        if each.cache_hit_rate is not None
    ]
    if len(found.servers) == len(run.servers) == 1:
        found.hit_rate = found.servers[0].hit_rate
    return found
