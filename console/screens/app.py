"""The console: its screens, the keys that work everywhere, and the timer that feeds them."""

import asyncio
import importlib
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, cast

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from console.screens.base import ConsoleScreen, say
from console.screens.messages import EditPolicy, Replay, TryChange, WhatIf
from console.session.replay import ReplayFeed
from console.session.workspace import Workspace, open_replay
from console.widgets import theme
from console.widgets.frame import TABS, WATCHING

if TYPE_CHECKING:
    from console.screens.lab import LabScreen
    from console.screens.policy import PolicyScreen

TICK_S = 0.1
REDRAW_S = 0.5
_DIGEST_S = 0.004  # how long the reducer may keep a key waiting
_SETTLE_S = 0.002
_WARM_UP_AFTER_S = 1.5


class ConsoleApp(App[None]):
    TITLE = "stepdeck"
    CSS_PATH = "console.tcss"
    COMMAND_PALETTE_BINDING = "colon,ctrl+p"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave_replay", "End replay"),
        Binding("d", "demo", "Demo"),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
        Binding("t", "toggle_theme", show=False),
        Binding("colon,ctrl+p", "command_palette", show=False),
        *(Binding(str(n), f"tab('{name}')", show=False) for n, name in enumerate(TABS, 1)),
    ]

    def __init__(self, workspace: Workspace) -> None:
        self._parsed_for = ""
        # Without the terminal's own colours, Textual takes NO_COLOR to mean shades of grey.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.workspace = workspace
        self.animation_level = "none"
        self._drawn: tuple[float, object] = (0.0, None)  # when, and of what
        self._catching_up = False
        self._tabs: dict[str, ConsoleScreen] = {}
        for name in TABS:
            self.add_mode(name, partial(self._make_tab, name))
        self.register_theme(theme.DARK)
        self.register_theme(theme.LIGHT)
        self.theme = (theme.PLAIN if self.no_color else theme.DARK).name
        self.console.push_theme(theme.styles(self.current_theme, not self.no_color))

    def _make_tab(self, name: str) -> Screen[None]:
        module = importlib.import_module(f"console.screens.{name}")
        self._tabs[name] = getattr(module, f"{name.title()}Screen")(self.workspace)
        return self._tabs[name]

    async def on_mount(self) -> None:
        self.theme_changed_signal.subscribe(self, self._restyle, immediate=True)
        self.workspace.deck.feed.start()
        await self.switch_mode("live")
        self.set_interval(TICK_S, self._tick)

    async def warm_up(self) -> None:
        """Build the other screens out of sight, once the first is up and before their keys come."""
        await asyncio.sleep(_WARM_UP_AFTER_S)
        for name in ("help", *TABS):
            await asyncio.to_thread(importlib.import_module, f"console.screens.{name}")
            if name in TABS:
                self.call_later(self._visit_unseen, name)
                await asyncio.sleep(TICK_S)

    async def _visit_unseen(self, name: str) -> None:
        if name not in self._tabs:
            here = self.current_mode
            with self.batch_update():
                await self.switch_mode(name)
                await self.switch_mode(here)

    def refresh_css(self, animate: bool = True) -> None:
        """Textual would parse every rule again for each new screen. Only a theme changes them."""
        if self._parsed_for != self.theme:
            self._parsed_for = self.theme
            super().refresh_css(animate)

    def delay_update(self, delay: float = 0.05) -> None:
        """Textual holds a change of screen back for as long as a key may take in all."""
        super().delay_update(_SETTLE_S)

    def _restyle(self, _: object) -> None:
        self.console.pop_theme()
        self.console.push_theme(theme.styles(self.current_theme, not self.no_color))
        for screen in self.screen_stack:
            screen.query("*").refresh()

    @property
    def _front(self) -> ConsoleScreen | None:
        """The screen in view, even under a prompt."""
        return next((s for s in reversed(self.screen_stack) if isinstance(s, ConsoleScreen)), None)

    def _tick(self) -> None:
        if not self._catching_up:
            self._digest()
        for deck in self.workspace.decks:
            if deck.feed.failure:
                self.exit()
        self._announce_ended_jobs()

    def _digest(self) -> None:
        self._catching_up = any([deck.digest(_DIGEST_S) for deck in self.workspace.decks])  # noqa: C419
        if self._catching_up:
            self.set_timer(0.001, self._digest)
        deck = self.workspace.deck
        # News that the operator waits for is drawn at once, and the rest at a steady pace.
        news = (deck.state.link, deck.state.boot, deck.state.seek)
        when, drawn = self._drawn
        if (news != drawn or time.monotonic() - when >= REDRAW_S - TICK_S / 2) and self._front:
            self._drawn = (time.monotonic(), news)
            self._front.redraw()

    def _announce_ended_jobs(self) -> None:
        demo, experiment = self.workspace.demo, self.workspace.experiment
        if demo and not demo.running:
            self.workspace.demo = None
            if not demo.cancelled:
                say(self, f"Demo traffic stopped: {demo.complaint}", trouble=True)
        ended = experiment and not experiment.job.running and not experiment.announced
        if experiment and ended and self.current_mode != "lab":
            experiment.announced = True
            say(self, f"{experiment.title} has ended; 5 shows how.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        workspace = self.workspace
        if action == "leave_replay":
            return len(workspace.decks) > 1
        if action == "demo":
            watching = self.current_mode in (*WATCHING, "policy")
            engine = workspace.live is workspace.deck.state and not workspace.deck.state.sampled
            return watching and engine and not workspace.read_only
        return True

    async def action_tab(self, name: str, to_top: bool = False) -> None:
        """A screen is found as it was left, unless its key is pressed again."""
        to_top = to_top or name == self.current_mode
        await self.switch_mode(name)
        while to_top and len(self.screen_stack) > 1:
            await self.pop_screen()

    def action_demo(self) -> None:
        workspace = self.workspace
        if workspace.demo and workspace.demo_running:
            workspace.demo.cancel()
        elif workspace.experimenting:
            say(self, "Demo traffic would spoil the experiment that is running.")
        else:
            workspace.start_demo()
        if self._front:
            self._front.redraw()

    def action_help(self) -> None:
        from console.screens.help import HelpScreen

        if self._front:
            self.push_screen(HelpScreen(self._front))

    def action_toggle_theme(self) -> None:
        if not self.no_color:
            self.theme = (theme.LIGHT if self.current_theme.dark else theme.DARK).name

    async def action_leave_replay(self) -> None:
        self.workspace.end_replay()
        await self.action_tab("history")

    async def _lab(self) -> "LabScreen":
        await self.action_tab("lab", to_top=True)
        return cast("LabScreen", self._tabs["lab"])

    async def on_try_change(self, message: TryChange) -> None:
        (await self._lab()).offer_change(message.assignments)

    async def on_what_if(self, message: WhatIf) -> None:
        (await self._lab()).offer_tuning(message.run_id)

    async def on_edit_policy(self, message: EditPolicy) -> None:
        self.workspace.end_replay()
        await self.action_tab("policy", to_top=True)
        cast("PolicyScreen", self._tabs["policy"]).edit(message.change)

    def on_replay(self, message: Replay) -> None:
        def opened(feed: ReplayFeed) -> None:
            self.workspace.start_replay(feed)
            self.call_later(self.action_tab, "live", True)

        if self._front:
            work = partial(open_replay, self.workspace.settings, message.run_id)
            self._front.in_background(work, opened)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        """The palette holds each screen, and each key that works here."""

        def pressing(key: str) -> Callable[[], None]:
            return partial(self.simulate_key, key)

        for number, title in enumerate(TABS.values(), 1):
            yield SystemCommand(f"Go to {title}", f"key {number}", pressing(str(number)))
        bindings = {each.binding.action: each.binding for each in screen.active_bindings.values()}
        for binding in bindings.values():
            if binding.show:
                key = f"key {self.get_key_display(binding)}"
                yield SystemCommand(
                    binding.tooltip or binding.description, key, pressing(binding.key)
                )
        yield SystemCommand("Light or dark theme", "key t", self.action_toggle_theme)
