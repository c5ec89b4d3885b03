"""The console: its screens, the keys that work everywhere, and the worker that redraws."""

import asyncio
import importlib
import os
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, cast

from rich.traceback import Traceback
from textual import work
from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from console.screens.base import ConsoleScreen, in_thread, say, saying_errors
from console.screens.messages import (
    EditPolicy,
    EnterServer,
    FindRequests,
    GoTo,
    Replay,
    RunOn,
    ShowCache,
    TryChange,
    WhatIf,
)
from console.screens.tabs import TabbedApp
from console.session.experiment import Experiment
from console.session.workspace import Workspace, open_replay
from console.widgets import theme
from console.widgets.bars import FLEET_TABS, OF_ONE_SERVER, TABS, WATCHING
from recipes.monitor.timeline import time_on

if TYPE_CHECKING:
    from console.screens.lab import LabScreen
    from console.screens.listing import Listing
    from console.screens.policy import PolicyScreen
    from console.screens.rollout import RolloutScreen
    from console.screens.servers import ServersScreen
    from recipes.monitor.places import Place

TICK_S = 0.1
REDRAW_S = 0.5
_SLICE_S = 0.004  # how long the reducer may keep a key waiting
_BETWEEN_SLICES_S = 0.001
_WARM_UP_AFTER_S = 1.5


class ConsoleApp(TabbedApp):
    TITLE = "stepdeck"
    CSS_PATH = "console.tcss"
    COMMAND_PALETTE_BINDING = "colon,ctrl+p"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave_replay", "End replay"),
        Binding(
            "escape,backspace", "leave_server", "Servers", tooltip="Back to the table of servers"
        ),
        Binding("d", "demo", "Demo"),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
        Binding("t", "toggle_theme", show=False),
        Binding("colon,ctrl+p", "command_palette", show=False),
        *(Binding(str(n), f"tab('{name}')", show=False) for n, name in enumerate(TABS, 1)),
    ]

    def __init__(self, workspace: Workspace) -> None:
        # Without the terminal's own colours, Textual takes NO_COLOR to mean shades of grey.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.workspace = workspace
        self._before_replay = "history"  # the tab that leaving a replay returns to
        self.animation_level = "none"
        self.register_theme(theme.DARK)
        self.register_theme(theme.LIGHT)
        self.theme = (theme.PLAIN if self.no_color else theme.DARK).name
        self.console.push_theme(theme.styles(self.current_theme))

    def _fatal_error(self) -> None:
        """Textual's own traceback prints local variables, among which are keys."""
        self.panic(Traceback(width=None))

    def make_tab(self, name: str) -> ConsoleScreen:
        """Tab `lab` is `LabScreen` in screens/lab.py, which is imported only when it is wanted."""
        module = importlib.import_module(f"console.screens.{name}")
        screen: ConsoleScreen = getattr(module, f"{name.title()}Screen")(self.workspace)
        return screen

    def _tab_for(self, name: str) -> str:
        """The tab that has this one's place on a fleet, or on a server, as the case is."""
        for of_server, (of_fleet, _) in FLEET_TABS.items():
            if name in (of_server, of_fleet):
                return of_fleet if self.workspace.source.fleet else of_server
        return name

    def action_tab(self, name: str, to_top: bool = False) -> None:
        if self.workspace.source.fleet and name in OF_ONE_SERVER:
            cast("ServersScreen", self.stack_of("servers")[0]).open_on(name)
        else:
            super().action_tab(self._tab_for(name), to_top)

    async def on_mount(self) -> None:
        self.theme_changed_signal.subscribe(self, self._restyle, immediate=True)
        self.workspace.source.feed.start()
        self.tab = self._tab_for("live")
        await self.push_screen(self.stack_of(self.tab)[0])
        self._follow_feeds()
        if place := self.workspace.opening_at:
            self.post_message(GoTo(place))

    async def warm_up(self) -> None:
        """Build the other tabs out of sight, once the first is up and before their keys come."""
        await asyncio.sleep(_WARM_UP_AFTER_S)
        tabs = [*TABS, *(["rollout"] if self.workspace.source.fleet else [])]
        for name in ("help", *tabs):
            await asyncio.to_thread(importlib.import_module, f"console.screens.{name}")
            if name in tabs:
                self.call_later(self._visit_unseen, name)
                await asyncio.sleep(TICK_S)

    async def _visit_unseen(self, name: str) -> None:
        if name not in self.stacks:
            with self.batch_update():
                await self.push_screen(self.stack_of(name)[0])
                await self.pop_screen()

    def _restyle(self, _: object) -> None:
        self.console.pop_theme()
        self.console.push_theme(theme.styles(self.current_theme))
        for screen in self.screen_stack:
            screen.query("*").refresh()

    @property
    def _front(self) -> ConsoleScreen:
        """The screen in view, even under a prompt."""
        return cast(ConsoleScreen, self.stacks[self.tab][-1])

    @work
    async def _follow_feeds(self) -> None:
        """Apply updates in slices short enough for keys to get through, and redraw."""
        workspace, drawn_at, drawn = self.workspace, 0.0, None
        while not any(source.feed.failure for source in workspace.sources):
            behind = [source.apply_updates(_SLICE_S) for source in workspace.sources]
            state = workspace.source.state
            # What the operator waits for is drawn at once, and the rest at a steady pace.
            awaited = (state.link, state.boot, state.seeks_done)
            if awaited != drawn or time.monotonic() - drawn_at >= REDRAW_S - TICK_S / 2:
                drawn_at, drawn = time.monotonic(), awaited
                self._front.redraw()
            self._announce_ended_jobs()
            await asyncio.sleep(_BETWEEN_SLICES_S if any(behind) else TICK_S)
        self.exit()

    def _announce_ended_jobs(self) -> None:
        demo, experiment = self.workspace.demo, self.workspace.experiment
        if demo and not demo.running:
            self.workspace.demo = None
            if not demo.cancelled:
                say(self, f"Demo traffic stopped: {demo.complaint}", trouble=True)
        ended = experiment and not experiment.job.running and not experiment.announced
        if experiment and ended and self.tab != "lab":
            experiment.announced = True
            say(self, f"{experiment.title} has ended; 5 shows how.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        workspace = self.workspace
        if action == "leave_replay":
            return len(workspace.sources) > 1 and not workspace.source.from_table
        if action == "leave_server":
            return workspace.source.from_table
        if action == "demo":
            watching = self.tab in (*WATCHING, "policy")
            engine = workspace.live is workspace.source.state and not workspace.source.state.sampled
            return watching and engine and not workspace.read_only
        return True

    def action_demo(self) -> None:
        workspace = self.workspace
        if workspace.demo_running:
            workspace.stop_demo()
        elif workspace.experimenting and not cast(Experiment, workspace.experiment).on_real_traffic:
            say(self, "Demo traffic would spoil the experiment that is running.")
        elif workspace.may_have_users:
            self._ask_about_demo()
        else:
            workspace.start_demo()
        self._front.redraw()

    def _ask_about_demo(self) -> None:
        from console.screens.prompt import PromptBar

        def take(answer: str | None) -> None:
            if (answer or "").strip().lower() in ("y", "yes"):
                self.workspace.start_demo()
                self._front.redraw()

        hint = "This server has had requests. Demo traffic slows its users and evicts their cache."
        self.push_screen(PromptBar("Send demo traffic? y/N", "", hint), take)

    def action_help(self) -> None:
        from console.screens.help import HelpScreen

        self.push_screen(HelpScreen(self._front))

    def action_toggle_theme(self) -> None:
        if not self.no_color:
            self.theme = (theme.LIGHT if self.current_theme.dark else theme.DARK).name

    def action_leave_replay(self) -> None:
        self.workspace.end_replay()
        self.action_tab(self._before_replay)

    def action_leave_server(self) -> None:
        self.workspace.leave()
        self.action_tab("live", to_top=True)
        self.close_opened(*WATCHING, "policy")  # they are about that server

    @work(exclusive=True, group="enter")
    async def on_enter_server(self, message: EnterServer) -> None:
        if (fleet := self.workspace.source.fleet) is None:
            return
        with saying_errors(self):
            feed = await in_thread(partial(fleet.of_server, message.name))
            if self.workspace.source.fleet is fleet:
                self.workspace.enter(feed, message.name)
                self.action_tab(message.tab, to_top=True)
                self._front.redraw()

    def on_try_change(self, message: TryChange) -> None:
        """A report's change goes back to the screen that offered its test, with its finding."""
        from console.screens.remedy import RemedyScreen

        for screen in self.stack_of("lab"):
            if isinstance(screen, RemedyScreen) and screen.change == message.change:
                message = message if message.finding else screen.asked_again()
        self.action_tab("lab", to_top=True)
        self.open_screen(RemedyScreen(self.workspace, message))

    def on_what_if(self, message: WhatIf) -> None:
        self.action_tab("lab", to_top=True)
        cast("LabScreen", self._front).offer_tuning(message.run_id)

    def on_run_on(self, message: RunOn) -> None:
        self.action_tab("lab", to_top=True)
        cast("LabScreen", self._front).offer_more_repeats(message.run)

    def on_edit_policy(self, message: EditPolicy) -> None:
        self.workspace.end_replay()
        self.action_tab("policy", to_top=True)
        cast("PolicyScreen | RolloutScreen", self._front).propose(message.change)

    def on_show_cache(self, _: ShowCache) -> None:
        from console.screens.cache import CacheScreen

        self.open_screen(CacheScreen(self.workspace))

    def on_find_requests(self, message: FindRequests) -> None:
        self.action_tab("requests", to_top=True)
        cast("Listing", self._front).filter_by(message.user)

    @work
    async def on_replay(self, message: Replay) -> None:
        with saying_errors(self):
            await self._open_replay(message.run_id)
            self.action_tab("live", to_top=True)
            self._front.redraw()

    @work
    async def on_go_to(self, message: GoTo) -> None:
        place, source = message.place, self.workspace.source
        with saying_errors(self):
            segments = await self._front.with_history(source.feed.segments)
            own = any(segment.span.boot_id == place.boot_id for segment in segments)
            if source.fleet or not (
                own and source.holds(time_on(segments, place.boot_id, place.time))
            ):
                await self._open_replay(await self._front.with_history(place.run_on_its_server))
                segments = await self._front.with_history(self.workspace.source.feed.segments)
            self.workspace.source.go_to(time_on(segments, place.boot_id, place.time))
            self.action_tab("live", to_top=True)
            self._front.redraw()
            if place.request_id:
                self._open_request(place)

    def _open_request(self, place: "Place") -> None:
        from console.screens.report import OneRequest, ReportScreen

        assert place.request_id
        self.open_screen(ReportScreen(self.workspace, OneRequest(place.request_id, place.boot_id)))

    async def _open_replay(self, run: int | str) -> None:
        feed = await in_thread(lambda: open_replay(self.workspace.settings, run))
        self.workspace.start_replay(feed)
        self._before_replay = self.tab

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        """The palette holds each screen, and each key that works here."""
        press = self.simulate_key
        for number, (name, title) in enumerate(TABS.items(), 1):
            if self.workspace.source.fleet and name in FLEET_TABS:
                title = FLEET_TABS[name][1]
            yield SystemCommand(f"Go to {title}", f"key {number}", partial(press, str(number)))
        bindings = {each.binding.action: each.binding for each in screen.active_bindings.values()}
        for binding in bindings.values():
            if binding.show:
                key = f"key {self.get_key_display(binding)}"
                yield SystemCommand(
                    binding.tooltip or binding.description, key, partial(press, binding.key)
                )
        yield SystemCommand("Light or dark theme", "key t", self.action_toggle_theme)
