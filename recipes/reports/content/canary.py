"""What a switchback adds to a result's report: a row for each server, and the way to roll out."""

from collections.abc import Iterator

from engine_bridge.telemetry.metrics import METRICS
from recipes.reports.document import TONES, Column, Command, Phrase, Section, Table
from recipes.results import figures
from recipes.results.runs import Comparison, RunResult, ServerResult

_MAIN_METRICS = 2  # the rest are dropped first on a narrow screen
_LEGEND = (
    "Each figure is the server's change against its own policy; * marks one that is sure on that "
    "server alone. Load is the requests that it got."
)


def server_sections(result: RunResult) -> Iterator[Section]:
    if len(result.servers) <= 1:
        return
    metrics = list(dict.fromkeys(c.metric for each in result.servers for c in each.comparisons))
    columns = [
        Column("server", numeric=False),
        Column("pairs"),
        Column("left out"),
        *(Column(METRICS[m].label, spare=n >= _MAIN_METRICS) for n, m in enumerate(metrics)),
        Column("load"),
    ]
    rows = [_row(each, metrics) for each in result.servers]
    yield Section("Servers", [Table(columns, rows), Phrase(_LEGEND, "dim")])


def _row(server: ServerResult, metrics: list[str]) -> list[str | Phrase]:
    changes = {each.metric: _change(each) for each in server.comparisons}
    return [
        Phrase(f"{server.server} (dropped out)", "warn") if server.left else server.server,
        f"{server.pairs:,}",
        f"{server.left_out:,}",
        *(changes.get(metric, "-") for metric in metrics),
        "-" if server.load_change is None else figures.change(server.load_change),
    ]


def _change(found: Comparison) -> Phrase:
    if found.outcome in ("better", "worse"):
        return Phrase(f"{figures.change(found.change)}*", TONES[found.outcome])
    return Phrase(figures.change(found.change))


def rollout_sections(result: RunResult) -> Iterator[Section]:
    if result.rollout:
        has_price = any(advice.action == "trade_off" for advice in result.advice.values())
        title = "To roll it out, if the gain is worth the price" if has_price else "To roll it out"
        yield Section(title, [Command(result.rollout)])
