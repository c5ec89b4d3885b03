"""`--scheduler-cls`: vLLM's own scheduler, with stepdeck told before and after each call."""

import copy
import logging
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vllm.v1.engine.core import EngineCore

from engine_bridge.vllm_plugin import seams
from engine_bridge.vllm_plugin.rank import Rank
from engine_bridge.vllm_plugin.watchdog import next_long_step
from engine_bridge.vllm_plugin.wire import UTILITY, Refusal, Watch, as_text, read_command

log = logging.getLogger("vllm.stepdeck")

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class _Watched(_Stock):  # type: ignore[misc]
    """Goes in front of a stock scheduler. No call to the rank raises."""

    stepdeck: Rank

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        self.stepdeck.added(request)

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

    def update_from_output(self, output: Any, model_output: Any) -> Any:
        self.stepdeck.before_update()
        results = super().update_from_output(output, model_output)
        self.stepdeck.after_update(output, model_output, results)
        return results


class _NoRank:
    """Stands in where the plug-in cannot work: every hook does nothing."""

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
        unplugged = copy.copy(vllm_config.scheduler_config)
        unplugged.scheduler_cls = None
        stock = unplugged.get_scheduler_cls()
        found = seams.check(seams.RECORDING)
        if found.cannot_record:
            scheduler = stock(vllm_config=vllm_config, **arguments)
            scheduler.stepdeck = _NoRank(found.cannot_record)
            return scheduler
        watched = type(stock.__name__, (_Watched, stock), {})
        scheduler = watched(vllm_config=vllm_config, **arguments)
        try:
            scheduler.stepdeck = Rank(scheduler, vllm_config, found.cannot_steer)
        except Exception as error:
            scheduler.stepdeck = _NoRank(f"the plug-in could not start: {error!r}")
        return scheduler


def _answer(core: Any, text: str) -> str | Future[str]:
    """vLLM finds a utility by its name on the engine core, and calls it between two steps."""
    rank, command = core.scheduler.stepdeck, read_command(text)
    if isinstance(command, Watch):
        return next_long_step(rank.step_in_progress)
    return as_text(rank.obey(command, core))


setattr(EngineCore, UTILITY, _answer)
