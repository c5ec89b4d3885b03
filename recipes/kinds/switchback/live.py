"""A switchback on running servers, stored as a run whose trials are its slices."""

import math
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import scipy.special  # noqa: F401  # now, or the first interval would hold up the watch on limits

from engine_bridge.client.fleet import Fleet
from engine_bridge.client.following import EventPage
from engine_bridge.client.keys import Keys
from engine_bridge.client.survey import Answering, survey
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy
from engine_bridge.support.display import listing
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.slices import Slice, is_measured
from recipes.judge.switchback import long_waits, switchback_recipe
from recipes.kinds.switchback.checking import check_change, servers_to_test
from recipes.kinds.switchback.server import LEASE_S, LeasedServer
from recipes.kinds.switchback.turns import PolicyAlternator
from recipes.results import figures
from recipes.results.runs import RunResult
from recipes.results.switchback import CELL, Switchback
from recipes.runner.engine_testbed import LEASE_WAIT_S, when_free
from recipes.runner.lifecycle import ActiveRun
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.testbed import ServerInfo
from recipes.stored import RunContext
from storage.db.records import Range
from storage.history import History

MOST_MINUTES, SHORTEST_SLICE_S, MOST_PAIRS = 1440, 0.1, 5000

_READING_S = 0.25
_LOOK_S = 0.05  # between looks at what the servers' threads have read
_RESTORE_WAIT_S = 30.0
_RUNNING_ESTIMATES = ("itl_p99_ms", "itl_max_ms", "ttft_p50_ms")


def plan_switchback(
    change: Mapping[str, Any],
    minutes: float,
    slice_s: float,
    limits: Sequence[Limit] = (),
    decide_by: Sequence[str] = (),
    *,
    canary: int | None = None,
    together: bool = False,
) -> Switchback:
    if canary is not None and canary < 1:
        raise BadInput(f"--canary must be at least 1 server, not {canary}")
    if canary and together:
        raise BadInput("--together gives every server the change at once, which --canary forbids")
    if not 0 < minutes <= MOST_MINUTES:
        raise BadInput(
            f"the test must last above 0 and at most {MOST_MINUTES} minutes, not {minutes:g}"
        )
    if not slice_s >= SHORTEST_SLICE_S:
        raise BadInput(f"--slice must be at least {SHORTEST_SLICE_S} seconds, not {slice_s:g}")
    if not 1 <= (pairs := math.floor(minutes * 30 / slice_s + 1e-9)) <= MOST_PAIRS:
        raise BadInput(
            f"{minutes:g} minutes hold {pairs:,} pairs of slices of {slice_s:g} s; a switchback "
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
        canary=canary,
        together=together,
    )


def run_switchback(
    plan: Switchback, history: History, fleet: Fleet, keys: Keys, progress: ProgressReporter
) -> RunResult:
    """Run a switchback test. If cancelled, it ends as "interrupted". In every case each server
    itself restores its policy, when its lease ends."""
    holder = f"switchback {os.getpid()}-{secrets.token_hex(3)}"
    with survey(fleet, keys) as found, ExitStack() as held:
        servers, notes = servers_to_test(plan, found)
        leased = {each.name: _lease(plan, each, holder, held, progress) for each in servers}
        url = without_secrets(servers[0].client.url) if len(servers) == 1 else None
        context = RunContext(repeats=plan.pairs, url=url, switchback=plan)
        run = ActiveRun("switchback", history, context, progress)
        work = _LiveWork(plan, run, leased)
        policies = [server.found for server in leased.values()]
        run.note([*(n for each in servers for n in each.status.notices), *notes])
        run.note(_baseline_notes(policies))
        run.create(switchback_recipe(plan, None), _identity(servers, policies, url))
        return run.carry_out(work.do)


def _lease(
    plan: Switchback, server: Answering, holder: str, held: ExitStack, progress: ProgressReporter
) -> LeasedServer:
    own, client = held.enter_context(ExitStack()), server.client
    lease = when_free(
        lambda: own.enter_context(client.lease(holder, LEASE_S, restores=True)),
        LEASE_WAIT_S,
        progress,
        f"another runner to leave {server.name}",
    )
    check_change(plan, server.status, Policy.reported(lease.restore))
    if lease.inherited_from:  # it died, and left its own policy
        client.set_policy(lease.restore, live=True, holder=holder)
    interval_s = min(_READING_S, max(_LOOK_S, plan.slice_s / 10))
    return LeasedServer(server, lease, own, interval_s)


def _baseline_notes(policies: Sequence[Policy]) -> Iterator[str]:
    if keys := {key: None for policy in policies for key in policy.changes_from(policies[0])}:
        yield (
            f"the servers' policies differ in {listing([*keys])}. Each server's baseline is its "
            "own policy, and the change goes on top of that"
        )


def _identity(servers: list[Answering], policies: list[Policy], url: str | None) -> ServerInfo:
    statuses = [server.status for server in servers]
    is_one_policy = not any(policy.changes_from(policies[0]) for policy in policies)
    return ServerInfo(
        model=", ".join(dict.fromkeys(status.model for status in statuses)),
        device=", ".join(dict.fromkeys(filter(None, (s.device for s in statuses)))) or None,
        simulated=any(status.simulated for status in statuses),
        url=url,
        policy=policies[0].model_dump() if is_one_policy else None,
        versions=statuses[0].versions,
    )


def _wait(seconds: float) -> float:
    time.sleep(min(seconds, _LOOK_S))
    return time.monotonic()


class _LiveWork:
    """Runs a `PolicyAlternator` on real servers, and stores each event and slice."""

    def __init__(self, plan: Switchback, run: ActiveRun, servers: dict[str, LeasedServer]) -> None:
        self._plan = plan
        self._run = run
        self._servers = servers
        self._estimates = ""
        self._turns_reported = 0
        self._restore_by: float | None = None
        self._turns = PolicyAlternator(plan, servers, _wait, self._store)

    def do(self) -> None:
        try:
            for server in self._servers.values():
                server.start(self._store_events)
            self._take_turns()
            while self._plan.until_settled and self._add_round():
                self._take_turns()
            self._restore()
            self._turns.await_first_tokens()
        except (Cancelled, Busy) as stop:
            with suppress(StepdeckError):
                self._restore()
                self._turns.await_first_tokens()
            raise Cancelled(str(stop)) from None
        finally:
            with suppress(StepdeckError):
                self._restore()
            for server in self._servers.values():
                server.close()
            self._turns.close()
            self._report_turns()
            self._run.save_context()

    def _take_turns(self) -> None:
        done = self._turns_reported
        self._run.progress.plan_trials(done, [CELL] * (2 * self._plan.pairs - done))
        self._plan.checks = self._turns.take(self._announce)

    def _add_round(self) -> bool:
        plan = self._plan
        if any(check.verdict == "fail" for check in plan.checks):
            return False
        self._turns.end_round()
        self._report_turns()
        self._run.save_context()
        added = self._run.add_round(min(MOST_PAIRS, MOST_MINUTES * 30 / plan.slice_s))
        plan.pairs = self._run.context.repeats
        return added

    def _restore(self) -> None:
        """End every lease, and wait for the servers that still answer to put their policy back."""
        for server in self._servers.values():
            server.release()
        self._restore_by = self._restore_by or time.monotonic() + _RESTORE_WAIT_S
        while waiting := [name for name, server in self._servers.items() if server.is_returning]:
            if time.monotonic() > self._restore_by:
                raise Unavailable(
                    f"the policy is not yet back on {listing(waiting)}, which goes on trying; "
                    "`stepdeck policy show` tells how it stands"
                )
            time.sleep(_LOOK_S)

    def _announce(self, pair: int, arm: str, turns_passed: float) -> None:
        plan = self._plan
        self._report_turns()
        if len(plan.servers) > 1:
            present = sum(not each.left for each in plan.servers.values())
            lost = f" of {len(plan.servers)}" if present < len(plan.servers) else ""
            arm = f"{arm} on" if plan.together else "taking turns on"
            arm += f" {present}{lost} servers"
        topic = f"pair {pair + 1} of {plan.pairs}, {arm}"
        self._run.progress.announce(topic, turns_passed - self._turns_reported, self._estimates)

    def _report_turns(self) -> None:
        """Progress counts turns, each of which is a slice on every server."""
        while self._turns_reported < self._turns.turns_stored:
            self._turns_reported += 1
            self._run.save_context()
            self._run.progress.end_trial(self._result_so_far)

    def _store_events(self, page: EventPage) -> None:
        self._run.history.events.store(self._run.run_id, page.boot, page.events, page.after)

    def _store(self, closed: Slice) -> None:
        boot_id = self._servers[str(closed.server)].boot.boot_id
        ranges = [Range(boot_id, *closed.seqs)] if closed.seqs else []
        self._run.add(closed.trial(CELL, self._plan.seed, self._plan.decide_by), ranges)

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
