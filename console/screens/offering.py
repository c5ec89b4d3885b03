"""Base of the screens that start experiments: confirm the command, then show its progress."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen
from console.screens.progress import ProgressScreen
from console.screens.prompt import PromptBar, split_words
from console.session.experiment import Experiment
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy, parse_assignments, spell_assignments
from storage.db.records import RunKind

KEY_SUGGESTIONS = [f"{key}=" for key in Policy.model_fields]
CHANGE_HINT = "KEY=VALUE, such as step_ms=50."


class Location(NamedTuple):
    """Where an experiment runs, and the flags that say so."""

    name: str
    arguments: list[str]
    caution: str
    simulated: bool = False
    kind: RunKind = "recipe"


def change_in(answer: str) -> dict[str, Any]:
    """The KEY=VALUE words before the first flag."""
    words = split_words(answer)
    flags = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    if not (change := parse_assignments(words[:flags])):
        raise BadInput("give a change, such as chunk=256")
    return change


class Offering(ConsoleScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "follow", "Progress", tooltip="Back to the latest experiment"),
    ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return action != "follow" or self.workspace.experiment is not None

    def action_follow(self) -> None:
        if self.workspace.experiment:
            self.app.open_screen(ProgressScreen(self.workspace, self.workspace.experiment))

    def started(self, answer: str) -> None:
        """An experiment has begun, from this answer."""

    def offer(
        self,
        title: str,
        value: str,
        hint: str,
        arguments: Callable[[str], list[str]],
        location: Location,
        suggestions: Sequence[str] = (),
    ) -> None:
        """Ask, then start the `stepdeck` command that the answer stands for."""
        workspace, command = self.workspace, list[str]()
        if workspace.experimenting:
            self.say("An experiment is running. Wait for it, or cancel it with x.")
            self.action_follow()
            return

        def check(answer: str) -> str:
            command[:] = arguments(answer) + location.arguments
            return f"Enter starts it on {location.name}. {location.caution}"

        def start(answer: str | None) -> None:
            if answer is not None:
                name = f"{title}: {answer}"
                workspace.start_experiment(
                    Experiment(name, command, workspace.settings, location.kind)
                )
                self.started(answer)
                self.action_follow()

        self.app.push_screen(PromptBar(title, value, hint, check, suggestions), start)


class ChangeOffering(Offering):
    """A screen about one policy change, which the user can edit."""

    change: dict[str, Any]

    def action_edit(self) -> None:
        def check(answer: str) -> None:
            parse_assignments(split_words(answer))

        def take(answer: str | None) -> None:
            if answer is not None:
                self.change = parse_assignments(split_words(answer))
                self.redraw()

        value = spell_assignments(self.change)
        prompt = PromptBar("The change", value, CHANGE_HINT, check, KEY_SUGGESTIONS)
        self.app.push_screen(prompt, take)
