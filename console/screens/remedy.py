"""The three ways to test a change, each with its cost or the reason why it cannot be had."""

import asyncio
from typing import ClassVar

from textual import events, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import BACK
from console.screens.messages import EditPolicy, TryChange
from console.screens.offering import (
    CHANGE_HINT,
    KEY_SUGGESTIONS,
    ChangeOffering,
    Location,
    change_in,
)
from console.screens.prompt import split_words
from console.session import methods
from console.session.methods import Method, ab_methods
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.findings import title_of
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.protocol.policy import spell_assignments
from recipes.monitor.places import place_at, traffic_around
from recipes.reports.render.lines import Line, wrapped
from storage.history import History

_KEYS = {methods.REPLAY: "r", methods.SWITCHBACK: "s", methods.RECIPE: "i"}
_TITLES = {
    methods.REPLAY: "Replay that very traffic in a simulator",
    methods.SWITCHBACK: "Switchback on live traffic",
    methods.RECIPE: "A recipe on an idle engine",
}
_READING = "reading the history…"


class RemedyScreen(ChangeOffering):
    HELP = (
        "A remedy is checked against step costs and your limits, but not yet on your traffic. "
        "A replay is quick and safe, but only a "
        "prediction; a switchback measures the real thing. Each is stored as a run, and its report "
        "opens when it ends. After the change you may type more flags of `stepdeck ab`."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(key, f"test('{method}')", method.title(), tooltip=_TITLES[method])
            for method, key in _KEYS.items()
        ),
        Binding("e", "edit", "Edit", tooltip="Test another change"),
        Binding("u", "use", "Use it", tooltip="Put the change into the policy form"),
        BACK,
    ]

    def __init__(self, workspace: Workspace, asked: TryChange) -> None:
        super().__init__(workspace)
        self.change, self._asked = asked.change, asked
        self._range = ""  # of the traffic to replay
        self._traffic = "the recorded traffic"
        self._no_traffic: str | None = _READING
        self._text = Canvas("Test a change", id="notes", classes="panel")

    def asked_again(self) -> TryChange:
        return TryChange(self.change, self._asked.finding, self._asked.place)

    def body(self) -> ComposeResult:
        yield self._text

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        """More of the traffic may be stored by now. Textual calls the base's handler too."""
        self._find_traffic()

    @work(exclusive=True, group="traffic")
    async def _find_traffic(self) -> None:
        source = self.source

        def find(history: History) -> tuple[str, str]:
            place = self._asked.place or place_at(source.feed.segments(history), source.moment)
            self._asked.place = place
            run = traffic_around(history, place)
            return run.pinned, f"the requests of {run.name}"

        while True:
            try:
                (self._range, self._traffic), self._no_traffic = await self.with_history(find), None
            except StepdeckError as error:
                self._no_traffic = str(error)
            self.redraw()
            if not (self._no_traffic and self.is_current):
                return
            await asyncio.sleep(1)  # the recorder may be behind

    @property
    def _methods(self) -> dict[str, Method]:
        found = ab_methods(self.workspace, self.change, self._traffic, self._no_traffic)
        return {method.name: method for method in found}

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "test":
            return not self._methods[str(parameters[0])].refusal
        if action == "use":
            return bool(self.change) and (self.workspace.can_switch or self.workspace.can_roll_out)
        return super().check_action(action, parameters)

    def draw(self) -> None:
        finding, width = self._asked.finding, self._text.size.width or 78
        head: list[Line] = [[title_of(finding, ": "), finding.evidence]] if finding else []
        note = finding.note if finding and self.change == finding.remedy else ""
        if self.change:
            head.append(["The change: ", (spell_assignments(self.change), "key")])
        else:
            unknown = "No remedy is known. " if finding and not note else ""
            head.append(hint(f"{unknown}`e` takes a change to test."))
        if note:
            head.insert(2 if self.change else 1, [f"{note}."])
        lines = [row for line in head for row in wrapped(line, width, 2)]
        for name, method in self._methods.items():
            key, style = (" ", "muted") if method.refusal else (_KEYS[name], "bold")
            lines += [(), [(key, "key"), (f"  {_TITLES[name]}", style)]]
            lines += wrapped(["   ", (method.cost, "muted" if method.refusal else "")], width, 3)
            if method.refusal:
                lines += wrapped(["   ", (f"Not now: {method.refusal}.", "pressure")], width, 3)
        self._text.show(lines)

    def action_use(self) -> None:
        self.post_message(EditPolicy(self.change))

    def action_test(self, name: str) -> None:
        def arguments(answer: str) -> list[str]:
            found = ab_methods(self.workspace, change_in(answer), "", None)
            if refusal := next(method.refusal for method in found if method.name == name):
                raise BadInput(refusal)
            return ["ab", *split_words(answer)]

        value = spell_assignments(self.change)
        if name == methods.SWITCHBACK and value:
            value += f" {methods.switchback_flags(self.workspace)}"
        self.offer(
            name.title(), value, CHANGE_HINT, arguments, self._location(name), KEY_SUGGESTIONS
        )

    def started(self, answer: str) -> None:
        self.change = change_in(answer)

    def _location(self, method: str) -> Location:
        if method == methods.REPLAY:
            return Location(
                "a fitted simulator", ["--replay", self._range], "It sends nothing.", kind="replay"
            )
        if self.workspace.live is None:
            return Location("a new engine", [], "It loads the model of your settings.")
        url = self.workspace.client.url
        if method == methods.RECIPE:
            return Location(url, ["--url", url], "Add --recipe NAME for another load.")
        caution = "With limits, as in --slo 'TTFT p99 under 3 s', it stops if one is broken."
        return Location(url, ["--live", "--url", url], caution, kind="switchback")
