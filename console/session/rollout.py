"""A rollout's outcome in words, and one that the console runs."""

import threading
from pathlib import Path
from typing import Any

from console.session.settings import Settings
from engine_bridge.client.rollout import (
    Rollout,
    ServerSwitch,
    SwitchMethod,
    SwitchOutcome,
    roll_out,
)
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.display import counted


class RolloutJob:
    """Rolls out in a thread. `stop` rolls an unfinished one back, as quitting must."""

    def __init__(self, settings: Settings, change: dict[str, Any], method: SwitchMethod) -> None:
        self.change = change
        self.turns: list[str] = []  # the servers whose turn has come
        self.result: Rollout | None = None
        self.problem: str | None = None  # why it could not begin
        self.saved_in: Path | None = None  # the settings file
        self.give_up = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(settings, method), name="rollout")
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self.give_up.set()
        self._thread.join()

    def _run(self, settings: Settings, method: SwitchMethod) -> None:
        try:
            with settings.fleet() as fleet:
                self.result = roll_out(
                    fleet,
                    settings.keys,
                    self.change,
                    method,
                    on_switch=self.turns.append,
                    give_up=self.give_up,
                )
        except StepdeckError as error:
            self.problem = str(error)


def conclusion(rollout: Rollout) -> str:
    """Where the rollout has left the fleet."""

    def named(*outcomes: SwitchOutcome) -> list[str]:
        return [one.server for one in rollout.servers if one.outcome in outcomes]

    if refused := named(SwitchOutcome.REFUSED):
        return f"No server was switched: {len(refused)} of {len(rollout.servers)} failed the check."
    if astray := named(SwitchOutcome.NOT_ROLLED_BACK, SwitchOutcome.UNKNOWN):
        return f"The rollout stopped, and may have left another policy on {', '.join(astray)}."
    if rollout.error:
        return f"Every server has the policy that it had before: {rollout.error}"
    done = counted(len(named(SwitchOutcome.SWITCHED, SwitchOutcome.UNCHANGED)), "server")
    if starting := named(SwitchOutcome.STARTING):
        return f"In force on {done}, but not on {', '.join(starting)}; repeat it once they serve."
    return f"In force on {done}."


def detail_of(switch: ServerSwitch) -> str:
    if switch.outcome is SwitchOutcome.SWITCHED and switch.undoing:
        return f"was {spell_assignments(switch.undoing)}"
    return switch.detail
