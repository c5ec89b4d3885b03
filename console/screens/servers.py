"""A fleet's first screen: a row for each server."""

from collections import Counter
from collections.abc import Callable
from typing import ClassVar, get_args

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.listing import Listing
from console.screens.messages import EditPolicy, EnterServer
from console.session.feed import FleetFeed
from console.session.workspace import Workspace
from console.widgets.bars import policy_words
from console.widgets.canvas import Canvas, hint
from console.widgets.findings import title_of
from console.widgets.table import ListColumn, ListTable
from engine_bridge.support.display import milliseconds, number, whole_percent
from engine_bridge.support.version import VERSION
from recipes.monitor.alerts import NOT_ANSWERING
from recipes.monitor.fleet import POLICY_DIFFERS, SKEWED, SLOW
from recipes.monitor.server_rows import Condition, ServerRow
from recipes.monitor.view import LATENCY_WINDOW_S
from recipes.reports.render.lines import Line, Part, fitting, wrapped
from recipes.results.figures import engine_and_version

_STATE_STYLES = {"dead": "bold failure", "up": "ok", "in test": "accent"} | dict.fromkeys(
    ("slow", "lagging", "twice", "version"), "pressure"
)
_IN_A_WORD = {SLOW: "slow", SKEWED: "skew", POLICY_DIFFERS: "policy", NOT_ANSWERING: "outage"}
_EXPLAINED = {
    "metrics": "It gives only /metrics, so it has no steps and no policy.",
    "version": f"It runs another version of stepdeck than this one, {VERSION}.",
    "in test": "A run holds its policy, and will put the earlier one back.",
    "twice": "It is another address of a server that is listed already.",
    "left": "It left the fleet during this run.",
}


def server_column() -> ListColumn[ServerRow]:
    return ListColumn(
        "server", 15, lambda row: row.name, lambda row: row.name, grow=22, is_name=True
    )


def policy_cell(row: ServerRow) -> Part:
    differs = any(finding.title == POLICY_DIFFERS for finding in row.findings)
    return (", ".join(policy_words(row.policy)), "pressure" if differs else "")


def _state(row: ServerRow) -> Part:
    return (row.condition, _STATE_STYLES.get(row.condition, "muted"))


def _findings(row: ServerRow) -> Part:
    if not row.findings:
        return ""
    first = row.findings[0]
    titles = sorted((finding.title for finding in row.findings), key=lambda t: t not in _IN_A_WORD)
    names = ", ".join(_IN_A_WORD.get(title, title) for title in titles)
    return (f"{'✗' if first.severity == 'failure' else '▲'} {names}", first.severity)


def _figure(
    title: str, name: str, show: Callable[[float | None], str], width: int, drop_order: int
) -> ListColumn[ServerRow]:
    def value(row: ServerRow) -> float | None:
        return row.figures.get(name)

    return ListColumn(title, width, lambda row: show(value(row)), value, True, 0, drop_order)


class ServersScreen(Listing):
    HELP = (
        f"Figures cover the last {LATENCY_WINDOW_S:.0f} s, or all of a stored run. `stall` is the "
        "share of decoding time that prompts held up, and `hit` the prefix cache's. A server is "
        "`slow` when its steps take longer than the same work does on servers like it; `lagging` "
        "when its replies are late; `metrics` when it gives only /metrics; `version` when it runs "
        "another stepdeck. 2, 3 and 9 open the server under the cursor on that screen."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="This server's own screens; esc comes back"),
        Binding(
            "r", "roll_out", "Roll out", tooltip="Canary or roll out a change, or this row's remedy"
        ),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        gravity = {name: -rank for rank, name in enumerate(get_args(Condition))}
        columns: list[ListColumn[ServerRow]] = [
            server_column(),
            ListColumn("state", 7, _state, lambda row: gravity[row.condition], grow=3),
            _figure("req/s", "requests_per_s", number, 6, 0),
            _figure("tok/s", "output_tokens_per_s", number, 6, 6),
            _figure("run", "running", number, 5, 5),
            _figure("wait", "waiting", number, 5, 2),
            _figure("KV", "kv_use", whole_percent, 4, 7),
            _figure("TTFT p50", "ttft_p50_ms", milliseconds, 9, 9),
            _figure("TTFT p99", "ttft_p99_ms", milliseconds, 9, 0),
            _figure("ITL p50", "itl_p50_ms", milliseconds, 8, 8),
            _figure("ITL p99", "itl_p99_ms", milliseconds, 8, 0),
            _figure("stall", "stall_share", whole_percent, 6, 0),
            _figure("hit", "cache_hit_rate", whole_percent, 4, 1),
            ListColumn("policy", 12, policy_cell, policy_cell, grow=30, drop_order=3),
            ListColumn("findings", 10, _findings, lambda row: len(row.findings), grow=40),
        ]
        self.table: ListTable[ServerRow] = ListTable(columns, lambda row: row.name)
        self._filtered = self.source.fleet
        self._about = Canvas(id="server", classes="panel")

    def body(self) -> ComposeResult:
        yield self.table.add_class("panel")
        yield self._about

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "roll_out":
            return self.workspace.can_roll_out
        return super().check_action(action, parameters)

    def draw(self) -> None:
        if (fleet := self.source.fleet) is None:
            return
        if fleet is not self._filtered:  # a filter belongs to the fleet that it was typed for
            self._filtered, self.words = fleet, ()
        everyone = fleet.table.rows if fleet.table else []
        rows = [row for row in everyone if self._is_wanted(row)]
        counts = Counter(row.condition for row in everyone)
        title = " · ".join(["Servers", *(f"{n:,} {name}" for name, n in counts.most_common())])
        self.table.retitle(self.titled(title))
        self.table.total = fleet.table.total if fleet.table and rows else None
        self.table.fill(rows, self._why_empty(fleet))
        row = self.table.current
        self._about.retitle(row.name if row else "")
        lines = [[(f"✗ {problem}", "failure")] for problem in self._problems(fleet) if rows]
        self._about.show([*lines, *self._described(row)] if row else [])

    def _is_wanted(self, row: ServerRow) -> bool:
        found = [each.title for each in row.findings]
        facts = row.name, row.condition, row.engine, row.version, row.model, row.device
        return self.matches(*facts, *policy_words(row.policy), *found)

    def _problems(self, fleet: FleetFeed) -> list[str]:
        alerts = self.workspace.alert_problem if fleet.is_live else None
        return [problem for problem in (fleet.problem, alerts) if problem]

    def _why_empty(self, fleet: FleetFeed) -> Line:
        if fleet.table and fleet.table.rows:
            return self.no_match()
        if fleet.problem:
            return [(f"✗ {fleet.problem}", "failure")]
        if fleet.table is None:
            return hint("Looking for the servers…" if fleet.is_live else "Reading the run…")
        return hint("No server is listed just now. Any that appears will show here.")

    def _described(self, row: ServerRow) -> list[Line]:
        width = self._about.size.width or 78
        engine = engine_and_version(row.engine, row.version)
        model = row.model and row.model.removeprefix("simulated:")
        facts = [*policy_words(row.policy), engine, model, row.device]
        lines: list[Line] = [[(f"✗ {row.problem}", "failure")]] if row.problem else []
        for finding in row.findings:
            remedy = [(f"  {finding.assignments}", "accent")] if finding.remedy else []
            lines.append([title_of(finding, ": "), finding.evidence, *remedy])
            if finding.note and (self.has_class("-tall") or len(row.findings) == 1):
                lines.append([(f"  {finding.note}.", "muted")])
        if row.unwatchable:
            lines.append([(f"▲ {row.unwatchable}", "pressure")])
        if explained := _EXPLAINED.get(row.condition):
            lines.append([(explained, "muted")])
        head = fitting(width, ([(fact, "muted")] for fact in facts if fact), " · ")
        return [*([head] if head else []), *(r for line in lines for r in wrapped(line, width, 2))]

    def action_open(self) -> None:
        self.open_on("live")

    def open_on(self, tab: str) -> None:
        if row := self.table.current:
            self.app.post_message(EnterServer(row.name, tab))

    def action_roll_out(self) -> None:
        row = self.table.current
        remedies = [finding.remedy for finding in row.findings if finding.remedy] if row else []
        self.post_message(EditPolicy(remedies[0] if remedies else {}))
