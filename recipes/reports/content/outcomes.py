"""What a change did for those who send requests: in all, against the limits, by tenant and by
server. It is worded for a reader who does not know the engine."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import NO_USER, counted, milliseconds, percent
from engine_bridge.telemetry.limits import Limit, LimitStatus
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import WAITS_FROM_ARRIVAL, Window
from recipes.judge.before_after import TrafficPairing
from recipes.judge.intervals import USUAL_TAIL
from recipes.kinds.compare import ARMS, Compared
from recipes.reports.content.coverage import some_names
from recipes.reports.document import TONES, Block, Column, Phrase, Section, Table, Tone
from recipes.results import figures

_TENANTS = 20
_NOTABLE = 0.05  # a smaller change is not called better or worse, however sure
_WAITS = {
    "ttft_p50_ms": "the typical wait for the first token",
    "ttft_p99_ms": "the slowest 1% of waits for the first token",
    "itl_p50_ms": "the typical pause between tokens",
    "itl_p99_ms": "the slowest 1% of pauses between tokens",
    "itl_max_ms": "the longest pauses between tokens",
    "e2e_p50_ms": "the typical time for a whole reply",
    "e2e_p99_ms": "the slowest 1% of whole replies",
}
_OF_TENANTS = {"ttft_p99_ms": "first token", "tpot_p99_ms": "mean pause"}
_OF_SERVERS = {"ttft_p99_ms": "first token", "itl_p99_ms": "pause"}
_BEFORE_AFTER = "Each figure is before → after, and each time is that of the slowest 1%."
_GLOSSARY = (
    "Elsewhere on this page, TTFT is the wait for the first token, ITL a pause between tokens, "
    "TPOT a reply's mean pause, E2E the whole reply, and p99 the time that 99% stay within."
)
_MARKED = "A change is marked only where it is over 5% and beyond chance."


class Outcomes:
    def __init__(self, compared: Compared, whole: TrafficPairing, limits: Sequence[Limit]) -> None:
        self._compared, self._whole, self._limits = compared, whole, limits
        self._sides = whole.before.whole, whole.after.whole

    def in_short(self) -> Iterator[Phrase]:
        """The waits that surely changed."""
        found: dict[str, list[str]] = {"better": [], "worse": []}
        for name, (old, new) in self._waits.items():
            if word := _direction(self._whole, name, len(_WAITS))[0]:
                found[word].append(f"{_WAITS[name]}, {figures.from_to(name, old, new)}")
        for word, changes in found.items():
            if changes:
                yield Phrase(f"{word.capitalize()}: {'; '.join(changes)}.", TONES[word])
        if not any(found.values()):
            yield Phrase("Over all requests, no wait changed by more than chance could explain.")

    def waits(self) -> Section:
        rows: list[list[str | Phrase]] = []
        for name, (old, new) in self._waits.items():
            word, tone = _direction(self._whole, name, len(_WAITS))
            word = word or ("not certain" if abs(new / old - 1) > _NOTABLE else "about the same")
            times = *map(milliseconds, (old, new)), figures.signed_time(new - old)
            label = _WAITS[name].removeprefix("the ").capitalize()
            rows.append([label, *times, Phrase(word, tone)])
        if any(side.requests for side in self._sides):
            counts = (figures.count(side.requests) for side in self._sides)
            pairs = zip(self._sides, self._cut_off, strict=True)
            failed = (_share_failed(side.lost + cut_off, side.requests) for side, cut_off in pairs)
            label = "Failed, refused or cut off" if any(self._cut_off) else "Failed or refused"
            rows += [["Requests", *counts, "", ""], [label, *failed, "", ""]]
        columns = [Column("", False), *map(Column, (*ARMS, "change")), Column("", False)]
        how = f"Times are the servers' own, without the network. {_MARKED} {_GLOSSARY}"
        return Section("What users waited", [Table(columns, rows), Phrase(how, "dim")])

    def attainment(self) -> Section:
        rows: list[list[str | Phrase]] = [
            [figures.limit_words(limit), *(c for s in self._sides for c in _standing(limit, s))]
            for limit in self._limits
        ]
        titles = (*(title for arm in ARMS for title in (arm, "within it")),)
        table = Table([Column("limit", numeric=False), *map(Column, titles)], rows)
        how = "A limit on a p99 is met if 99% are within it. A failed request is not within it."
        return Section("Limits", [table, Phrase(how, "dim")] if rows else [])

    def tenants(self) -> Section:
        blocks: list[Block] = []
        if self._tenants:
            blocks = [*self._breakdown("tenant", self._tenants, _OF_TENANTS, self._tenant_limits)]
            if left := len(self._requests) - len(self._tenants):
                blocks.append(Phrase(f"Left out: {counted(left, 'smaller tenant')}.", "dim"))
            if len(self._tenant_limits) < len(self._limits):
                words = "Limits on token gaps, steps and totals are not known by tenant."
                blocks.append(Phrase(words, "dim"))
        return Section("By tenant", blocks)

    def servers(self) -> Section:
        blocks = self._breakdown("server", self._servers, _OF_SERVERS, self._server_limits)
        return Section("By server", list(blocks) if self._servers else [])

    def as_json(self) -> dict[str, Any]:
        """The figures of the sections on limits, tenants and servers."""
        return {
            "limits": [_limit_json(limit, self._whole) for limit in self._limits],
            "by_tenant": _parts_json("tenant", self._tenants, _OF_TENANTS, self._tenant_limits),
            "by_server": _parts_json("server", self._servers, _OF_SERVERS, self._server_limits),
        }

    def conclusion(self) -> Iterator[Phrase]:
        for limit in self._limits:
            yield _limit_phrase(limit, *(limit.standing(side) for side in self._sides))
        for arm, count in zip(ARMS, self._cut_off, strict=True):
            if count:
                words = (
                    f"{arm.capitalize()}, a server stopped with {counted(count, 'request')} open."
                )
                yield Phrase(words, "bad")
        tests = len(self._tenants) * len(_OF_TENANTS)
        worse = [
            name
            for name, own in self._tenants.items()
            if any(_direction(own, metric, tests)[0] == "worse" for metric in _OF_TENANTS)
        ]
        if worse:
            yield Phrase(f"Tenants that wait longer now: {some_names(worse)}.", "warn")
        beyond = [
            name
            for name, own in self._tenants.items()
            if any(each.standing(own.after.whole).is_surely_broken for each in self._tenant_limits)
        ]
        if beyond:
            yield Phrase(f"Tenants that miss a limit now: {some_names(beyond)}.", "warn")

    @property
    def _cut_off(self) -> list[int]:
        return [run.windows.cut_off for run in self._compared.runs]

    @cached_property
    def _waits(self) -> dict[str, tuple[float, float]]:
        changes = {name: self._whole.change(name) for name in _WAITS}
        return {name: change[:2] for name, change in changes.items() if change}

    @cached_property
    def _requests(self) -> Counter[str | None]:
        found = Counter[str | None]()
        for run in self._compared.runs:
            found.update({client.user: client.requests for client in run.clients()})
        return +found

    @cached_property
    def _tenants(self) -> dict[str, TrafficPairing]:
        """Those with the most requests. Empty if no request named one."""
        users = [user for user, _ in self._requests.most_common(_TENANTS)]
        if users == [None]:
            return {}
        return {NO_USER if u is None else u: self._compared.of_tenant(u) for u in users}

    @cached_property
    def _servers(self) -> dict[str, TrafficPairing]:
        is_fleet = any(run.is_fleet for run in self._compared.runs)
        return self._compared.by_server() if is_fleet else {}

    @property
    def _server_limits(self) -> list[Limit]:
        return [limit for limit in self._limits if limit.definition.family]

    @property
    def _tenant_limits(self) -> list[Limit]:
        return [e for e in self._limits if e.definition.family in (*WAITS_FROM_ARRIVAL, "tpot")]

    def _breakdown(
        self,
        noun: str,
        parts: Mapping[str, TrafficPairing],
        metrics: Mapping[str, str],
        limits: Sequence[Limit],
    ) -> Iterator[Block]:
        tests = len(parts) * len(metrics)
        rows: list[list[str | Phrase]] = []
        within: list[list[str | Phrase]] = []
        for name, own in parts.items():
            sides = own.before.whole, own.after.whole
            counts = " → ".join(figures.count(side.requests) for side in sides)
            rows.append([name, counts, *(_moved(own, metric, tests) for metric in metrics)])
            within.append([name, *(_shares_within(limit, *sides) for limit in limits)])
        first = Column(noun, numeric=False)
        yield Table([first, Column("requests", spare=True), *map(Column, metrics.values())], rows)
        if limits:
            titles = (f"within {_bound(limit)}" for limit in limits)
            yield Table([first, *map(Column, titles)], within)
        yield Phrase(f"{_BEFORE_AFTER} {_MARKED}", "dim")


def _parts_json(
    noun: str,
    parts: Mapping[str, TrafficPairing],
    metrics: Collection[str],
    limits: Sequence[Limit],
) -> list[dict[str, Any]]:
    tests = len(parts) * len(metrics)
    return [
        {
            noun: name,
            "requests": _both_sides(own, lambda side: side.requests),
            "metrics": {
                metric: _both_sides(own, METRICS[metric].of)
                | {"outcome": _direction(own, metric, tests)[0] or None}
                for metric in metrics
            },
            "limits": [_limit_json(limit, own) for limit in limits],
        }
        for name, own in parts.items()
    ]


def _limit_json(limit: Limit, pairing: TrafficPairing) -> dict[str, Any]:
    def standing(side: Window) -> dict[str, Any]:
        status = limit.standing(side)
        return {name: getattr(status, name) for name in ("value", "met", "samples", "misses")}

    about = {"limit": figures.limit_words(limit), "metric": limit.metric, "threshold": limit.value}
    return about | _both_sides(pairing, standing)


def _both_sides(pairing: TrafficPairing, figure: Callable[[Window], object]) -> dict[str, Any]:
    return {"before": figure(pairing.before.whole), "after": figure(pairing.after.whole)}


def _direction(pairing: TrafficPairing, metric: str, tests: int) -> tuple[str, Tone]:
    """`better`, `worse` or nothing. Chance marks any of the `tests` at most 1 time in 20."""
    if change := pairing.change(metric):
        estimate = replace(change[2], tail=USUAL_TAIL / tests)
        if estimate.interval and abs(estimate.value) > _NOTABLE:
            if estimate.interval[1] < 0:
                return "better", "good"
            if estimate.interval[0] > 0:
                return "worse", "bad"
    return "", "plain"


def _moved(pairing: TrafficPairing, metric: str, tests: int) -> Phrase:
    old, new = (METRICS[metric].of(side.whole) for side in (pairing.before, pairing.after))
    word, tone = _direction(pairing, metric, tests)
    return Phrase(f"{milliseconds(old)} → {milliseconds(new)}{word and f', {word}'}", tone)


def _bound(limit: Limit) -> str:
    name = limit.definition.label.rpartition(" ")[0]
    return f"{name} {figures.figure(limit.metric, limit.value)}"


def _share_failed(failed: float, requests: float) -> str:
    """With the count, as a few among many round to 0%."""
    share = percent(ratio(failed, requests))
    return f"{figures.count(failed)} ({share})" if failed else share


def _share_within(status: LimitStatus) -> str:
    """Never rounded up to a share that would have met the limit."""
    if not (total := max(status.samples, status.misses)):
        return "-"
    return f"{(total - status.misses) * 1000 // total / 10:g}%"


def _standing(limit: Limit, window: Window) -> list[str | Phrase]:
    status = limit.standing(window)
    if status.met is None:
        return ["not measured", "-"]
    word = "met" if status.met else "missed"
    value = figures.figure(limit.metric, status.value)
    return [Phrase(f"{value}, {word}", "good" if status.met else "bad"), _share_within(status)]


def _shares_within(limit: Limit, *sides: Window) -> Phrase:
    old, new = (limit.standing(side) for side in sides)
    text = f"{_share_within(old)} → {_share_within(new)}"
    return Phrase(f"{text}, missed", "bad") if new.met is False else Phrase(text)


def _limit_phrase(limit: Limit, old: LimitStatus, new: LimitStatus) -> Phrase:
    words = figures.limit_words(limit)
    if old.met is None or new.met is None:
        return Phrase(f"{words}: not measured on both sides.", "dim")
    verdict = {
        (True, True): "met before and after",
        (False, True): "missed before, and met now",
        (True, False): "met before, and missed now",
        (False, False): "missed before and after",
    }[old.met, new.met]
    if old.samples and new.samples:
        unit = "steps" if limit.definition.source == "steps" else "requests"
        unit = "tokens" if limit.definition.family == "itl" else unit
        verdict += f" ({_share_within(old)} → {_share_within(new)} of {unit} within it)"
    return Phrase(f"{words}: {verdict}.", "good" if new.met else "bad")
