"""The plug-in in one engine core. If it fails, vLLM goes on scheduling as it would alone."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.protocol.status import Fairness, ReplicaStatus, StepInProgress
from engine_bridge.scheduling.pacing.costs import Backlog, MeasuredCosts
from engine_bridge.scheduling.pacing.pacer import Pacer
from engine_bridge.scheduling.pacing.rule import Allowance
from engine_bridge.vllm_plugin.interface import (
    CoupledEngineCore,
    IterationRecord,
    Scheduler,
    SchedulerOutput,
    StepResults,
)
from engine_bridge.vllm_plugin.obedience import PolicyViolation
from engine_bridge.vllm_plugin.observer import Decision, StepObserver
from engine_bridge.vllm_plugin.steering import Steering
from engine_bridge.vllm_plugin.stock import describe, ranks_are_coupled
from engine_bridge.vllm_plugin.timing import StepTimer
from engine_bridge.vllm_plugin.wire import (
    Attach,
    Commit,
    Poll,
    Prepare,
    RankCommand,
    RankReply,
    RankReport,
    Refusal,
)

log = logging.getLogger("vllm.stepdeck")

P = ParamSpec("P")
T = TypeVar("T")

_NO_PROMPT, _NO_SEAT = Allowance(0, Reason.NO_PROMPT), Allowance(0, Reason.NO_SEAT)


def _never_raises(
    hook: Callable[Concatenate["EngineCorePlugin", P], T],
) -> Callable[Concatenate["EngineCorePlugin", P], T | None]:
    """Keep a hook's exception from vLLM. All hooks then stop, as our state cannot be trusted."""

    @wraps(hook)
    def call(rank: "EngineCorePlugin", /, *arguments: P.args, **options: P.kwargs) -> T | None:
        if rank.broken:
            return None
        try:
            return hook(rank, *arguments, **options)
        except Exception as error:
            rank.broken = True
            rank.fall_back("the plug-in failed, and records nothing until vLLM restarts", error)
            return None

    return call


class EngineCorePlugin:
    """The plug-in's state in one engine core (a data-parallel rank). vLLM's scheduler calls its
    hooks, and the API server sends it commands."""

    def __init__(self, scheduler: Scheduler, why_unproven: Mapping[str, str]) -> None:
        self.broken = False
        self.error: Exception | None = None  # behind the latest fall-back
        self._scheduler = scheduler
        self._description = describe(scheduler, why_unproven)
        self._violated: dict[str, str] = {}  # policy keys, with what vLLM did
        self._policy = self._stock = self._description.stock_policy
        self._version = 0
        self._costs = MeasuredCosts()
        on_device = self._description.capabilities.step_time == "device"
        self._timer = StepTimer(self._costs, device_times=on_device)
        self._observer = StepObserver(scheduler, self._timer)
        self._requests = self._observer.requests
        self._coupled = ranks_are_coupled(scheduler.vllm_config)
        self._core: CoupledEngineCore | None = None
        self._origin = math.inf  # this machine's monotonic time when the boot's clock read zero
        self._steering: Steering | None = None  # None while the policy is vLLM's own
        self._steered_from = 0  # the first step that it planned
        self._prepared: tuple[Policy, Steering | None] = self._stock, None
        self._fault: str | None = None
        self._updating = False
        self._collected_at = 0.0

    def fall_back(self, what: str, error: Exception) -> None:
        self.error = error
        if isinstance(error, PolicyViolation):
            self._violated |= dict.fromkeys(error.keys, str(error))
            self._fault = f"Back on vLLM's own scheduling: {error}"
            log.error("stepdeck: %s. Fixed from now on: %s", self._fault, ", ".join(error.keys))
        else:
            self._fault = f"Back on vLLM's own scheduling: {what} ({error!r})"
            log.error("stepdeck: %s", self._fault, exc_info=error)
        self._observer.obstacles.stop_listening()
        self._use(self._stock, None)

    @_never_raises
    def added(self, vllm_id: str) -> None:
        self._observer.added(vllm_id, self._now())

    @_never_raises
    def finished(self) -> None:
        if not self._updating:  # those end after their step
            self._observer.finished(self._now(), self._observer.steps)

    @_never_raises
    def before_schedule(self) -> bool:
        """Steer the step that vLLM is about to plan. Says whether a policy is in force."""
        now, requests, obstacles = self._now(), self._requests, self._observer.obstacles
        free_slots = self._policy.max_num_seqs - requests.slots_taken()
        if requests.session_turns:  # a session's next turn has its slot already
            free_slots += sum(requests.open[name].turn > 1 for name in requests.waiting)
        contended, allowance = False, _NO_SEAT if requests.waiting else _NO_PROMPT
        obstacles.new_step()
        if requests.prefilling or (requests.waiting and free_slots > 0):
            contended, allowance = self._steered(now, free_slots) or self._unsteered()
            # Listening costs time, and a started prompt that gets its tokens needs no explaining.
            if not requests.prefilling or (
                self._steering and self._steering.front_may_be_blocked()
            ):
                obstacles.listen()
        self._decision = Decision(now, contended, allowance, self._version)
        return self._steering is not None

    @_never_raises
    def after_schedule(self, output: SchedulerOutput, throttled: bool) -> None:
        observer, requests, decision = self._observer, self._requests, self._decision
        observer.obstacles.stop_listening()
        if throttled and decision.contended and not self._steering:  # vLLM's own cadence
            ran = output.num_scheduled_tokens.keys() - requests.decoding.keys()
            given_way = Allowance(self._stock.chunk, Reason.QUEUE_NOT_DRAINING)
            decision = decision._replace(
                allowance=given_way if ran else Allowance(0, Reason.CADENCE_CLOSED)
            )
        step = observer.scheduled(output, decision, self._now())
        if self._steering:
            try:
                self._steering.planned(output, step)
            except Exception as error:
                self.fall_back("steering failed", error)

    @_never_raises
    def before_update(self) -> None:
        self._updating, self._collected_at = True, self._now()

    @_never_raises
    def after_update(
        self, output: SchedulerOutput, results: StepResults, device_times: Iterable[IterationRecord]
    ) -> None:
        self._updating = False
        step = self._observer.updated(output, results, device_times, self._collected_at)
        pacer = self._steering.pacer if self._steering else None
        if step and pacer and pacer.rule and step.step >= self._steered_from:
            in_flight = next((each.event for each in self._observer.in_flight), None)
            try:
                pacer.observe(self._timer.with_own_time(step, in_flight), fit=False)
            except Exception as error:
                self.fall_back("the pacing rule failed", error)

    def switchable_keys(self) -> list[str]:
        return [key for key in Policy.model_fields if key not in self._why_fixed()]

    def step_in_progress(self) -> StepInProgress | None:
        """The step in flight with the most prompt tokens, since the host cannot tell which of
        several holds it up. It is called from another thread."""
        steps = [each.event for each in self._observer.in_flight.copy()]
        if self.broken or not steps:
            return None
        step = StepInProgress.of(max(steps, key=lambda each: each.prefill_tokens))
        step.started_at = max(steps[0].started_at, self._collected_at)
        return step.at(self._now())

    def obey(self, command: RankCommand, core: CoupledEngineCore | None) -> RankReply:
        match command:
            case Attach(replica, now):
                # A message is only ever late, so the earliest origin is the truest.
                self._origin = min(self._origin, time.monotonic() - now)
                self._requests.replica, self._core = replica, core
                return self._description
            case Poll():
                if self.broken or not (self._requests.open or self._observer.in_flight):
                    self._timer.flush()
                return RankReport(self._timer.take(), self._status(), self._fault, self._violated)
            case Prepare(policy):
                return self._prepare(policy)
            case Commit(version):
                self._use(*self._prepared)
                self._version = version
                self._fault = self._fault if self.broken else None
        return None

    def _now(self) -> float:
        return time.monotonic() - (0.0 if self._origin == math.inf else self._origin)

    def _steered(self, now: float, free_slots: int) -> tuple[bool, Allowance] | None:
        if not self._steering:
            return None
        counter = self._core.step_counter if self._coupled and self._core else self._observer.steps
        try:
            return self._steering.set_budget(now, counter, free_slots)
        except Exception as error:
            self.fall_back("the pacing rule failed", error)
            return None

    def _unsteered(self) -> tuple[bool, Allowance]:
        contended = self._requests.any_decode()
        reason = Reason.UNPACED if contended else Reason.NO_DECODE
        return contended, Allowance(self._stock.chunk, reason)

    def _why_fixed(self) -> dict[str, str]:
        return self._description.capabilities.why_fixed | self._violated

    def _prepare(self, policy: Policy) -> Refusal | None:
        steering = None
        if policy.model_dump() != self._stock.model_dump():
            if self.broken:
                return Refusal(str(self._fault))
            why_fixed = self._why_fixed()
            for key in policy.changes_from(self._stock).keys() & why_fixed.keys():
                return Refusal(f"{key} is fixed: {why_fixed[key]}")
            try:
                pacer = Pacer(policy, self._costs)
            except StepdeckError as error:
                return Refusal(str(error))
            steering = Steering(
                self._scheduler,
                self._observer,
                policy,
                self._stock,
                pacer,
                may_reorder="short_first" not in why_fixed,
            )
        self._prepared = policy, steering
        return None

    def _use(self, policy: Policy, steering: Steering | None) -> None:
        if self._steering:
            self._steering.stop()
        self._policy, self._steering, self._steered_from = policy, steering, self._observer.steps
        self._observer.looks_up_arrivals = policy.short_first > 0 or policy.fair_share
        self._requests.queue.share_by(policy, self._requests.running() if policy.fair_share else ())
        if steering:
            steering.start()

    def _status(self) -> ReplicaStatus:
        requests, pool = self._requests, self._observer.pool
        running, waiting = (
            self._scheduler.get_request_counts() if self.broken else requests.counts()
        )
        in_flight = bool(self._observer.in_flight) and not self.broken
        status = ReplicaStatus(
            replica=requests.replica,
            policy_version=self._version,
            idle=not (running or waiting or in_flight),
            running=running,
            waiting=waiting,
            kv_used_blocks=pool.used_blocks(),
            kv_total_blocks=pool.total_blocks,
            kv_groups=[],
            kv_hybrid=pool.is_hybrid,
            fairness=Fairness(),
        )
        if self.broken:
            return status
        started = requests.prefilling.values()
        backlog = requests.waiting_prompt_tokens
        backlog += sum(each.prompt_left for each in started)
        status.drain_estimate_s = self._costs.drain_s(
            [each.tokens_left for each in started] + requests.decodes_left(),
            Backlog(len(requests.waiting), requests.waiting_tokens_left, backlog),
            self._policy.max_num_seqs,
        )
        if oldest := requests.queue.longest_waiting(started):
            status.oldest_wait_s = self._now() - oldest.arrived_at
            status.oldest_wait_priority = oldest.priority
        if self._steering:
            status.fairness = self._steering.pacer.fairness(backlog)
        status.fairness.local_prefill_backlog_tokens = backlog
        return status
