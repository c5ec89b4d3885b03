"""The policy form, made from the policy's own definition and this engine's ceilings."""

import threading
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args, get_origin

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import ConsoleScreen, in_thread, saying_errors
from console.screens.before_after import BeforeAfterScreen
from console.screens.messages import TryChange
from console.screens.prompt import PromptBar
from console.session import methods
from console.session.methods import Method, switch_methods
from console.session.settings import save_policy
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.policy import Ceilings, Policy, spell
from engine_bridge.support.docstrings import field_docstrings
from recipes.reports.render.lines import Line, Part

_CHANGING = ("edit", "cycle", "apply", "undo", "save", "test", "discard")


METHOD_KEYS = {methods.NOW: "a", methods.LIVE: "v", methods.WHEN_IDLE: "i", methods.DRAIN: "w"}
_DOING = {
    methods.WHEN_IDLE: "Waiting for an idle moment; nobody is held. Esc gives up.",
    methods.DRAIN: "Draining: new requests are held…",
}


_NUMBER_OR_WORD = {
    "prefill_compute_share": "0 < x < 1, auto, off",
    "step_ms": "ms, auto, off",
    "short_first": "0 or more",
    "tenant_weights": "NAME:WEIGHT,…, off",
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


def meaning(key: str) -> str:
    return field_docstrings(Policy)[key]


class PolicyScreen(ConsoleScreen):
    HELP = (
        "Edits change nothing until they are applied, in one of the ways listed under the form. A "
        "live switch needs an engine started with --live-switch, and keys that touch no memory. A "
        f"drain gives up after {methods.DRAIN_S:.0f} s. Turning one pacing key on turns the rest "
        "off."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "edit", "Edit"),
        Binding("right,l,space", "cycle(1)", "Change", key_display="→", tooltip="The next value"),
        Binding("left,h", "cycle(-1)", "", show=False),
        Binding("b", "test", "Test", tooltip="Test the edits against the policy in force"),
        Binding("c", "compare", "Compare", tooltip="Before the last switch against after it"),
        Binding("u", "undo", "Undo", tooltip="Go back to the policy before the last switch"),
        Binding("s", "save", "Save", tooltip="Write the form into the settings file"),
        Binding("escape", "discard", "Discard"),
        *(
            Binding(key, f"apply('{method}')", f"Apply: {method}")
            for method, key in METHOD_KEYS.items()
        ),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._edits: dict[str, Any] = {}
        self._notice: Line = ()  # how the last edit, switch or save went
        self._switching: str | None = None  # the method of the switch in progress
        self._give_up = threading.Event()
        self._edited_for = workspace.attached
        columns: list[ListColumn[str]] = [
            ListColumn("key", 25, lambda key: self._dimmed(key, key)),
            ListColumn("in force", 9, self._value, right=True),
            ListColumn("", 11, self._edited),
            ListColumn("allowed", 24, self._allowed, grow=12),
            ListColumn("meaning", 78, lambda key: (meaning(key), "muted"), drop_order=1),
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
        return Ceilings.reported(status.ceilings) if status and status.ceilings else None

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

    @property
    def _has_switched(self) -> bool:
        source, status = self.source, self.source.state.status
        if source.replay:
            return any(m.kind == "policy" and m.time <= source.moment for m in source.state.marks)
        return bool(status and status.policy_version and self.workspace.recording)

    @property
    def _methods(self) -> list[Method]:
        if not (self._changes and self._editable):
            return []
        return switch_methods(self.source.state, Policy.reported(self._in_force | self._changes))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "compare":
            return self._has_switched
        if action not in _CHANGING or (action, self._switching) == ("discard", methods.WHEN_IDLE):
            return True
        if not self._editable:
            return False
        if action in ("edit", "cycle") and self._table.current in self._fixed:
            return False
        if action == "cycle":
            return bool(choices(self._table.current or "chunk", self._ceilings))
        if action == "undo":
            return self._earlier not in (None, self._in_force)
        if action == "apply":
            return any(
                method.name == parameters[0] and not method.refusal for method in self._methods
            )
        return bool(self._changes) or action in ("edit", "save")

    def draw(self) -> None:
        if self._edited_for is not self.workspace.attached:  # another of the fleet's servers
            self._edited_for, self._edits, self._notice = self.workspace.attached, {}, ()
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
        about: list[Line] = [[(f"{key}: ", "bold"), meaning(key)]]
        if key in self._fixed:
            about.append([(f"Fixed: {self._fixed[key]}.", "muted")])
        lines = [self._notice] if self._notice and not self.source.replay else []
        if not self._editable and not self._switching:
            why = "read-only" if self.workspace.read_only else "not connected"
            why = "a replay" if self.source.replay else why
            return [*about, (), *lines, [(f"No switch here: {why}.", "muted")]]
        if (lease := state.status and state.status.lease) and not (
            lease.expired and lease.restores
        ):
            dead = "A run died and may have left its policy in force; u restores the one before."
            alive = "A run is using this engine: a switch now spoils it."
            lines.append([(dead if lease.expired else alive, "pressure")])
        if not self._changes:
            undo = "`c` compares before with after; `u` undoes the switch."
            done = self.workspace.earlier_policies
            return [*about, (), *lines, hint(undo if done else "No edits. `enter` edits a key.")]
        return [*lines, self._edits_line(), *_method_lines(self._methods), (), *about]

    def _edits_line(self) -> Line:
        undoing = self._in_force | self._changes == self._earlier
        line: list[Part] = [("Undo: ", "bold")] if undoing else []
        for name, value in self._changes.items():
            before = (spell(self._in_force[name]), "muted")
            line += [f"{name}  ", before, " → ", (spell(value), "key"), "   "]
        return line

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
        form = Policy.reported(self._in_force).merged(self._changes)
        edited = form.merged(change)
        if all(getattr(edited, key) == getattr(form, key) for key in change):
            return form
        if status := self.source.state.status:
            status.check(edited)
        return edited

    def propose(self, change: Mapping[str, Any]) -> None:
        """Show this change, and no earlier edit."""
        self._edited_for, self._edits = self.workspace.attached, {}
        self.edit(change)
        if not (self._changes or self._notice):
            self._notice = [("That is the policy in force.", "muted")]

    def edit(self, change: Mapping[str, Any]) -> None:
        try:
            changes = self._with(change).changes_from(Policy.reported(self._in_force))
        except BadInput as error:
            self._notice = [(f"✗ {error}", "failure")]
        else:
            self._edits = {key: after for key, (_, after) in changes.items()}
            self._notice = ()
        self.redraw()

    def action_edit(self) -> None:
        key = self._table.current or "chunk"

        def check(text: str) -> None:
            self._with({key: text})

        value = spell((self._in_force | self._changes)[key])
        advice = f"{meaning(key)} Allowed: {allowed(key, self._ceilings)}."
        prompt = PromptBar(key, value, advice, check, choices(key, self._ceilings))
        self.app.push_screen(prompt, lambda text: None if text is None else self.edit({key: text}))

    def action_cycle(self, direction: int) -> None:
        key = self._table.current or "chunk"
        values = choices(key, self._ceilings)
        place = values.index(spell((self._in_force | self._changes)[key]))
        self.edit({key: values[(place + direction) % len(values)]})

    def action_discard(self) -> None:
        if self._switching:
            self._give_up.set()
        else:
            self._edits, self._notice = {}, ()
        self.redraw()

    def action_test(self) -> None:
        self.post_message(TryChange(self._changes))

    def action_compare(self) -> None:
        self.app.open_screen(BeforeAfterScreen(self.workspace))

    def action_undo(self) -> None:
        """Put the earlier policy in the form, and apply it at once if the engine is idle."""
        self._edits, self._notice = dict(self._earlier or {}), ()
        if (status := self.source.state.status) and status.idle:
            self.action_apply(methods.NOW)
        self.redraw()

    def action_apply(self, method: str) -> None:
        self._switching, self._notice = method, [(_DOING.get(method, "Switching…"), "bold")]
        self._give_up.clear()
        self._switch(method)
        self.redraw()

    @work
    async def _switch(self, method: str) -> None:
        workspace, status, before = self.workspace, self.source.state.status, self._in_force
        assert status
        wanted, version = before | self._changes, status.policy_version
        client, source = workspace.client, workspace.attached
        try:
            reply = await in_thread(
                lambda: methods.switch(client, wanted, method, version, self._give_up)
            )
        except StepdeckError as error:
            style = "pressure" if isinstance(error, Busy) else "failure"
            self._notice = [(f"✗ Switch refused: {error}", style)]
        else:
            self._notice = [("Given up; nothing was switched.", "muted")]
            if reply and source is workspace.attached:
                workspace.switched(before, reply)
                self._edits = {}
                self._notice = [("✓ Applied.", "ok")]
                self._notice += [(f" But {notice}.", "pressure") for notice in reply.notices]
        self._switching, self._edited_for = None, source
        self.redraw()

    @work
    async def action_save(self) -> None:
        policy = Policy.reported(self._in_force | self._changes)
        status, changes = self.source.state.status, self._changes
        defaults = status.default_policy if status else None
        with saying_errors(self.app):
            if status and status.lease:  # a runner's keys are not to be kept
                policy = Policy.reported(status.lasting_policy).merged(changes)
            path = await in_thread(lambda: save_policy(policy, defaults, changes))
            self._notice = [(f"✓ Saved to {path}: engines start with it from now on.", "ok")]
            self.redraw()


def _method_lines(found: list[Method]) -> list[Line]:
    offered: list[Line] = [
        [(METHOD_KEYS[method.name], "key"), (f"  {method.name:<11}", "bold"), method.cost]
        for method in found
        if not method.refusal
    ]
    return offered + [
        [(f"Not {method.name}: {method.refusal}.", "muted")] for method in found if method.refusal
    ]
