"""The bars around every screen: two lines on top, a replay's seek bar, and the key hints."""

from collections.abc import Mapping, Sequence
from typing import Any

from textual import events

from console.session.feed import FleetFeed
from console.session.replay import ReplayFeed
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas
from engine_bridge.protocol.policy import PACING_OFF, spell
from engine_bridge.support.display import counted, date_and_time, elapsed, printable, rough_time
from recipes.monitor.state import State
from recipes.reports.render.lines import Line, Part, fitting, progress_bar, width_of

TABS = {
    "live": "Live",
    "requests": "Requests",
    "stalls": "Stalls",
    "policy": "Policy",
    "lab": "Lab",
    "history": "History",
    "sql": "SQL",
    "clients": "Clients",
    "findings": "Findings",
}
# On a fleet, the screen that takes the place of a server's, and its title.
FLEET_TABS = {"live": ("servers", "Servers"), "policy": ("rollout", "Rollout")}
OF_ONE_SERVER = ("requests", "stalls", "findings")  # the tabs that a fleet does not have
WATCHING = ("live", "requests", "stalls", "clients", "findings")  # the tabs that follow the cursor
_WIDE_SCREEN = 110  # columns
_FIRST_TO_GO = ("find", "demo")  # the actions whose hints give way to a screen's own
_SHORT_NAMES = {
    "prefill_compute_share": "share",
    "prefill_schedule_interval": "interval",
    "decode_priority": "priority",
}
_USUAL = {
    "short_first": 0,
    "fair_share": False,
    "admission": "reserve",
    "overlap": False,
    "prefix_caching": True,
}


def _spread(left: Line, right: Line, width: int) -> Line:
    return [*left, " " * max(width - width_of(left) - width_of(right), 1), *right]


def policy_words(policy: Mapping[str, Any]) -> list[str]:
    """The policy in brief, with the most telling part first."""
    if not policy:
        return []
    pacing = [
        f"{_SHORT_NAMES.get(key, key.replace('_', ' '))} {spell(policy[key])}"
        for key, off in PACING_OFF.items()
        if policy.get(key, off) != off
    ]
    unusual = [
        f"{key.replace('_', ' ')} {spell(policy[key])}"
        for key, usual in _USUAL.items()
        if policy.get(key, usual) != usual
    ]
    sizes = [f"chunk {policy.get('chunk', '-')}", f"{policy.get('max_num_seqs', '-')} slots"]
    return [*pacing, *sizes, *unusual, *([] if pacing else ["no pacing"])]


class Buttons(Canvas):
    """A canvas with clickable labels, each of which acts as a key press."""

    _targets: Sequence[tuple[int, int, int, str]] = ()  # row, first column, end column, key

    def on_click(self, event: events.Click) -> None:
        for y, start, end, key in self._targets:
            if event.y == y and start <= event.x < end:
                self.app.simulate_key(key)

    def _row(self, y: int, buttons: Sequence[tuple[str, Line]]) -> Line:
        line: list[Part] = []
        targets = []
        for key, face in buttons:
            start = width_of(line)
            line += face
            targets.append((y, start, width_of(line), key))
        self._targets = targets
        return line


class TopBar(Buttons):
    def draw(self, workspace: Workspace, tab: str) -> None:
        width = self.app.size.width
        pad = " " if width >= _WIDE_SCREEN else ""
        buttons: list[tuple[str, Line]] = []
        for number, (name, title) in enumerate(TABS.items(), 1):
            if workspace.source.fleet:
                if name in OF_ONE_SERVER:
                    continue
                name, title = FLEET_TABS.get(name, (name, title))
            styles = ("key selected",) * 2 if name == tab else ("accent", "muted")
            face = zip((f"{pad}{number}", f"{pad}{title}{pad}"), styles, strict=True)
            buttons.append((str(number), [(" " if not pad else ""), *face]))
        tabs = self._row(1, buttons)
        state = workspace.source.state
        moment = workspace.source.moment if tab in WATCHING else state.now
        status = [
            (("read-only  " if workspace.read_only else ""), "muted"),
            *_condition(workspace),
            " ",
        ]
        room, source = width - width_of(status) - 2, workspace.source
        if source.fleet:
            identity = _fleet_identity(source.fleet, room)
        else:
            server: Line = [(source.server, "key"), " · "] if source.server else []
            room -= width_of(server)
            identity = [*server, *_identity(state, state.policy_at(moment), room)]
        doing = [*fitting(width - width_of(tabs) - 2, _activities(workspace)), " "]
        self.show([_spread([" ", *identity], status, width), _spread(tabs, doing, width)])


class SeekBar(Canvas):
    """A replay's speed and position. A click moves the play head."""

    _track = (0, 1)
    _replay: ReplayFeed | None = None

    def draw(self, replay: ReplayFeed | None, moment: float) -> None:
        self.display = replay is not None
        self._replay = replay
        if replay is None:
            return
        width = self.app.size.width
        left = f" {'▶' if replay.playing else '‖'} {replay.speed:g}× ".ljust(9)
        right = f" {elapsed(replay.position)} / {elapsed(replay.timeline.length)} "
        timeline = replay.timeline
        caption = timeline.trial_at(moment)
        caption_width = min(width // 2, 60) if timeline.trials else 0
        if timeline.by_the_clock:
            right += f" {date_and_time(timeline.unix_at(moment))} "
        room = width - len(left) - len(right) - caption_width
        self._track = (len(left), room)
        progress = progress_bar(replay.position / (replay.timeline.length or 1), room, "accent")
        self.show([[(left, "key"), *progress, right, (caption, "muted")]])

    def on_click(self, event: events.Click) -> None:
        start, room = self._track
        if self._replay and start <= event.x < start + room:
            self._replay.seek((event.x - start) / (room - 1) * self._replay.timeline.length)


class KeyHints(Buttons):
    """The keys that work here, from the bindings in force. `?` stays when others do not fit.

    Textual's Footer mounts a widget for each key anew at every change of screen. That made
    a tab's key cost about four times the CPU, and miss its 50 ms.
    """

    def draw(self) -> None:
        faces: dict[str, tuple[str, Line]] = {}
        for active in self.screen.active_bindings.values():
            binding = active.binding
            if binding.show and active.enabled:
                key = self.app.get_key_display(binding)
                does = binding.description
                does = does if does.isupper() else does.lower()
                face: Line = [" ", (key, "key"), (f" {does} ", "muted")]
                faces.setdefault(binding.action, (binding.key, face))
        last = [faces.pop(action) for action in ("help", "quit") if action in faces]
        back = [faces.pop("leave_server")] if "leave_server" in faces else []
        shown = back + [faces[action] for action in sorted(faces, key=_FIRST_TO_GO.__contains__)]
        while shown and sum(width_of(face) for _, face in shown + last) > self.app.size.width:
            (last if len(last) > 1 else shown).pop()
        self.show([self._row(0, shown + last)])


def _fleet_identity(fleet: FleetFeed, width: int) -> Line:
    rows = fleet.table.rows if fleet.table else []
    models = sorted({row.model.removeprefix("simulated:") for row in rows if row.model})
    facts = [*models[:1], *{row.device for row in rows if row.device == "simulated"}]
    if len(models) > 1:  # a simulator is named after its costs, which make it no other model
        real = [name for name in {row.model for row in rows} if name and "simulated:" not in name]
        facts[:1] = [counted(len(real), "model")] if len(real) > 1 else real
    pieces: list[Line] = [[("stepdeck", "key")], [(counted(len(rows), "server"), "bold")]]
    pieces += [[(fact, "muted")] for fact in (*facts, fleet.description)]
    return fitting(width, pieces if fleet.table else pieces[:1], " · ")


def _identity(state: State, policy: Mapping[str, Any], width: int) -> Line:
    if (boot := state.boot) is None:
        return [("stepdeck", "key")]
    model = printable(boot.model or boot.engine)
    device = boot.device
    if boot.simulated:
        model = model.removeprefix("simulated:")
    if width < _WIDE_SCREEN:
        model = model.rstrip("/").rpartition("/")[2]
    longest = max(width // 3, 24)
    model = model if len(model) <= longest else model[: longest - 1] + "…"
    facts = [None if boot.engine == "stepdeck" else boot.engine, device or boot.url]
    if len(state.replicas) > 1:
        facts.append(f"{sum(r.error is None for r in state.replicas)}/{len(state.replicas)} up")
    pieces: list[Line] = [[("stepdeck", "key")]] if width >= 90 else []
    pieces += [[(model, "bold")], *([(fact, "muted")] for fact in facts if fact)]
    pieces += [[word] for word in policy_words(policy)]
    if width >= 150 and boot.status and boot.url:
        pieces.append([(boot.url, "muted")])
    return fitting(width, pieces, " · ")


def _condition(workspace: Workspace) -> Line:
    source = workspace.source
    state = source.state
    if state.link.state in ("connecting", "loading"):
        return [(f"○ {state.link.state.upper()}", "bold muted")]
    if state.link.state == "lost":
        return [(f"✗ DISCONNECTED {rough_time(source.age_s)}", "bold failure")]
    if source.stale:
        return [(f"○ STALE {rough_time(source.age_s)}", "bold pressure")]
    if source.fleet:
        return [("STORED", "key") if source.is_stored else ("● LIVE", "bold ok")]
    occupancy = state.occupancy()
    work = ("-" if occupancy.running is None else "IDLE", "muted")
    if occupancy.running or occupancy.waiting or state.step_in_progress():
        work = ("BUSY", "bold")
    if source.replay:
        return [work, (f"  ▶ REPLAY {source.replay.timeline.run.run_id}", "key")]
    return [work, ("  ‖ PAUSED", "key") if source.paused else ("  ● LIVE", "bold ok")]


def _activities(workspace: Workspace) -> list[Line]:
    doing: list[Line] = []
    if (experiment := workspace.experiment) and experiment.job.running:
        doing.append([(f"lab {experiment.fraction:.0%}", "accent")])
    if workspace.rollout and workspace.rollout.running:
        doing.append([("rollout", "accent")])
    if workspace.demo_running:
        doing.append([("demo", "accent")])
    if recording := workspace.recording:
        if recording.problem:
            doing.insert(0, [("no rec", "bold failure")])
        elif recording.run_id is not None:
            doing.append([(f"rec {recording.run_id}", "muted")])
    return doing
