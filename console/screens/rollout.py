"""One change for the whole fleet: canary it, roll it out, and see what happened on each server."""

from collections.abc import Mapping
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import saying_errors
from console.screens.offering import (
    CHANGE_HINT,
    KEY_SUGGESTIONS,
    ChangeOffering,
    Location,
    change_in,
)
from console.screens.policy import METHOD_KEYS
from console.screens.prompt import split_words
from console.screens.servers import policy_cell, server_column
from console.session import methods
from console.session.rollout import RolloutJob, conclusion, detail_of
from console.session.settings import save_change
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from engine_bridge.client.rollout import ServerSwitch, SwitchMethod, SwitchOutcome
from engine_bridge.protocol.policy import spell_assignments
from recipes.monitor.server_rows import ServerRow
from recipes.reports.render.lines import Line, Part

WHEN_IDLE_S = 30.0  # for each server
_SWITCH_METHODS = {
    methods.NOW: SwitchMethod(),
    methods.LIVE: SwitchMethod(live=True),
    methods.WHEN_IDLE: SwitchMethod(when_idle=WHEN_IDLE_S),
    methods.DRAIN: SwitchMethod(drain=methods.DRAIN_S),
}

_COSTS = {
    methods.NOW: "only if every server is idle",
    methods.LIVE: "holds nobody; for servers started with --live-switch",
    methods.WHEN_IDLE: f"holds nobody, and waits up to {WHEN_IDLE_S:.0f} s for each server",
    methods.DRAIN: "holds new requests, on one server at a time",
}
_GOOD = (SwitchOutcome.SWITCHED, SwitchOutcome.UNCHANGED)
_BAD = (
    SwitchOutcome.REFUSED,
    SwitchOutcome.FAILED,
    SwitchOutcome.NOT_ROLLED_BACK,
    SwitchOutcome.UNKNOWN,
)


class RolloutScreen(ChangeOffering):
    HELP = (
        "Every server is checked before any is switched. They are then switched one after another, "
        "and if one fails, or you stop it or quit, those before it are rolled back. A canary tests "
        "the change on live traffic, on a few servers at a time; u on its report brings it here."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("e,enter", "edit", "Edit", tooltip="Type the change"),
        Binding("c", "canary", "Canary", tooltip="Test the change on a few servers at a time"),
        *(
            Binding(key, f"apply('{method}')", method.capitalize(), tooltip=f"Roll out: {method}")
            for method, key in METHOD_KEYS.items()
        ),
        Binding("s", "save", "Save", tooltip="Write what was rolled out into the settings file"),
        Binding("x", "stop", "Stop", tooltip="Stop the rollout, and roll it back"),
        Binding("escape", "app.tab('live')", "Back"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.change: dict[str, Any] = {}
        self._switches: dict[str, ServerSwitch] = {}
        columns: list[ListColumn[ServerRow]] = [
            server_column(),
            ListColumn("has now", 20, self._in_force, grow=40),
            ListColumn("last rollout", 15, self._outcome),
            ListColumn("", 20, lambda row: (self._detail(row), "muted"), grow=90),
        ]
        self._table = ListTable(columns, lambda row: row.name, "Servers")
        self._text = Canvas("Roll out a change", id="progress", classes="panel")

    def body(self) -> ComposeResult:
        yield self._text
        yield self._table.add_class("panel")

    @property
    def _is_rolling(self) -> bool:
        return self.workspace.rollout is not None and self.workspace.rollout.running

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "stop":
            return self._is_rolling
        if action == "save":
            job = self.workspace.rollout
            return bool(job and job.result and not job.result.error and not job.saved_in)
        if action in ("edit", "canary", "apply"):
            is_free = self.workspace.can_roll_out and not self._is_rolling
            return is_free and (action == "edit" or bool(self.change))
        return super().check_action(action, parameters)

    def propose(self, change: Mapping[str, Any]) -> None:
        """With no change, ask for one."""
        self.change = dict(change) or self.change
        self.redraw()
        if not self.change:
            self.action_edit()

    def draw(self) -> None:
        fleet, job = self.source.fleet, self.workspace.rollout
        result = job.result if job else None
        self._switches = {each.server: each for each in result.servers} if result else {}
        rows = {row.name: row for row in fleet.table.rows} if fleet and fleet.table else {}
        unlisted = [ServerRow(name=name) for name in self._switches if name not in rows]
        self._table.fill([*rows.values(), *unlisted], hint("No server is listed just now."))
        self._text.show_wrapped([*self._offer(), *(self._progress(job) if job else ())], 3)

    def _offer(self) -> list[Line]:
        if not self.workspace.can_roll_out:
            why = "this console is read-only" if self.workspace.read_only else "it is a stored run"
            return [[(f"No switch here: {why}.", "muted")]]
        if not self.change:
            return [hint("`e` takes a change, to canary or to roll out.")]
        ways = [("c", "canary", "tests it on live traffic, on a few servers at a time")]
        ways += [(key, method, _COSTS[method]) for method, key in METHOD_KEYS.items()]
        lines: list[Line] = [
            [(k, "key"), (f"  {name:<11}", "bold"), cost] for k, name, cost in ways
        ]
        return [
            ["The change: ", (spell_assignments(self.change), "key")],
            *lines,
        ]

    def _progress(self, job: RolloutJob) -> list[Line]:
        change = (f"{spell_assignments(job.change)}: ", "bold")
        if job.running:
            doing = f"switching {job.turns[-1]}…" if job.turns else "checking every server…"
            return [(), [change, "stopping, to roll back…" if job.give_up.is_set() else doing]]
        if job.result is None:
            return [(), [change, (f"✗ No server was switched: {job.problem}", "failure")]]
        mark, style = ("✓", "ok") if job.result.is_done else ("✗", "failure")
        lines: list[Line] = [(), [change, (f"{mark} {conclusion(job.result)}", style)]]
        chosen = self._switches.get(self._table.current.name) if self._table.current else None
        troubled = [each for each in (chosen, *job.result.servers) if each and each.outcome in _BAD]
        lines += [[f"{each.server}: {each.detail}"] for each in troubled[:1]]
        lines += _next_step(job)
        notices = {notice for each in job.result.servers for notice in each.notices}
        return lines + [[(f"But {notice}.", "pressure")] for notice in sorted(notices)]

    def _in_force(self, row: ServerRow) -> Part:
        """A whole policy is too long for the column, so with a change it shows only its keys."""
        own = {key: row.policy[key] for key in self.change if key in row.policy}
        return spell_assignments(own) if own else policy_cell(row)

    def _outcome(self, row: ServerRow) -> Part:
        if (switch := self._switches.get(row.name)) is None:
            return ""
        style = "ok" if switch.outcome in _GOOD else "failure" if switch.outcome in _BAD else ""
        return (switch.outcome, style)

    def _detail(self, row: ServerRow) -> str:
        return detail_of(self._switches[row.name]) if row.name in self._switches else ""

    def action_apply(self, method: str) -> None:
        self.workspace.rollout = RolloutJob(
            self.workspace.settings, self.change, _SWITCH_METHODS[method]
        )
        self.redraw()

    def action_save(self) -> None:
        if job := self.workspace.rollout:
            with saying_errors(self.app):
                job.saved_in = save_change(job.change)
            self.redraw()

    def action_stop(self) -> None:
        if self.workspace.rollout:
            self.workspace.rollout.give_up.set()
            self.redraw()

    def action_canary(self) -> None:
        def arguments(answer: str) -> list[str]:
            change_in(answer)
            return ["ab", *split_words(answer)]

        usual = methods.switchback_flags(self.workspace)
        value = f"{spell_assignments(self.change)} --canary 1 {usual}"
        caution = "At most --canary servers carry the change at once. A broken --slo ends it."
        flags = ["--live", *self.workspace.settings.address.flags]
        location = Location("the fleet", flags, caution, kind="switchback")
        self.offer("Canary", value, CHANGE_HINT, arguments, location, KEY_SUGGESTIONS)

    def started(self, answer: str) -> None:
        self.change = change_in(answer)


def _next_step(job: RolloutJob) -> list[Line]:
    assert job.result
    if job.saved_in:
        return [[(f"✓ Saved to {job.saved_in}, which `record --enforce` follows.", "ok")]]
    if not job.result.error:
        return [hint("A restart loses it. `s` saves it, for `record --enforce` to put back.")]
    if job.result.needs_method:
        keys = {method: f"`{key}` {method}" for method, key in METHOD_KEYS.items()}
        ways = f"{keys[methods.LIVE]}, {keys[methods.WHEN_IDLE]} or {keys[methods.DRAIN]}"
        return [hint(f"To switch busy servers: {ways}.")]
    if any(each.outcome is SwitchOutcome.REFUSED for each in job.result.servers):
        return [hint("It takes every server or none. To leave one out, attach without it.")]
    return []
