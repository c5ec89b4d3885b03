"""The report of a fleet's servers, a row for each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from engine_bridge.protocol.policy import spell, spell_assignments
from engine_bridge.support.display import counted, milliseconds, number, percent, whole_percent
from recipes.kinds.servers import ServerSummary
from recipes.reports.content.coverage import some_names
from recipes.reports.document import Block, Bullets, Column, Phrase, Report, Section, Table
from recipes.results import figures
from recipes.stored import StoredRun


def servers_report(run: StoredRun, servers: Sequence[ServerSummary]) -> Report:
    sections = [
        Section("Load and latency, as each engine saw it", list(load_and_latency(servers))),
        Section("Version and policy", list(_setups(servers))),
    ]
    return Report(
        title=f"Servers of {run.name}",
        facts=[
            counted(len(servers), "server"),
            *figures.machine(run.record.model, run.record.device),
        ],
        simulated=run.record.simulated,
        sections=sections if servers else [],
        conclusion=list(troubles(servers)) if servers else [Phrase("No server was recorded here.")],
    )


def load_and_latency(servers: Sequence[ServerSummary]) -> Iterator[Block]:
    columns = [
        Column("server", numeric=False),
        Column("req/s"),
        Column("out tok/s", spare=True),
        Column("TTFT p50", spare=True),
        *map(Column, ("TTFT p99", "ITL p99", "stalled", "hits")),
    ]
    rows: list[list[str | Phrase]] = [
        [
            each.server,
            *map(number, (each.requests_per_s, each.output_tokens_per_s)),
            *map(milliseconds, (each.ttft_p50_ms, each.ttft_p99_ms, each.itl_p99_ms)),
            percent(each.stall_share),
            whole_percent(each.cache_hit_rate),
        ]
        for each in servers
    ]
    yield Table(columns, rows)
    yield Phrase("stalled: decoding time spent beside a prompt. hits: prompt tokens cached.", "dim")
    if scraped := [each.server for each in servers if each.source == "metrics"]:
        how = "no steps, and latencies only as fine as its buckets"
        yield Phrase(f"From /metrics, which has {how}: {some_names(scraped)}.", "dim")


def troubles(servers: Sequence[ServerSummary]) -> Iterator[Phrase]:
    """What the table's figures do not show."""
    for each in servers:
        for finding in each.findings:
            remedy = f"Try {spell_assignments(finding.remedy)}" if finding.remedy else ""
            sentences = [f"{finding.title}: {finding.evidence}", remedy, finding.note]
            text = " ".join(f"{s[0].upper()}{s[1:].rstrip('.')}." for s in sentences if s)
            yield Phrase(f"{each.server}. {text}", "bad")
    for each in servers:
        # Plain /metrics has no boot id, so each recorder begins a boot of its own.
        restarted = "or its recorder restarted" if each.source == "metrics" else "restarted"
        told = [
            "never answered" if not each.boots else None,
            "was idle" if each.boots and not each.source else None,
            f"{restarted} {counted(each.boots - 1, 'time')}" if each.boots > 1 else None,
            f"failed {counted(each.failed, 'request')}" if each.failed else None,
            "has events that were never stored" if each.event_gaps else None,
            f"was last seen {each.state} ({each.problem})" if each.problem else None,
        ]
        if any(told):
            yield Phrase(f"{each.server} {'; '.join(filter(None, told))}.", "warn")


def _setups(servers: Sequence[ServerSummary]) -> Iterator[Block]:
    """Servers that are alike share a line, which has only the policy keys on which any differ."""
    policies = [each.policy for each in servers if each.policy]
    shared = _shared_keys(policies)
    machines = Counter((each.model, each.device) for each in servers if each.boots)
    alike: dict[str, list[str]] = {}
    for each in (each for each in servers if each.boots):
        own = {key: value for key, value in (each.policy or {}).items() if key not in shared}
        setup = [
            figures.engine_and_version(each.engine, each.version),
            *(figures.machine(each.model, each.device) if len(machines) > 1 else ()),
            spell_assignments(own) if each.policy else "policy unknown",
        ]
        alike.setdefault(", ".join(filter(None, setup)), []).append(each.server)
    if alike:
        yield Bullets([Phrase(f"{', '.join(names)}: {setup}") for setup, names in alike.items()])
    if shared:
        yield Phrase(f"Common to every policy at the end: {spell_assignments(shared)}", "dim")


def _shared_keys(policies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        key: value
        for key, value in (policies[0] if policies else {}).items()
        if all(key in other and spell(other[key]) == spell(value) for other in policies)
    }
