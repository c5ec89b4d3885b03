"""A switchback on a running engine, stored as a run whose trials are its slices."""

import math
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import scipy.special  # noqa: F401  # now, or the first interval would hold up the watch on limits

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.following import RingFollower
from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy, check_live
from engine_bridge.protocol.status import Status
from recipes.analysis.rounds import next_round
from recipes.analysis.slices import Slice, is_measured
from recipes.analysis.switchback import long_waits, switchback_recipe
from recipes.reports.content import figures
from recipes.results.metrics import METRICS
from recipes.results.runs import RunResult, Trial
from recipes.results.switchback import CELL, Switchback
from recipes.results.tuning import Limit
from recipes.runner.engine_testbed import LEASE_WAIT_S, when_free
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.storing import finish_run, stored_trial
from recipes.stored import RunContext, StoredRun
from recipes.switchback.limits import LimitWatch
from recipes.switchback.turns import Glance, Turns
from storage.db.records import Range, RunState
from storage.history import History

MOST_MINUTES, SHORTEST_SLICE_S, MOST_PAIRS = 1440, 0.1, 5000

_READING_S = 0.25
_PAGE_EVENTS = 5000
_RESTORE_WAIT_S = 30.0
_RUNNING_ESTIMATES = ("itl_p99_ms", "itl_max_ms", "ttft_p50_ms")


def plan_switchback(
    change: Mapping[str, Any],
    minutes: float,
    slice_s: float,
    limits: Sequence[Limit] = (),
    decide_by: Sequence[str] = (),
) -> Switchback:
    if not 0 < minutes <= MOST_MINUTES:
        raise BadInput(f"--minutes must be above 0 and at most {MOST_MINUTES}, not {minutes:g}")
    if not slice_s >= SHORTEST_SLICE_S:
        raise BadInput(f"--slice must be at least {SHORTEST_SLICE_S} seconds, not {slice_s:g}")
    if not 1 <= (pairs := math.floor(minutes * 30 / slice_s + 1e-9)) <= MOST_PAIRS:
        raise BadInput(
            f"--minutes {minutes:g} holds {pairs:,} pairs of slices of {slice_s:g} s; a switchback "
            f"takes 1 to {MOST_PAIRS:,}, and needs a dozen or so to tell much"
        )
    LimitWatch(limits, ())
    for metric in decide_by:
        if not is_measured(metric):
            raise BadInput(
                f"a switchback cannot decide by {metric}; "
                "it measures TTFT, ITL, stalls and decode steps"
            )
    return Switchback(
        change=dict(change),
        pairs=pairs,
        slice_s=slice_s,
        limits=tuple(limits),
        decide_by=list(decide_by),
    )


def run_switchback(
    plan: Switchback, history: History, client: EngineClient, progress: ProgressReporter
) -> RunResult:
    """A cancelled one has the status "interrupted". The engine itself restores the policy."""
    status = client.status()
    _check(plan, status, Policy.reported(status.policy))
    holder = f"switchback {os.getpid()}-{secrets.token_hex(3)}"
    with ExitStack() as held:
        lease = when_free(
            lambda: held.enter_context(client.lease(holder, restores=True)),
            LEASE_WAIT_S,
            progress,
            "another runner to leave the engine",
        )
        found = Policy.reported(lease.restore)
        _check(plan, status, found)
        if lease.inherited_from:  # it died, and left its own policy
            client.set_policy(lease.restore, live=True, holder=holder)
        return _LiveRun(plan, found, history, client, holder, progress).execute(held)


def _check(plan: Switchback, status: Status, found: Policy) -> None:
    status.check(changed := found.merged(plan.change))
    check_live(found, changed, allowed=status.capabilities.live_switch)


class _LiveRun:
    """Is the `BusyEngine` of its own turns, and stores every event that it reads."""

    def __init__(
        self,
        plan: Switchback,
        found: Policy,
        history: History,
        client: EngineClient,
        holder: str,
        progress: ProgressReporter,
    ) -> None:
        self._plan = plan
        self._history = history
        self._client = client
        self._holder = holder
        self._progress = progress
        self._status = status = client.status()
        self._follower = RingFollower(client, status, backlog=0)
        self._boot = self._follower.boot
        self._version: int | None = status.policy_version  # None once the turns are over
        self._trials: list[Trial] = []
        self._estimates = ""
        self._turns = Turns(plan, found, self, self._store)
        notes = list(status.notices)
        if not found.merged(plan.change).changes_from(found):
            notes.append("the change is in force already, so any difference is noise")
        context = RunContext(repeats=plan.pairs, url=self._boot.url, switchback=plan, notes=notes)
        self._run_id = progress.run_id = history.runs.create(
            "recipe",
            switchback_recipe(plan, None).name,
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            url=client.url,
            seed=plan.seed,
            policy=found.model_dump(),
            versions=status.versions,
            context=msgspec.to_builtins(context),
        )

    def execute(self, lease: ExitStack) -> RunResult:
        self._progress.plan_trials(0, [CELL] * 2 * self._plan.pairs)
        try:
            with lease:
                self._plan.checks = self._turns.take(self._announce)
                while self._plan.until_settled and self._begin_round():
                    self._plan.checks = self._turns.take(self._announce)
            self._await_restore()
        except (Cancelled, Busy) as stop:
            with suppress(StepdeckError):
                self._await_restore()
            return self._finish("interrupted", str(stop) or "it was cancelled")
        except BaseException as error:
            lost = isinstance(error, Unavailable | KeyboardInterrupt)
            self._finish("interrupted" if lost else "failed", str(error) or type(error).__name__)
            raise
        return self._finish("finished", None)

    def _begin_round(self) -> bool:
        """Raise the pairs to the next round's. False if it is settled, or can go no further."""
        plan, runs = self._plan, self._history.runs
        if any(check.verdict == "fail" for check in plan.checks):
            return False
        self._turns.end_round()
        run = StoredRun(self._history, self._run_id)
        planned = run.context.planned_repeats or plan.pairs
        pairs = next_round(run.result_of(self._trials, round_ended=True), planned, plan.pairs)
        if pairs is None or pairs > min(MOST_PAIRS, MOST_MINUTES * 30 / plan.slice_s):
            return False
        self._progress.plan_trials(len(self._trials), [CELL] * 2 * (pairs - plan.pairs))
        plan.pairs = pairs
        runs.update_context(self._run_id, repeats=pairs, planned_repeats=planned)
        return True

    def switch(self, policy: Policy) -> None:
        reply = self._client.set_policy(
            policy.model_dump(), if_version=self._version, live=True, holder=self._holder
        )
        self._version = reply.policy_version

    def read(self, until: float) -> Glance:
        time.sleep(max(0.0, min(_READING_S, until - self._status.time)))
        self._status = status = self._client.status()
        if status.boot_id != self._boot.boot_id:
            raise Unavailable(f"the engine at {self._client.url} has restarted")
        if self._version not in (None, status.policy_version):
            raise Busy("the policy was switched from elsewhere")
        events: list[AnyEvent] = []
        missed = 0
        while (page := self._follower.poll(_PAGE_EVENTS)).events:
            self._history.events.store(self._run_id, page.boot, page.events, page.after)
            events, missed = events + page.events, missed + page.missed
            if page.last_seq >= status.last_seq:
                break
        return Glance(status.time, events, status.idle, missed)

    def _await_restore(self) -> None:
        deadline = time.monotonic() + _RESTORE_WAIT_S
        while (lease := self._client.status().lease) and lease.holder == self._holder:
            if time.monotonic() > deadline:
                raise Unavailable(
                    "the engine has not yet put its policy back, and goes on trying; "
                    "`stepdeck policy show` tells how it stands"
                )
            time.sleep(_READING_S)
        self._version = None
        self._turns.await_first_tokens()

    def _announce(self, turn: Slice, slices_passed: float) -> None:
        topic = f"pair {turn.repeat + 1} of {self._plan.pairs}, {turn.arm}"
        self._progress.announce(topic + self._estimates, slices_passed - len(self._trials))

    def _store(self, closed: Slice) -> None:
        self._trials.append(trial := closed.trial(CELL, self._plan.seed))
        ranges = [Range(self._boot.boot_id, *closed.seqs)] if closed.seqs else []
        self._history.trials.add(self._run_id, stored_trial(trial, ranges))
        self._progress.end_trial(self._result_so_far)

    def _result_so_far(self) -> RunResult:
        result = StoredRun(self._history, self._run_id).result_of(self._trials)
        self._estimates = _running_estimates(result, self._plan)
        return result

    def _finish(self, state: RunState, cause: str | None) -> RunResult:
        self._turns.close()
        self._history.runs.update_context(self._run_id, switchback=msgspec.to_builtins(self._plan))
        return finish_run(self._history, self._run_id, state, cause, self._progress)


def _running_estimates(result: RunResult, plan: Switchback) -> str:
    parts = [
        f"{METRICS[metric].label} {figures.change(each.change)}"
        + "?" * (each.outcome == "inconclusive")
        for metric in _RUNNING_ESTIMATES
        for each in result.comparisons
        if each.metric == metric and each.pairs > 1
    ]
    if long_waits(result.trials, plan.slice_s):
        parts.append("waits are long against a slice")
    if not any(trial.distributions for trial in result.trials):
        parts = ["no traffic"]
    return f"; so far {', '.join(parts)}" if parts else ""
