"""Which testbed each arm runs on."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.estimate import simulated_cost
from recipes.load.schema import Recipe
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import OnSwitch, RunConfig, Testbed
from recipes.runner.virtual_testbed import VirtualTestbed

_LEAST_VLLM_BUDGET = 2048  # of its defaults for --max-num-batched-tokens, which go by the device


def with_recipes_terms(cost: CostModel, recipe: Recipe, notes: list[str]) -> CostModel:
    """The cost model with the recipe's [cost] terms. Adds to `notes` where each term came from."""
    terms = recipe.terms_for(cost)
    cost = CostModel.parse(cost.model_dump(exclude_unset=True) | terms)
    notes += [
        f"{key} is {getattr(cost, key)}, by the {'recipe' if key in terms else 'cost model'}"
        for key in recipe.cost
    ]
    return cost


class Testbeds(ExitStack):
    """Opens each testbed when it is first needed, and leaves all as they were on exit.

    Of the engines that it starts, one runs at a time: two might not fit the device.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: RunConfig,
        cost: CostModel | None,
        progress: ProgressReporter,
        on_switch: OnSwitch,
    ) -> None:
        super().__init__()
        if config.url and config.simulate:
            raise BadInput("give --url or --simulate, not both")
        self.notes: list[str] = []
        if all(arm.url for arm in recipe.arms.values()):
            if flags := recipe.engine | config.flags:
                raise BadInput(f"{min(flags)} does not apply: every arm names a running server")
            if config.url:
                self.notes.append("every arm names its own url, so no other engine was used")
        if recipe.fit_to_engine:  # so the engine starts as it would serve, but for the arms
            cells = [cell.model_copy(update={"policy": {}}) for cell in recipe.cells]
            recipe = recipe.model_copy(update={"policy": {}, "cells": cells})
        self._recipe = recipe
        self._config = config
        self._cost = cost
        self._progress = progress
        self._on_switch = on_switch
        self._open: dict[object, Testbed] = {}
        self._started = self.enter_context(ExitStack())

    def of(self, arm: str) -> Testbed:
        own = self._recipe.arms[arm]
        if self._config.simulate:
            return self._simulated(arm)
        if url := own.url or self._config.url:
            return self._attached(arm, url)
        if own.model:
            raise BadInput(f"arm {arm!r} has a model but no url; put model in its engine table")
        options = self._options(self._config.flags).merged(own.engine, f"arm {arm!r}")
        policy = self._largest_policy()
        if options.vllm:
            options, policy = self._vllm_start(options, arm)
        if (key := (options, policy)) not in self._open:
            self._started.close()
            self._open[key] = self._start(options, policy)
            self._started.callback(self._open.pop, key)
        return self._open[key]

    def _options(self, flags: Mapping[str, Any]) -> EngineOptions:
        return self._config.engine.merged(self._recipe.engine, "[engine]").merged(flags)

    def _simulated(self, arm: str) -> Testbed:
        own = self._recipe.arms[arm]
        if own.url or own.model:
            raise BadInput(f"arm {arm!r} names a server, so it cannot run under --simulate")
        if arm not in self._open:
            shared = self._options(self._config.flags | {"simulate": self._config.simulate})
            if unused := [k for k in self._recipe.engine if k not in shared.model_fields_set]:
                self.notes.append(f"a simulation has no use for [engine] {', '.join(unused)}")
            if "simulate" in own.engine:
                raise BadInput(f"arm {arm!r} has a cost model of its own; leave out --simulate")
            if "target" in {*self._config.flags, *own.engine} and not is_gpu(shared.simulate):
                raise BadInput("target does not apply to a run on a cost model, only on a GPU")
            flags = shared.model_dump(exclude_unset=True) | own.engine
            options = EngineOptions.parse(flags, f"arm {arm!r}")
            cost = self._cost or with_recipes_terms(
                simulated_cost(options, self._largest_policy()), self._recipe, self.notes
            )
            self._open[arm] = VirtualTestbed(cost, options, self._config.policy)
        return self._open[arm]

    def _attached(self, arm: str, url: str) -> Testbed:
        from engine_bridge.client.http import base_url
        from recipes.runner.attaching import attach

        own = self._recipe.arms[arm]
        flags = {} if own.url else self._recipe.engine | self._config.flags | own.engine
        flags |= {"model": own.model} if own.model else {}
        # Two spellings of an address, or two arms, may mean one engine, which takes one lease.
        key = base_url(url), repr(flags)
        if key in self._open:
            return self._open[key]
        config, withheld = self._config, ""
        named = map(base_url, filter(None, (config.url, *config.named_urls)))
        if (config.api_key or config.admin_key) and base_url(url) not in named:
            config, withheld = replace(config, api_key=None, admin_key=None), self._no_keys(url)
            self.notes.append(withheld)
        try:
            self._open[key] = attach(
                url, flags, config, self._progress, self._on_switch, self, self._open
            )
        except BadInput as error:
            raise BadInput(f"{error}\n{withheld}".strip()) from None
        return self._open[key]

    def _no_keys(self, url: str) -> str:
        """A recipe may be anyone's, so an address that only it names gets no key."""
        urls = dict.fromkeys(without_secrets(a.url) for a in self._recipe.arms.values() if a.url)
        return (
            f"no key is sent to {without_secrets(url)}, which only the recipe names; if it needs "
            f"yours, set STEPDECK_URL={','.join(urls)}"
        )

    def _start(self, options: EngineOptions, policy: Policy) -> Testbed:
        from recipes.runner.attaching import start

        testbed = start(options, policy, self._progress, self._on_switch, self._started)
        if not options.vllm:
            defaults = Policy.parse(testbed.status.default_policy)
            testbed.identity.policy = self._config.policy.over(defaults).model_dump()
        return testbed

    def _vllm_start(self, options: EngineOptions, arm: str) -> tuple[EngineOptions, Policy]:
        """The options and policy to start vLLM with. It keeps its own defaults, except for settings
        that are fixed at start and that all trials ask for."""
        recipe, given = self._recipe, self._config.policy
        own = [recipe.policy_for(given, cell, arm) for cell in recipe.cells]
        for key in ("overlap", "prefix_caching"):
            if all(key in each.model_fields_set for each in own):
                given = given.merged({key: getattr(own[0], key)})
        trials = [recipe.policy_for(given, cell, a) for cell in recipe.cells for a in recipe.arms]
        largest = self._largest_policy()
        chunks_named = all("chunk" in each.model_fields_set for each in trials)
        if chunks_named and largest.chunk > _LEAST_VLLM_BUDGET and not options.max_chunk:
            # vLLM's budget also holds the decodes.
            options = options.merged({"max_chunk": largest.chunk + largest.max_num_seqs})
        return options, given

    def _largest_policy(self) -> Policy:
        """The policy to start an engine with, so that its ceilings admit every trial."""
        recipe, found = self._recipe, self._config.policy
        policies = [recipe.policy_for(found, c, arm) for c in recipe.cells for arm in recipe.arms]
        named = {key for each in policies for key in each.model_fields_set}
        sizes = named & {"chunk", "max_num_seqs"}
        return found.merged({key: max(getattr(each, key) for each in policies) for key in sizes})
