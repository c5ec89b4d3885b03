"""The policy form, made from the policy's own definition and this engine's ceilings."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args, get_origin

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen, in_thread, saying_errors
from console.screens.messages import TryChange
from console.screens.prompt import PromptBar
from console.session.settings import save_policy
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.policy import Ceilings, Policy, spell, spell_assignments
from engine_bridge.support.display import milliseconds
from recipes.reports.render.lines import Line, Part

DRAIN_S = 120.0
_CHANGING = ("edit", "cycle", "apply", "undo", "save", "test", "discard")
_NUMBER_OR_WORD = {
    "prefill_compute_share": "0 < x < 1, auto, off",
    "step_ms": "ms, auto, off",
    "short_first": "0 or more",
}


def choices(key: str, ceilings: Ceilings | None) -> list[str]:
    """The values that a key can take; empty for a number."""
    annotation = Policy.model_fields[key].annotation
    if key == "decode_priority":
        return list(ceilings.decode_priorities) if ceilings else []
    if annotation is bool:
        return ["off", "on"]
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def allowed(key: str, ceilings: Ceilings | None) -> str:
    if values := choices(key, ceilings):
        return ", ".join(values)
    bounds = [rule.ge for rule in Policy.model_fields[key].metadata if hasattr(rule, "ge")]
    if not bounds:
        return _NUMBER_OR_WORD.get(key, "")
    tops = {"chunk": ceilings.max_chunk, "max_num_seqs": ceilings.max_seats} if ceilings else {}
    return f"{bounds[0]} to {tops[key]:,}" if key in tops else f"{bounds[0]} or more"


class PolicyScreen(ConsoleScreen):
    HELP = (
        "Edits change nothing until they are applied. A switch needs an idle engine: a drain holds "
        f"new requests at the door, for up to {DRAIN_S:.0f} s, until the running ones have ended. "
        "Turning one pacing key on turns the others off."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "edit", "Edit"),
        Binding("right,l,space", "cycle(1)", "Change", key_display="→", tooltip="The next value"),
        Binding("left,h", "cycle(-1)", "", show=False),
        Binding("a", "apply(False)", "Apply", tooltip="Apply now, if the engine is idle"),
        Binding("w", "apply(True)", "Drain", tooltip="Drain, then apply"),
        Binding("b", "test", "A/B", tooltip="Test the edits against the policy in force"),
        Binding("u", "undo", "Undo", tooltip="Go back to the policy before the last switch"),
        Binding("s", "save", "Save", tooltip="Write the form into the settings file"),
        Binding("escape", "discard", "Discard"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._edits: dict[str, Any] = {}
        self._notice: Line = ()  # how the last edit, switch or save went
        self._switching = False
        self._undoing = False  # the edits are those of an undo
        columns: list[ListColumn[str]] = [
            ListColumn("key", 25, lambda key: self._dimmed(key, key)),
            ListColumn("in force", 9, self._value, right=True),
            ListColumn("", 11, self._edited),
            ListColumn("allowed", 24, self._allowed, grow=12),
            ListColumn("meaning", 78, lambda key: (_meaning(key), "muted"), spare=1),
        ]
        self._table = ListTable(columns, lambda key: key, "Policy", id="form")
        self._notes = Canvas("Before you apply", id="notes", classes="panel")

    def body(self) -> ComposeResult:
        yield self._table.add_class("panel")
        yield self._notes

    @property
    def _in_force(self) -> dict[str, Any]:
        state = self.source.state
        policy = state.policy_at(self.source.moment) if self.source.replay else state.policy
        return {key: policy[key] for key in Policy.model_fields if key in policy}

    @property
    def _ceilings(self) -> Ceilings | None:
        status = self.source.state.status
        return Ceilings.parse(status.ceilings) if status and status.ceilings else None

    @property
    def _fixed(self) -> dict[str, str]:
        """The keys that this engine cannot switch, each with the cause."""
        status = self.source.state.status
        return status.capabilities.why_fixed if status else {}

    @property
    def _changes(self) -> dict[str, Any]:
        if self.source.replay:
            return {}
        return {k: value for k, value in self._edits.items() if value != self._in_force.get(k)}

    @property
    def _editable(self) -> bool:
        return self.workspace.can_switch and not self.source.replay and not self._switching

    @property
    def _earlier(self) -> dict[str, Any] | None:
        """The policy that undo restores: that before a run that died, or before our last switch."""
        status = self.source.state.status
        if status and status.lease and status.lease.expired:
            return status.lease.restore
        return self.workspace.earlier_policies[-1] if self.workspace.earlier_policies else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action not in _CHANGING:
            return True
        if not self._editable:
            return False
        if action in ("edit", "cycle") and self._table.current in self._fixed:
            return False
        if action == "cycle":
            return bool(choices(self._table.current or "chunk", self._ceilings))
        if action == "undo":
            return self._earlier is not None
        return bool(self._changes) or action in ("edit", "save")

    def draw(self) -> None:
        state = self.source.state
        empty = "This server has no policy to show." if state.boot else "Waiting for the engine."
        self._table.fill(list(self._in_force), [(empty, "muted")])
        version = f" · version {state.status.policy_version}" if state.status else ""
        self._table.retitle("Policy at this point" if self.source.replay else f"Policy{version}")
        self._notes.show_wrapped(self._note_lines())

    def _note_lines(self) -> list[Line]:
        state, key = self.source.state, self._table.current
        if key is None:
            return []
        lines: list[Line] = [[(f"{key}: ", "bold"), _meaning(key)], ()]
        if key in self._fixed:
            lines.insert(1, [(f"Fixed: {self._fixed[key]}.", "muted")])
        if self._notice and not self.source.replay:
            lines.append(self._notice)
        if not self._editable and not self._switching:
            why = "read-only" if self.workspace.read_only else "not connected"
            return [
                *lines,
                [(f"No switch here: {'a replay' if self.source.replay else why}.", "muted")],
            ]
        if state.status and state.status.lease:
            dead = "A run died and may have left its policy in force; u restores the one before."
            alive = "A run is using this engine: a switch now spoils its trial."
            lines.append([(dead if state.status.lease.expired else alive, "pressure")])
        for name, value in self._changes.items():
            before = (spell(self._in_force[name]), "muted")
            lines.append([f"  {name}  ", before, " → ", (spell(value), "key")])
        if not self._changes:
            lines.append(hint("No edits. `enter` edits a key."))
        elif state.status and not self._switching:
            estimate = state.status.drain_estimate_s
            wait = f" in about {milliseconds(estimate * 1000)}" if estimate else ""
            busy = f"The engine is busy; `w` drains it{wait}, then applies."
            lines.append(hint("The engine is idle; `a` applies." if state.status.idle else busy))
        return lines

    def _dimmed(self, key: str, text: str) -> Part:
        return (text, "muted") if key in self._fixed else text

    def _value(self, key: str) -> Part:
        return self._dimmed(key, spell(self._in_force[key]))

    def _allowed(self, key: str) -> Part:
        return ("fixed" if key in self._fixed else allowed(key, self._ceilings), "muted")

    def _edited(self, key: str) -> Part:
        return (f"→ {spell(self._changes[key])}", "key") if key in self._changes else ""

    def _with(self, change: Mapping[str, Any]) -> Policy:
        """The form with one more edit. Turning a pacing key off leaves the others alone."""
        form = Policy.parse(self._in_force).merged(self._changes)
        edited = form.merged(change)
        if all(getattr(edited, key) == getattr(form, key) for key in change):
            return form
        if status := self.source.state.status:
            status.check(edited)
        return edited

    def edit(self, change: Mapping[str, Any]) -> None:
        try:
            changes = self._with(change).changes_from(Policy.parse(self._in_force))
        except BadInput as error:
            self._notice = [(f"✗ {error}", "failure")]
        else:
            self._edits = {key: after for key, (_, after) in changes.items()}
            self._notice, self._undoing = (), False
        self.redraw()

    def action_edit(self) -> None:
        key = self._table.current or "chunk"

        def check(text: str) -> None:
            self._with({key: text})

        value = spell((self._in_force | self._changes)[key])
        advice = f"{_meaning(key)} Allowed: {allowed(key, self._ceilings)}."
        prompt = PromptBar(key, value, advice, check, choices(key, self._ceilings))
        self.app.push_screen(prompt, lambda text: None if text is None else self.edit({key: text}))

    def action_cycle(self, direction: int) -> None:
        key = self._table.current or "chunk"
        values = choices(key, self._ceilings)
        place = values.index(spell((self._in_force | self._changes)[key]))
        self.edit({key: values[(place + direction) % len(values)]})

    def action_discard(self) -> None:
        self._edits, self._notice, self._undoing = {}, (), False
        self.redraw()

    def action_test(self) -> None:
        self.post_message(TryChange(spell_assignments(self._changes)))

    def action_undo(self) -> None:
        self._edits, self._undoing = dict(self._earlier or {}), True
        self.action_apply(drain=False)

    def action_apply(self, drain: bool) -> None:
        self._switching = True
        doing = "Draining: new requests wait at the door…" if drain else "Switching…"
        self._notice = [(doing, "pressure")]
        self._switch(DRAIN_S if drain else None)
        self.redraw()

    @work
    async def _switch(self, drain_s: float | None) -> None:
        workspace, status, before = self.workspace, self.source.state.status, self._in_force
        assert status
        wanted, version = before | self._changes, status.policy_version
        try:
            reply = await in_thread(lambda: workspace.client.set_policy(wanted, drain_s, version))
        except StepdeckError as error:
            style = "pressure" if isinstance(error, Busy) else "failure"
            self._notice = [(f"✗ Switch refused: {error}", style)]
        else:
            if self._undoing:
                del workspace.earlier_policies[-1:]
            else:
                workspace.earlier_policies.append(before)
            workspace.switched(reply)
            self._notice = [(f"✓ Applied as version {reply.policy_version}.", "ok")]
            self._notice += [(f" But {notice}.", "pressure") for notice in reply.notices]
            self._edits, self._undoing = {}, False
        self._switching = False
        self.redraw()

    @work
    async def action_save(self) -> None:
        policy = Policy.parse(self._in_force | self._changes)
        with saying_errors(self.app):
            path = await in_thread(lambda: save_policy(policy))
            self._notice = [(f"✓ Saved to {path}: engines start with it from now on.", "ok")]
            self.redraw()


def _meaning(key: str) -> str:
    return Policy.model_fields[key].description or ""
