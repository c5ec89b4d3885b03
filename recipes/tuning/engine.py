"""The engine that is tuned: what is known of it, and a way to run load on it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Ceilings, Policy
from engine_bridge.protocol.status import Status
from engine_bridge.scheduling.pacing.registry import decode_priorities
from recipes.results.runs import RunResult
from recipes.runner.run import run_recipe
from recipes.runner.testbed import Setup
from recipes.schema import Recipe
from recipes.tuning.stages import ENGINE, Stage, Stages
from recipes.tuning.workload import Traffic
from storage.history import History

# For an engine that has not been seen running.
_MOST_CHUNK, _MOST_SEATS = 8192, 256


class TunedEngine(ExitStack):
    """With no address, a stored run's engine is started again as it was, but for given flags."""

    def __init__(
        self,
        workload: Traffic,
        history: History,
        setup: Setup,
        change: dict[str, Any],
        stages: Stages,
    ) -> None:
        super().__init__()
        self.status: Status | None = None
        self.url = setup.url  # only an engine that outlives the tune
        self.stages = stages
        self._history = history
        self._live: Setup | None = None
        options, found = setup.engine, setup.policy
        if setup.url:
            self._live, self.status = setup, _status(setup)
            options = EngineOptions.parse(self.status.options)
            found = Policy.parse(self.status.policy)
        elif workload.run and (spans := history.events.ranges(workload.run.run_id)):
            last = spans[-1]
            self.status = history.events.boot(last.boot_id).status
            stored = self.status.options if self.status else workload.run.context.get("engine", {})
            options = EngineOptions.parse(stored)
            policy = history.events.policy_at(last.boot_id, last.last_seq)
            found = Policy.parse(
                (workload.run.policy if workload.run.recipe else policy) or {}
            ).merged(change)
        if not setup.url:
            options = options.merged(workload.recipe.engine, "[engine]").merged(setup.flags)
            if self.status and options != EngineOptions.parse(self.status.options):
                self.status = None
        self.options, self.found = options, found

    @property
    def simulate(self) -> str | None:
        """The cost model, if the engine exists only in virtual time."""
        return None if self.url else self.options.simulate

    @property
    def ceilings(self) -> Ceilings:
        if self.status:
            return Ceilings.parse(self.status.ceilings)
        return Ceilings(
            max_chunk=self.options.max_chunk or max(self.found.chunk, _MOST_CHUNK),
            max_seats=self.options.max_seats or max(self.found.max_num_seqs, _MOST_SEATS),
            decode_priorities=decode_priorities(),
        )

    def start(self) -> Setup:
        """Where to run a recipe. An engine that this starts serves every run until the exit."""
        if self._live is None:
            self._live = Setup(simulate=self.simulate, engine=self.options, policy=self.found)
            if not self.simulate:
                self.stages.say(ENGINE, "Starting an engine")
                engine = self.enter_context(LocalEngine(self.options, self.found, self._loading))
                self._live = replace(self._live, url=engine.url)
                self.status = _status(self._live)
        return self._live

    def run(self, recipe: Recipe, stage: Stage, label: str) -> RunResult:
        told, cancel = self.stages.relay(stage, label), self.stages.cancel
        result = run_recipe(recipe, self._history, self.start(), told, cancel)
        self.stages.stop_if_cancelled()
        return result

    def _loading(self, text: str, fraction: float | None) -> None:
        self.stages.say(ENGINE, text, fraction or 0.0)


def _status(setup: Setup) -> Status:
    assert setup.url
    with EngineClient(setup.url, setup.api_key, setup.admin_key) as client:
        try:
            return client.status()
        except NotStepdeck:
            raise BadInput(
                f"{client.url} is another kind of server, whose scheduler the simulator does not "
                "have; tune needs a stepdeck engine"
            ) from None
