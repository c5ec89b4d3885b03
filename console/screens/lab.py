"""Pick an experiment: a quick A/B, a recipe, or a "what if" on recorded traffic."""

import shlex
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from console.screens.base import in_thread
from console.screens.messages import TryChange
from console.screens.offering import KEY_SUGGESTIONS, Location, Offering, change_in
from console.screens.prompt import split_words
from console.session.methods import changed_policy
from console.session.settings import flag_name
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.options import GPU_ESTIMATE_OPTIONS
from engine_bridge.protocol.policy import (
    Policy,
    spell,
    spell_assignments,
)
from engine_bridge.support.display import counted
from recipes.load.schema import Recipe, bundled_recipes, load_recipe
from recipes.reports.render.lines import Line

if TYPE_CHECKING:
    from recipes.reports.content.runs import Unsettled

SIMULATOR = "rtx5090-qwen35"


class Entry(NamedTuple):
    name: str
    description: str
    recipe: Recipe | None = None


_QUICK = Entry("quick A/B", "The current policy against a change that you type.")
_WHAT_IF = Entry("what if", "Search for a better policy for the traffic recorded here.")
_FILE = Entry("recipe file", "A recipe of your own, by its path.")
_BUSY = Entry("your traffic", "Test a change on a busy engine: by a replay, or by a switchback.")
_CAPACITY = Entry("capacity", "The highest rate within your limits, and the replicas needed.")


class LabScreen(Offering):
    HELP = (
        "An experiment runs in a process of its own and is stored as it goes. On a running engine "
        "it switches the policy between trials, and puts the original back when it ends or is "
        "cancelled. Watch the trials meanwhile on the Live screen."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Run"),
        Binding("s", "location", "Where", tooltip="Run on the engine, or in the simulator"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._entries = [_QUICK, _WHAT_IF, _FILE, _BUSY, _CAPACITY]
        self._location_index = 0  # how often the location was changed
        columns: list[ListColumn[Entry]] = [
            ListColumn("experiment", 18, lambda e: (e.name, "" if e.recipe else "accent")),
            ListColumn("asks", 30, lambda e: (e.description, "muted"), grow=90),
        ]
        self._table = ListTable(columns, lambda entry: entry.name, "Lab")
        self._about = Canvas(id="why", classes="panel")

    def body(self) -> ComposeResult:
        yield Container(self._table.add_class("panel"), self._about, classes="split")

    def on_mount(self) -> None:
        self._list_recipes()

    @work
    async def _list_recipes(self) -> None:
        recipes = await in_thread(bundled_recipes)
        self._entries += [Entry(recipe.name, recipe.description, recipe) for recipe in recipes]
        self.redraw()

    @property
    def _location(self) -> Location:
        workspace, live = self.workspace, self.workspace.live
        options = live.status.options if live and live.status else {}
        cost = str(options.get("simulate") or SIMULATOR)
        flags, caution = ["--simulate", cost], "Simulated figures."
        if is_gpu(cost):
            keys = (*GPU_ESTIMATE_OPTIONS, "target")
            flags += [f"{flag_name(k)}={options[k]}" for k in keys if options.get(k)]
            caution = "Estimated figures."
        locations = [Location(f"the simulator ({cost})", flags, caution, True)]
        if live and not workspace.read_only:
            url = workspace.client.url
            caution = "It needs the engine to itself, sends load and switches its policy."
            locations.insert(0, Location(url, ["--url", url], caution))
        elif not live:
            locations.insert(
                0, Location("a new engine", [], "It loads the model of your settings.")
            )
        return locations[self._location_index % len(locations)]

    def draw(self) -> None:
        self._table.fill(self._entries)
        self._table.retitle(f"Lab · runs on {self._location.name}")
        entry = self._table.current or _QUICK
        self._about.retitle(entry.name)
        lines: list[Line] = [[entry.description], *_outline(entry.recipe)]
        lines += [[(self._location.caution, "pressure")]] if entry is not _BUSY else []
        self._about.show_wrapped(lines)

    def action_location(self) -> None:
        self._location_index += 1
        self.redraw()

    def action_choose(self) -> None:
        entry, recording = self._table.current or _QUICK, self.workspace.recording
        if entry is _QUICK:
            self._offer_change()
        elif entry is _BUSY:
            self.post_message(TryChange({}))
        elif entry is _CAPACITY:
            self._offer_capacity(str(recording.run_id or "") if recording else "")
        elif entry is not _WHAT_IF:
            self._offer_recipe(entry.name if entry.recipe else "")
        elif replay := self.source.replay:
            self.offer_tuning(replay.timeline.run.run_id)
        elif recording and recording.run_id:
            self.offer_tuning(recording.run_id)
        else:
            self.say("Nothing is being recorded. In History, w asks this of any stored run.")

    def _offer_recipe(self, name: str) -> None:
        def arguments(answer: str) -> list[str]:
            if not (words := split_words(answer)):
                raise BadInput("name a recipe: a file, or a bundled one")
            load_recipe(words[0])
            return ["run", *words]

        value, hint = shlex.quote(name) if name else "", "A file's path, or a bundled name."
        self.offer("Recipe", value, hint, arguments, self._location)

    def _offer_capacity(self, workload: str) -> None:
        from recipes.judge.goals import EXAMPLE_LIMITS

        def arguments(answer: str) -> list[str]:
            if not (words := split_words(answer)) or words[0].startswith("-"):
                raise BadInput("begin with a trace file, a recipe, or a run's id")
            return ["capacity", *words]

        value = f'{workload or "last"} --slo "{EXAMPLE_LIMITS}"'
        self.offer("Capacity", value, "A trace file, a recipe or a run.", arguments, self._location)

    def _offer_change(self) -> None:
        live, location = self.workspace.live, self._location

        def arguments(answer: str) -> list[str]:
            change, words = change_in(answer), split_words(answer)
            if live is None or live.status is None:
                return ["ab", *words]
            changed_policy(live, change)
            own = [
                f"{flag_name(key)}={spell(value)}" for key, value in Policy.reported(live.policy)
            ]
            return ["ab", *words, *(own if location.simulated else [])]

        hint = "KEY=VALUE, such as chunk=256. --recipe NAME after it chooses the load."
        self.offer("A/B", "", hint, arguments, location, KEY_SUGGESTIONS)

    def offer_more_repeats(self, run: "Unsettled") -> None:
        def arguments(answer: str) -> list[str]:
            return ["run", *split_words(answer)]

        caution = f"It runs on to {run.repeats:,} repeats, and further while it is unsettled."
        if run.url:
            caution += " It needs the engine to itself."
        location = Location(run.url or "the run's own testbed", [], caution)
        self.offer("Run on", f"--resume {run.run_id} --until-settled", "", arguments, location)

    def offer_tuning(self, run_id: int) -> None:
        from recipes.judge.goals import DEFAULT_GOAL, parse_goal

        def arguments(answer: str) -> list[str]:
            parse_goal(answer)
            return ["tune", str(run_id), "--goal", answer]

        location = self._location
        if location.simulated:
            engine = ["--url", self.workspace.client.url] if self.workspace.live else []
            caution = "It predicts, and proves nothing."
            location = Location("a simulator fitted to that run", [*engine, "--no-prove"], caution)
        self.offer(f"What if, for run {run_id}", DEFAULT_GOAL, "The goal.", arguments, location)


def _outline(recipe: Recipe | None) -> list[Line]:
    if recipe is None:
        return []
    arms = [
        f"{name} ({spell_assignments(arm.policy)})" if arm.policy else name
        for name, arm in recipe.arms.items()
    ]
    cells = [cell.name for cell in recipe.cells]
    rest = f" and {len(cells) - 4} more" if len(cells) > 4 else ""
    return [
        [(f"{counted(len(arms), 'arm')}: ", "muted"), ", ".join(arms)],
        [(f"{counted(len(cells), 'cell')}: ", "muted"), ", ".join(cells[:4]) + rest],
    ]
