"""Navigation: each tab keeps its own stack of screens, and is found as it was left."""

from textual.app import App
from textual.screen import ModalScreen, Screen


class TabbedApp(App[None]):
    """An app with a stack of screens for each tab, swapped by `switch_screen`.

    Textual's modes do the same, but `switch_mode` delays the display by 50 ms, which is the whole
    latency budget of a key press.
    """

    def __init__(self, *, ansi_color: bool | None) -> None:
        super().__init__(ansi_color=ansi_color)
        self.tab = ""
        self.stacks: dict[str, list[Screen[None]]] = {}  # of the tabs made so far; the front last

    def make_tab(self, name: str) -> Screen[None]:
        """The tab's first screen."""
        raise NotImplementedError

    def stack_of(self, name: str) -> list[Screen[None]]:
        if name not in self.stacks:
            self.stacks[name] = [self.make_tab(name)]
            self.install_screen(self.stacks[name][0], name)
        return self.stacks[name]

    def action_tab(self, name: str, to_top: bool = False) -> None:
        """Go to a tab. Going to the one in front closes the screens that were opened in it."""
        stack = self.stack_of(name)
        closed = stack[1:] if to_top or name == self.tab else []
        self.tab = name
        self._show(closed)

    def open_screen(self, screen: Screen[None], *, replace: bool = False) -> None:
        """Open a screen in the current tab, over the one in front or in its place."""
        stack = self.stacks[self.tab]
        self.install_screen(screen, str(id(screen)))
        stack.append(screen)
        self._show(stack[-2:-1] if replace else [])

    def action_close_screen(self) -> None:
        self._show(self.stacks[self.tab][-1:])

    def close_opened(self, *tabs: str) -> None:
        """Close the screens that were opened in those tabs, none of which is in front."""
        for stack in (self.stacks[name] for name in tabs if name in self.stacks):
            while len(stack) > 1:
                self.uninstall_screen(screen := stack.pop())
                screen.remove()

    def _show(self, closed: list[Screen[None]]) -> None:
        stack = self.stacks[self.tab]
        stack[:] = [screen for screen in stack if screen not in closed]
        while isinstance(self.screen, ModalScreen):
            self.pop_screen()
        self.switch_screen(stack[-1])
        for screen in closed:
            self.uninstall_screen(screen)
            screen.remove()
