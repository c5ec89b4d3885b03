"""A switchback on a running engine, stored as a run whose trials are its slices."""

import math
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import scipy.special  # noqa: F401  # now, or the first interval would hold up the watch on limits

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.following import RingFollower
from engine_bridge.protocol.boot import AnyEvent, without_secrets
from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy, check_live
from engine_bridge.protocol.status import Status
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.slices import Slice, is_measured
from recipes.judge.switchback import long_waits, switchback_recipe
from recipes.kinds.switchback.turns import PolicyAlternator, Reading
from recipes.results import figures
from recipes.results.runs import RunResult
from recipes.results.switchback import CELL, Switchback
from recipes.runner.engine_testbed import LEASE_RAN_OUT, LEASE_WAIT_S, when_free
from recipes.runner.lifecycle import ActiveRun
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.testbed import ServerInfo
from recipes.stored import RunContext
from storage.db.records import Range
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
    for watched in (limit.definition for limit in limits):
        if watched.family is None or watched.source == "client":
            raise BadInput(
                f"a switchback cannot watch {watched.label}; limit latencies, "
                'as in "ITL p99 under 100 ms"'
            )
    for metric in decide_by:
        if not is_measured(METRICS[metric]):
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
    """Run a switchback test. If cancelled, it ends as "interrupted". In every case the engine
    itself restores the policy, when the lease ends."""
    status = client.status()
    _check(plan, status, Policy.reported(status.policy))
    holder = f"switchback {os.getpid()}-{secrets.token_hex(3)}"
    context = RunContext(repeats=plan.pairs, url=without_secrets(client.url), switchback=plan)
    run = ActiveRun("switchback", history, context, progress)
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
        return run.carry_out(partial(_LiveWork(plan, found, run, client, lease).do, held))


def _check(plan: Switchback, status: Status, found: Policy) -> None:
    status.check(changed := found.merged(plan.change))
    check_live(found, changed, allowed=status.capabilities.live_switch)


class _LiveWork:
    """The `BusyEngine` of a `PolicyAlternator` on a real engine. It stores each event read."""

    def __init__(
        self, plan: Switchback, found: Policy, run: ActiveRun, client: EngineClient, lease: Lease
    ) -> None:
        self._plan = plan
        self._run = run
        self._client = client
        self._holder, self._lease_number = lease.holder, lease.number
        self._status = status = client.status()
        self._follower = RingFollower(client, status, backlog=0)
        self._boot = self._follower.boot
        self._version: int | None = status.policy_version  # None once the turns are over
        self._estimates = ""
        self._turns = PolicyAlternator(plan, found, self, self._store)
        run.note(status.notices)
        if not found.merged(plan.change).changes_from(found):
            run.note(["the change is in force already, so any difference is noise"])
        server = ServerInfo(
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            url=client.url,
            policy=found.model_dump(),
            versions=status.versions,
        )
        run.create(switchback_recipe(plan, None), server)

    def do(self, lease: ExitStack) -> None:
        try:
            with lease:
                self._take_turns()
                while self._plan.until_settled and self._add_round():
                    self._take_turns()
            self._await_restore()
        except (Cancelled, Busy) as stop:
            with suppress(StepdeckError):
                self._await_restore()
            raise Cancelled(str(stop)) from None
        finally:
            self._turns.close()
            self._run.save_context()

    def _take_turns(self) -> None:
        done = len(self._run.trials)
        self._run.progress.plan_trials(done, [CELL] * (2 * self._plan.pairs - done))
        self._plan.checks = self._turns.take(self._announce)

    def _add_round(self) -> bool:
        plan = self._plan
        if any(check.verdict == "fail" for check in plan.checks):
            return False
        self._turns.end_round()
        added = self._run.add_round(min(MOST_PAIRS, MOST_MINUTES * 30 / plan.slice_s))
        plan.pairs = self._run.context.repeats
        return added

    def switch(self, policy: Policy) -> None:
        try:
            reply = self._client.set_policy(
                policy.model_dump(), if_version=self._version, live=True, holder=self._holder
            )
        except Busy:
            self._check_in_charge(self._client.status())
            raise
        self._version = reply.policy_version

    def _check_in_charge(self, status: Status) -> None:
        """Raise Busy if the turns are no longer ours to take. The lease comes first, since the
        engine's restore at its end is a switch too."""
        lease, ours = status.lease, (self._holder, self._lease_number)
        if not lease or lease.expired or (lease.holder, lease.number) != ours:
            raise Busy(LEASE_RAN_OUT)
        if self._version != status.policy_version:
            raise Busy("the policy was switched from elsewhere")

    def read(self, until: float) -> Reading:
        time.sleep(max(0.0, min(_READING_S, until - self._status.time)))
        self._status = status = self._client.status()
        if status.boot_id != self._boot.boot_id:
            raise Unavailable(f"the engine at {self._client.url} has restarted")
        if self._version is not None:
            self._check_in_charge(status)
        events: list[AnyEvent] = []
        missed = 0
        while (page := self._follower.poll(_PAGE_EVENTS)).events:
            self._run.history.events.store(self._run.run_id, page.boot, page.events, page.after)
            events, missed = events + page.events, missed + page.missed
            if page.last_seq >= status.last_seq:
                break
        return Reading(status.time, events, status.idle, missed)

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

    def _announce(self, active: Slice, slices_passed: float) -> None:
        topic = f"pair {active.repeat + 1} of {self._plan.pairs}, {active.arm}"
        self._run.progress.announce(topic, slices_passed - len(self._run.trials), self._estimates)

    def _store(self, closed: Slice) -> None:
        ranges = [Range(self._boot.boot_id, *closed.seqs)] if closed.seqs else []
        self._run.add(closed.trial(CELL, self._plan.seed, self._plan.decide_by), ranges)
        self._run.progress.end_trial(self._result_so_far)

    def _result_so_far(self) -> RunResult:
        result = self._run.result_so_far()
        self._estimates = _running_estimates(result, self._plan)
        return result


def _running_estimates(result: RunResult, plan: Switchback) -> str:
    parts = [
        f"{METRICS[metric].label} {figures.change(each.change)}{doubt}"
        for metric in _RUNNING_ESTIMATES
        for each in result.comparisons
        if each.metric == metric and each.pairs > 1
        for doubt in ["?" if each.outcome == "inconclusive" else ""]
    ]
    if long_waits(result.trials, plan.slice_s):
        parts.append("waits are long against a slice")
    if not any(trial.distributions for trial in result.trials):
        parts = ["no traffic"]
    return f"so far {', '.join(parts)}" if parts else ""
