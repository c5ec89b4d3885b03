"""The report of who causes stalls and queues, and who suffers them."""

from collections.abc import Iterator, Sequence

from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import milliseconds, number, whole_percent
from recipes.judge.clients import Client
from recipes.reports.content.coverage import left_out
from recipes.reports.document import Block, Column, Phrase, Report, Section, Table
from recipes.results import figures
from recipes.stored import StoredRun

_SERVERS_NAMED = 3
COUNTED = "Stall time counts once for each decoding request that a step with a prompt held up."
BLAMED = (
    "Queue time is blamed on those who held the batch slots, the KV pool or the prompt tokens "
    "meanwhile, a user's own requests included."
)


def clients_report(run: StoredRun, found: Sequence[Client], limit: int) -> Report:
    shown = found[:limit]
    sections = [
        Section("Load and stall time", [_load_table(shown, found), Phrase(COUNTED, "dim")]),
        Section("Queue time", [_queue_table(shown, found), Phrase(BLAMED, "dim")]),
        Section("Latency, as the engine saw it", [_latency_table(shown)]),
    ]
    if run.is_fleet:
        sections.append(Section("Where each caused its stall time", [_servers_table(shown)]))
    return Report(
        title=f"Clients of {run.name}",
        facts=figures.machine(run.record.model, run.record.device),
        simulated=run.record.simulated,
        sections=sections if found else [],
        conclusion=[*_conclusion(found, limit), *left_out(run)],
    )


def _load_table(shown: Sequence[Client], everyone: Sequence[Client]) -> Table:
    caused = sum(client.stall_caused_ms for client in everyone)
    suffered = sum(client.stall_suffered_ms for client in everyone)
    rows: list[list[str | Phrase]] = [
        [
            client.name,
            figures.count(client.requests),
            *map(number, (client.prompt_tokens, client.output_tokens)),
            _with_share(client.stall_caused_ms, caused),
            _with_share(client.stall_suffered_ms, suffered),
        ]
        for client in shown
    ]
    titles = ("requests", "prompt tok", "output tok", "caused", "suffered")
    return Table([Column("user", numeric=False), *map(Column, titles)], rows)


def _queue_table(shown: Sequence[Client], everyone: Sequence[Client]) -> Table:
    caused = sum(client.queue_caused_ms for client in everyone)
    suffered = sum(client.queue_suffered_ms for client in everyone)
    rows: list[list[str | Phrase]] = [
        [
            client.name,
            _with_share(client.queue_caused_ms, caused),
            _with_share(client.queue_suffered_ms, suffered),
            milliseconds(_mean_queue_ms(client)),
            whole_percent(client.cache_hit_rate),
        ]
        for client in shown
    ]
    titles = ("caused", "suffered", "a request", "cache hits")
    return Table([Column("user", numeric=False), *map(Column, titles)], rows)


def _mean_queue_ms(client: Client) -> float:
    return client.queue_suffered_ms / max(client.requests, 1)


def _servers_table(shown: Sequence[Client]) -> Table:
    rows: list[list[str | Phrase]] = []
    for client in shown:
        by_server = client.stall_caused_ms_by_server
        most = [
            f"{server} {whole_percent(ms / client.stall_caused_ms)}"
            for server, ms in list(by_server.items())[:_SERVERS_NAMED]
            if ms and client.stall_caused_ms
        ]
        rows.append([client.name, figures.count(len(by_server)), ", ".join(most) or "-"])
    return Table([Column("user", False), Column("servers used"), Column("most on", False)], rows)


def _with_share(ms: float, total_ms: float) -> str:
    return f"{milliseconds(ms)} {whole_percent(ratio(ms, total_ms)):>4}"


def _latency_table(shown: Sequence[Client]) -> Table:
    titles = ("TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99", "E2E p99")
    rows: list[list[str | Phrase]] = [
        [
            client.name,
            *(milliseconds(getattr(client, f"{t.lower().replace(' ', '_')}_ms")) for t in titles),
            Phrase(figures.count(client.failed), "bad" if client.failed else "plain"),
        ]
        for client in shown
    ]
    return Table([Column("user", numeric=False), *map(Column, (*titles, "failed"))], rows)


def _conclusion(found: Sequence[Client], limit: int) -> Iterator[Block]:
    if not found:
        yield Phrase("No request was recorded here; only an engine's own events name requests.")
        return
    if len(found) > limit:
        yield Phrase(f"{len(found) - limit:,} more caused less; --limit shows them.", "dim")
    yield clients_summary(found)


def clients_summary(found: Sequence[Client]) -> Phrase:
    if [client.user for client in found] == [None]:
        return Phrase("No request named a user; clients can send `user` in the request's body.")
    stalled = sum(client.stall_caused_ms for client in found)
    queued = sum(client.queue_caused_ms for client in found)
    if queued > stalled:
        return Phrase(_queue_summary(found, queued))
    if caused := stalled:
        culprit = max(found, key=lambda client: client.stall_caused_ms)
        victim = max(found, key=lambda client: client.stall_suffered_ms)
        share = ratio(culprit.requests, sum(client.requests for client in found))
        return Phrase(
            f"{culprit.name} caused {whole_percent(culprit.stall_caused_ms / caused)} of the stall "
            f"time with {whole_percent(share)} of the requests. {victim.name} suffered the most."
        )
    return Phrase("No prompt held a decode up.", "good")


def _queue_summary(found: Sequence[Client], queued_ms: float) -> str:
    culprit = max(found, key=lambda client: client.queue_caused_ms)
    share = ratio(culprit.requests, sum(client.requests for client in found))
    told = (
        f"{culprit.name} caused {whole_percent(culprit.queue_caused_ms / queued_ms)} of the queue "
        f"time with {whole_percent(share)} of the requests."
    )
    others = (client for client in found if client is not culprit and client.queue_suffered_ms)
    if victim := max(others, key=lambda client: client.queue_suffered_ms, default=None):
        told += (
            f" Of the others, {victim.name} waited the most: "
            f"{milliseconds(_mean_queue_ms(victim))} a request."
        )
    return told
