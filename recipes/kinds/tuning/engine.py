"""The engine that is tuned: what is known of it, and a way to run load on it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.options import EngineOptions, Target
from engine_bridge.protocol.policy import Ceilings, Policy
from engine_bridge.protocol.status import Status
from engine_bridge.scheduling.pacing.registry import decode_priorities
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.estimate import simulated_cost
from engine_bridge.sizing.budget import DEFAULT_MAX_CHUNK, DEFAULT_MAX_SEATS
from recipes.kinds.recipe import run_recipe
from recipes.kinds.tuning.target import choose_target, target_defaults
from recipes.kinds.tuning.traffic import Traffic
from recipes.load.schema import Recipe
from recipes.results.runs import RunResult
from recipes.runner.progress import ProgressReporter, Stage
from recipes.runner.suiting import adapted
from recipes.runner.testbed import RunConfig
from recipes.runner.testbeds import Testbeds
from storage.db.records import RunKind
from storage.history import History


class TunedEngine(ExitStack):
    """The engine at `config.url`, or else one started here. For a stored run's traffic, that one
    has the run's options, overridden by any flags given."""

    def __init__(
        self,
        traffic: Traffic,
        history: History,
        config: RunConfig,
        change: dict[str, Any],
        progress: ProgressReporter,
    ) -> None:
        super().__init__()
        self.status: Status | None = None
        self.url = config.url  # None for an engine that is started here
        self.progress = progress
        self.flags = config.flags
        self._history = history
        self._live: RunConfig | None = None
        options, found = config.engine, config.policy
        flags = {key: value for key, value in config.flags.items() if key != "target"}
        if config.url:
            from recipes.runner.attaching import check_started_with  # a simulation needs none of it

            self._live, self.status = config, _status(config)
            check_started_with(flags, self.status, without_secrets(config.url))
            self.status.require_keys(Policy.model_fields)
            options = EngineOptions.reported(self.status.options)
            found = Policy.reported(self.status.policy)
        elif (run := traffic.run) and run.spans:
            self.status = run.boots[run.spans[-1].boot_id].status
            options = EngineOptions.reported(
                self.status.options if self.status else run.context.engine
            )
            policy = run.current_policy()
            found = Policy.reported(policy or {}).merged(change)
        asked = config.flags.get("target") or config.engine.target
        if not config.url:
            options = options.merged(traffic.recipe.engine, "[engine]").merged(flags)
            if self.status and options != EngineOptions.reported(self.status.options):
                self.status = None
        self.options, self.found = options, found
        self.target = self._target(asked or options.target)
        if is_gpu(self.simulate):
            self.options = options = options.merged({"target": self.target})
        if options.vllm and not config.url:  # only vLLM knows its defaults
            self.start()
        elif self.simulate:
            if not (traffic.run and traffic.run.spans):  # which has a policy of its own
                self.found = found.over(target_defaults(self.target, options))
            if is_gpu(self.simulate) and (estimate := simulated_cost(options, self.found).estimate):
                self.found = self.found.over(estimate.defaults)

    def _target(self, asked: Target | None) -> Target:
        if self.simulate:
            return choose_target(self.options.merged({"target": asked}), self.found)
        is_vllm = self.options.vllm or (self.status and self.status.engine == "vllm")
        actual: Target = "vllm" if is_vllm else "stepdeck"
        if asked not in (None, actual):
            raise BadInput(
                f"--target {asked} does not apply, as the step costs are those of {actual}; "
                "to size another engine, give --simulate"
            )
        return actual

    @property
    def fixed_keys(self) -> list[str]:
        if self.simulate and self.target == "vllm":
            return ["admission"]
        return self.status.capabilities.fixed_keys if self.status else []

    @property
    def simulate(self) -> str | None:
        """The cost model's name, if the engine exists only in virtual time."""
        return None if self.url else self.options.simulate

    def simulated_cost(self) -> CostModel | None:
        return simulated_cost(self.options, self.found) if self.simulate else None

    @property
    def ceilings(self) -> Ceilings:
        if self.status:
            return Ceilings.reported(self.status.ceilings)
        return Ceilings(
            max_chunk=self.options.max_chunk or max(self.found.chunk, DEFAULT_MAX_CHUNK),
            max_seats=self.options.max_seats or max(self.found.max_num_seqs, DEFAULT_MAX_SEATS),
            decode_priorities=decode_priorities(),
        )

    def start(self) -> RunConfig:
        """Start the engine unless it runs already. It then serves every run until the exit."""
        if self._live is None:
            self._live = RunConfig(simulate=self.simulate, engine=self.options, policy=self.found)
            if self.status and self.status.engine == "vllm":
                raise BadInput(
                    "the traffic was recorded on vLLM; give --url or --vllm, or --no-prove"
                )
            if not self.simulate:
                self.progress.announce("Starting an engine")
                engine = self.enter_context(
                    LocalEngine(self.options, self.found, self.progress.loading)
                )
                self._live = replace(self._live, url=engine.url)
                self.status = _status(self._live)
                self.found = Policy.reported(self.status.policy)  # with the device's defaults
        return self._live

    def adapted(self, traffic: Traffic, stand_in: CostModel | None = None) -> Traffic:
        """The traffic adapted to this engine's kind and limits. A `stand_in` cost model saves
        starting the engine."""
        if not (recipe := traffic.recipe).depends_on_engine:
            return traffic
        if stand_in and not (self.url or self._live or self.simulate):
            config = RunConfig(simulate="its costs", cost=stand_in, policy=self.found)
        else:
            config = self.start()
        with Testbeds(recipe, config, config.cost, self.progress, lambda *_: None) as testbeds:
            recipe, notes = adapted(recipe, testbeds.of(recipe.baseline_arm), self.progress)
        return replace(traffic, recipe=recipe, notes=[*notes, *traffic.notes])

    def run(
        self,
        recipe: Recipe,
        stage: Stage,
        kind: RunKind = "recipe",
        also_measure: Sequence[str] = (),
    ) -> RunResult:
        config = self.start()
        self.progress.begin_stage(stage)
        result = run_recipe(
            recipe, self._history, config, self.progress, kind=kind, also_measure=also_measure
        )
        self.progress.stop_if_cancelled()
        return result


def _status(config: RunConfig) -> Status:
    assert config.url
    with EngineClient(config.url, config.api_key, config.admin_key) as client:
        try:
            return client.status()
        except NotStepdeck:
            raise BadInput(
                f"{client.url} is another kind of server, whose scheduler the simulator does not "
                "have; this needs our engine, or a vLLM with the plug-in"
            ) from None
