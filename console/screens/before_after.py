"""The latency before a policy switch against that after it, kept up to date as traffic passes."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from console.screens.report import ReportScreen
from console.session.workspace import Workspace
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import policy_changes
from engine_bridge.support.display import time_of_day
from storage.history import History

if TYPE_CHECKING:
    from recipes.reports.content.runs import ActionableReport

REFRESH_S = 3.0
_PAUSE_FACTOR = 10  # wait this many times as long as the last read took


class BeforeAfterScreen(ReportScreen):
    HELP = (
        "The traffic before the switch against that since, as `stepdeck compare RUN --switch N` "
        "has it. It is read again every few seconds, and its intervals narrow as traffic passes. "
        "Unlike a switchback it cannot tell the switch from a change in the load, so mind the "
        "warnings."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("u", "use", "Undo", tooltip="Put the policy from before into the policy form"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        """Compare around the switch that set the policy now shown."""
        super().__init__(workspace, 0)
        self._source = source = workspace.source
        self._moment = source.moment if source.replay else source.state.now + 60
        self._policy = (
            source.state.policy_at(source.moment) if source.replay else source.state.policy
        )
        self._switch: tuple[str, str] | None = None  # its run and its number
        self._undo: dict[str, object] = {}
        self._due_at = float("inf")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return action != "test" and super().check_action(action, parameters)

    def draw(self) -> None:
        if time.monotonic() > self._due_at and not self._source.replay:
            self._due_at = float("inf")
            self.load()
        super().draw()

    def read(self, history: History) -> "ActionableReport":
        from recipes.reports.content.runs import AroundSwitch, actionable_report  # slow to import

        began, as_of = time.monotonic(), f"as of {time_of_day(time.time())}"
        try:
            self._switch = self._switch or self._find_switch(history)
            report = actionable_report(history, AroundSwitch(*self._switch))
        finally:
            self._due_at = time.monotonic() + max(
                REFRESH_S, _PAUSE_FACTOR * (time.monotonic() - began)
            )
        facts = report.report.facts + ([as_of] if not self._source.replay else [])
        return report._replace(report=replace(report.report, facts=facts), change=self._undo)

    def _find_switch(self, history: History) -> tuple[str, str]:
        from recipes.monitor.places import run_of
        from recipes.monitor.timeline import segment_at
        from recipes.stored import StoredRun

        segments = self._source.feed.segments(history)
        segment = segment_at(segments, self._moment)
        run = run_of(history, segments, segment.run_id)
        switches = StoredRun(history, run).switches
        earlier = [each for each in switches if each.unix_time <= segment.unix_at(self._moment)]
        if not earlier or policy_changes(earlier[-1].after, self._policy):
            yet = " yet" if not self._source.replay else ""
            raise BadInput(f"run {segment.run_id} holds no switch to this policy{yet}")
        self._undo = policy_changes(earlier[-1].after, earlier[-1].before)
        return run, str(earlier[-1].number)
