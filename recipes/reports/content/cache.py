"""The report of why the prefix cache missed, and of what a larger pool would hit."""

from collections.abc import Iterator, Sequence

from engine_bridge.support.display import NO_USER, counted, number, percent, rough_time
from engine_bridge.support.display import whole_percent as share
from recipes.reports.content.coverage import left_out, some_names
from recipes.reports.content.timeline import clock_ticks
from recipes.reports.document import Block, Column, Phrase, Plot, Report, Section, Series, Table
from recipes.results import figures
from recipes.results.cache import CacheAnalysis, CacheUse, MissCause
from recipes.stored import StoredRun

# Each cause's title, and what it means.
CAUSES: dict[MissCause, tuple[str, str]] = {
    "new": ("new", "no earlier request had them"),
    "evicted": ("evicted", "computed before, then pushed out of the pool"),
    "computing": ("computing", "another request was still computing them"),
    "elsewhere": ("elsewhere", "on another server or replica"),
    "unusable": ("unusable", "after a restart or reset, or with no recurrent state saved"),
    "caching_off": ("caching off", "computed before, with prefix_caching off"),
}
_REMEDIES: dict[MissCause, str] = {
    "computing": "Prompts that share a new prefix arrive together; send one ahead of the rest.",
    "elsewhere": "Route each session or prefix to one server.",
    "caching_off": "Turn prefix_caching on.",
}
_NOTICEABLE = 0.02  # of the prompt tokens
_ROWS = 7
_SIZES = {"1/16": 1 / 16, "1/4": 0.25, "half": 0.5, "as it is": 1.0, "twice": 2.0, "4 times": 4.0}


def cache_report(run: StoredRun, found: CacheAnalysis, limit: int) -> Report:
    sections = [
        Section("Misses", list(_causes(found))),
        Section("Another pool size", [*_sizes(found), *curve_plot(found)]),
        Section("By tenant", list(_tenants(found, limit))),
        Section("By server", list(_servers(found))),
        Section("Over time", list(time_plot(found))),
    ]
    pool = [f"a pool of {found.kv_tokens:,} tokens for each replica"] if found.kv_tokens else []
    trials = ["all trials together"] if run.has_trials else []
    return Report(
        title=f"Prefix cache of {run.name}",
        facts=[*figures.machine(run.record.model, run.record.device), *pool, *trials],
        simulated=run.record.simulated,
        sections=[section for section in sections if section.blocks],
        conclusion=[*cache_summary(found), *(left_out(run) if found.requests else ())],
    )


def cache_summary(found: CacheAnalysis) -> Iterator[Phrase]:
    if not found.requests:
        told = "" if found.hit_rate is None else f"The hit rate was {percent(found.hit_rate)}. "
        yield Phrase(
            f"{told}No request's start is recorded here, and only requests can explain a miss. "
            "Our engine and vLLM with the plug-in record them."
        )
        return
    hits = (
        f"{percent(found.hit_rate)} of {number(found.prompt_tokens)} prompt tokens were cache "
        f"hits, in {counted(found.requests, 'request')}."
    )
    if found.misses is None:
        yield Phrase(hits)
        yield Phrase(
            "This recording holds no prefixes, so it cannot say why tokens were missed, or what "
            "another pool would hit. Upgrade stepdeck on the server, and record again.",
            "warn",
        )
        return
    yield Phrase(f"{hits} Their server had computed {percent(found.reusable_rate)} before.")
    yield Phrase(" ".join(_advice(found)))
    yield from (Phrase(text, "warn") for text in _caveats(found))


def _advice(found: CacheAnalysis) -> Iterator[str]:
    rates = {cause: found.miss_rate(cause) or 0.0 for cause in CAUSES if cause != "new"}
    causes = sorted((c for c in rates if rates[c] >= _NOTICEABLE), key=lambda c: -rates[c])
    if not causes:
        yield "Nearly all that was missed was new, so a larger pool would gain little."
    for cause in causes:
        if cause != "evicted":
            yield f"{share(rates[cause])} were missed as {CAUSES[cause][0]}: {CAUSES[cause][1]}."
            yield from [_REMEDIES[cause]] if cause in _REMEDIES else []
            continue
        told = f"{share(rates[cause])} had been evicted"
        if found.evicted_after_s is not None and found.wanted_after_s is not None:
            after, wanted = rough_time(found.evicted_after_s), rough_time(found.wanted_after_s)
            told += (
                f", typically {after} after their last use, and were wanted again after {wanted}"
            )
        yield f"{told}."
        blamed = sum(tenant.evicted_by_it or 0 for tenant in found.tenants)
        most = max(found.tenants, key=lambda tenant: tenant.evicted_by_it or 0)
        if blamed and len(found.tenants) > 1:
            part = share((most.evicted_by_it or 0) / blamed)
            yield f"The tokens of {most.user or NO_USER} pushed out the most, {part}."
        if found.curve:
            yield f"Twice the pool would hit {_forecast(found, 2)}."


def _forecast(found: CacheAnalysis, factor: float) -> str:
    """A hybrid model's is a range, since the room that its layers take is only estimated."""
    rate, error = found.hit_rate_at(factor), found.curve_error
    if not (found.hybrid and error) or rate is None:
        return percent(rate)
    if factor == 1 and not found.miss_rate("caching_off"):
        return percent(found.hit_rate)
    return f"{100 * max(rate - error, 0):.0f}-{share(min(rate + error, 1))}"


def _caveats(found: CacheAnalysis) -> Iterator[str]:
    if found.miss_rate("caching_off"):
        yield "The other pool sizes are with prefix_caching on."
    elif not found.curve:
        yield (
            "No other pool size is forecast, because the model of the cache misses this "
            "recording's own hit rate. A reset, preemptions, offloaded KV or a hybrid model can "
            "cause this."
        )
    if found.curve and (older := found.older_tokens / found.prompt_tokens) > _NOTICEABLE:
        yield (
            f"{share(older)} of the prompt tokens were last used before the recording or long "
            "before the range, so the curve guesses at those. A longer one would do better."
        )
    if len(groups := found.hash_key_groups) > 1:
        yield (
            f"{some_names([each[0] for each in groups])} have different hash keys, so what one had "
            "cached counts as new on another. Give every server the same STEPDECK_HASH_KEY."
        )
    if found.unrecorded_requests:
        yield (
            f"These figures leave out {counted(found.unrecorded_requests, 'request')} of servers "
            "that record no prefixes; upgrade stepdeck on those."
        )


def _causes(found: CacheAnalysis) -> Iterator[Block]:
    rows: list[list[str | Phrase]] = [
        [title, number(found.misses[cause]), percent(found.miss_rate(cause)), meaning]
        for cause, (title, meaning) in CAUSES.items()
        if found.misses and cause in found.misses
    ]
    if rows:
        columns = [Column("cause", False), Column("tokens"), Column("of all"), Column("", False)]
        yield Table(columns, rows)


def _sizes(found: CacheAnalysis) -> Iterator[Block]:
    if found.kv_tokens and found.curve:
        factors = _SIZES.values()
        yield Table(
            [Column("pool", numeric=False), *map(Column, _SIZES)],
            [
                ["tokens", *(number(round(found.kv_tokens * each)) for each in factors)],
                ["hit rate", *(_forecast(found, each) for each in factors)],
            ],
        )


def curve_plot(found: CacheAnalysis, rows: int = _ROWS) -> Iterator[Plot]:
    if found.kv_tokens and found.curve:
        points = [(float(each.kv_tokens), 100 * each.hit_rate) for each in found.curve]
        error = f", ±{100 * (found.curve_error or 0):.0f} points" if found.hybrid else ""
        yield Plot(
            *(f"Hit rate by pool size{error}", "tokens; upright is the real pool", "%"),
            [Series("modelled", points, colour="decode")],
            log_x=True,
            x_ticks={size: number(size) for size, _ in points[::2]},
            marks={found.kv_tokens: "the real pool"},
            essential=True,
            rows=rows,
        )


def time_plot(found: CacheAnalysis, rows: int = _ROWS) -> Iterator[Plot]:
    if len(periods := found.periods) < 2:
        return
    hits = [(each.unix_time, 100 * (each.hit_rate or 0)) for each in periods]
    series = [Series("hits", hits, colour="decode")]
    if found.misses is not None:
        reusable = [(each.unix_time, 100 * (each.reusable_rate or 0)) for each in periods]
        series.append(Series("computed before", reusable, joined=False, colour="prefill"))
    ticks = clock_ticks(periods[0].unix_time, periods[-1].unix_time)
    yield Plot("Hit rate", "time of day", "%", series, x_ticks=ticks, essential=True, rows=rows)


def _tenants(found: CacheAnalysis, limit: int) -> Iterator[Block]:
    if not any(tenant.user for tenant in found.tenants):
        return
    shown = found.tenants[:limit]
    table = _use_table("user", [each.user or NO_USER for each in shown], shown, found)
    if blamed := sum(tenant.evicted_by_it or 0 for tenant in found.tenants):
        table.columns.append(Column("pushed out"))
        for row, tenant in zip(table.rows, shown, strict=True):
            row.append(share((tenant.evicted_by_it or 0) / blamed))
    yield table
    if blamed:
        yield Phrase("`pushed out` is its share of the evictions that led to anyone's miss.", "dim")
    if (left := len(found.tenants) - limit) > 0:
        yield Phrase(f"{left:,} more missed fewer tokens; --limit shows them.", "dim")


def _servers(found: CacheAnalysis) -> Iterator[Block]:
    if len(found.servers) > 1 or (found.servers and found.hit_rate is None):
        yield _use_table("server", [each.server for each in found.servers], found.servers, found)


def _use_table(
    title: str, names: Sequence[str], uses: Sequence[CacheUse], whole: CacheUse
) -> Table:
    causes = [cause for cause in CAUSES if cause in (whole.misses or ())]
    columns = [Column(title, False), Column("requests", spare=True), Column("prompt tok")]
    return Table(
        [*columns, Column("hits"), *(Column(CAUSES[cause][0]) for cause in causes)],
        [
            [
                *(name, number(use.requests or None), number(use.prompt_tokens or None)),
                *map(share, (use.hit_rate, *map(use.miss_rate, causes))),
            ]
            for name, use in zip(names, uses, strict=True)
        ],
    )
