"""`--scheduler-cls`: vLLM's own scheduler, with stepdeck told before and after each call."""

import copy
import logging
import os
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.v1.engine.core import EngineCore

from engine_bridge.vllm_plugin import QUIET_VARIABLE, seams
from engine_bridge.vllm_plugin.interface import Request, SchedulerOutput, StepResults, VllmConfig
from engine_bridge.vllm_plugin.proof import unproven_keys
from engine_bridge.vllm_plugin.rank import EngineCorePlugin
from engine_bridge.vllm_plugin.stock import has_device_times
from engine_bridge.vllm_plugin.watchdog import next_long_step
from engine_bridge.vllm_plugin.wire import UTILITY, Refusal, Watch, as_text, read_command

log = logging.getLogger("vllm.stepdeck")

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class _Watched(_Stock):  # type: ignore[misc]
    """The mixin that calls the plug-in's hooks around a stock scheduler. No hook raises."""

    stepdeck: "EngineCorePlugin | _DisabledRank"

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        self.stepdeck.added(request.request_id)

    def finish_requests(self, *arguments: Any, **options: Any) -> Any:
        finished = super().finish_requests(*arguments, **options)
        self.stepdeck.finished()
        return finished

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        if self.stepdeck.before_schedule():
            output = super().schedule()  # without vLLM's own cadence, which a policy replaces
        else:
            output = super().schedule(*arguments, **options)
        self.stepdeck.after_schedule(output, throttled=any((*arguments, *options.values())))
        return output

    def update_from_output(self, output: SchedulerOutput, model_output: Any) -> StepResults:
        self.stepdeck.before_update()
        device_times = getattr(model_output, "iteration_records", ())
        if device_times and _quiet():
            model_output.iteration_records = []  # the API server would log each
        results: StepResults = super().update_from_output(output, model_output)
        self.stepdeck.after_update(output, results, device_times)
        return results


class _DisabledRank:
    """A rank whose hooks do nothing, for a vLLM in which the plug-in cannot work."""

    def __init__(self, problem: str) -> None:
        log.error("stepdeck records nothing, and vLLM schedules as it would alone: %s", problem)
        self._problem = problem

    def __getattr__(self, hook: str) -> Any:
        return lambda *arguments, **options: None

    def obey(self, command: object, core: object) -> Refusal:
        return Refusal(self._problem)


class VllmScheduler:
    """Makes the scheduler that vLLM would have chosen, with the plug-in where the seams allow."""

    def __new__(cls, vllm_config: Any, **arguments: Any) -> Any:
        if getattr(vllm_config, "diffusion_config", None):
            raise ValueError("diffusion models have their own scheduler; drop --scheduler-cls")
        if _quiet() and not has_device_times(vllm_config, bool(arguments.get("collect_stats"))):
            vllm_config.observability_config.enable_logging_iteration_details = False
        arguments["vllm_config"] = vllm_config
        stock = _stock_class(vllm_config)
        found = seams.check(seams.RECORDING)
        if found.cannot_record:
            scheduler = stock(**arguments)
            scheduler.stepdeck = _DisabledRank(found.cannot_record)
            return scheduler
        why_unproven = prove_steering(arguments)
        scheduler = _watched(stock)(**arguments)
        try:
            scheduler.stepdeck = EngineCorePlugin(scheduler, why_unproven)
        except Exception as error:
            scheduler.stepdeck = _DisabledRank(f"the plug-in could not start: {error!r}")
        else:
            switchable = ", ".join(scheduler.stepdeck.switchable_keys()) or "no policy key"
            log.info("stepdeck has tried steering, and can switch %s", switchable)
        return scheduler


def prove_steering(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The policy keys that a scheduler with these arguments of vLLM's does not obey, and why."""
    watched = _watched(_stock_class(arguments["vllm_config"]))
    return unproven_keys(partial(_scratch_scheduler, watched), arguments)


def _scratch_scheduler(watched: Any, **arguments: Any) -> Any:
    scheduler = watched(**arguments)
    scheduler.stepdeck = EngineCorePlugin(scheduler, {})
    return scheduler


def _stock_class(config: VllmConfig) -> Any:
    unplugged: Any = copy.copy(config.scheduler_config)
    unplugged.scheduler_cls = None
    return unplugged.get_scheduler_cls()


def _watched(stock: type) -> Any:
    return type(stock.__name__, (_Watched, stock), {})


def _quiet() -> bool:
    return os.environ.get(QUIET_VARIABLE) == "1"


def _answer(core: Any, text: str) -> str | Future[str]:
    """The engine core's utility method, which vLLM finds by name and calls between two steps."""
    rank, command = core.scheduler.stepdeck, read_command(text)
    if isinstance(command, Watch):
        return next_long_step(rank.step_in_progress)
    return as_text(rank.obey(command, core))


setattr(EngineCore, UTILITY, _answer)
