"""Switchbacks over a fleet, in virtual time and on made-up slices."""

import math
import random
from types import SimpleNamespace

import pytest

from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.judge.goals import parse_limits
from recipes.judge.switchback import switchback_result
from recipes.reports.content.results import result_report
from recipes.reports.document import Command
from recipes.results.notes import WarningNote
from recipes.results.runs import Trial
from recipes.results.switchback import Participation, Switchback
from recipes.runner.loads import Loads
from tests.recipes.kinds.switchback.virtual import (
    SimulatedFleet,
    least_loaded,
    round_robin,
    simulate_switchback,
)
from tests.recipes.shortcuts import COST, compared, rate, recipe

FOUND = Policy(prefix_caching=False)
CHANGE = {"step_ms": 40}


def fleet_of(count, balancer=round_robin, policies=None):
    cell = rate(2 * count, 150 * count, prompt=2000, output=40, arrivals="poisson")
    load = Loads(None, None).of(recipe(cell).cells[0], 0)
    return SimulatedFleet.of(policies or [FOUND] * count, load, balancer(), load_cost(COST))


class Slow:
    """A server that is slow to switch back. From `hangs_at` it is silent, until it is given up
    10 s later; its lease ends 8 s after that."""

    def __init__(self, server, hangs_at):
        self.server, self.found, self.hangs_at = server, server.found, hangs_at
        self.asked = []

    @property
    def has_returned(self):
        return self.server.now > self.hangs_at + 18

    @property
    def has_change(self):
        return self.server.engines[0].policy != self.found and not self.has_returned

    def switch(self, policy):
        self.asked.append((self.server.now + (0.3 if policy == self.found else 0), policy))

    def read(self):
        if self.server.now > self.hangs_at + 10:
            raise Unavailable("it does not answer")
        if self.server.now > self.hangs_at:
            return None
        while self.asked and self.asked[0][0] <= self.server.now:
            self.server.switch(self.asked.pop(0)[1])
        return self.server.read()


def watched(count, hangs=None, **plan):
    """The result, the most servers that had the change at once, and the time taken."""
    fleet, exposure = fleet_of(count), []
    slow = {
        name: Slow(own, (hangs or {}).get(name, math.inf)) for name, own in fleet.servers.items()
    }

    def wait(seconds):
        exposure.append(sum(each.has_change for each in slow.values()))
        return fleet.wait(seconds)

    watching = SimpleNamespace(servers=slow, wait=wait)
    result = simulate_switchback(Switchback(change=CHANGE, slice_s=5, **plan), watching)
    return result, max(exposure), fleet.now


@pytest.mark.parametrize(
    ("plan", "most", "pairs"),
    [({}, 3, 5), ({"canary": 1}, 1, 2), ({"canary": 9}, 3, 5), ({"together": True}, 5, 5)],
)
def test_exposure_is_bounded_although_switching_off_is_slow(plan, most, pairs):
    result, exposure, _ = watched(5, pairs=5, **plan)
    assert exposure == most
    assert [(each.pairs, each.left_out) for each in result.servers] == [(pairs, 0)] * 5
    assert compared(result, "itl_p99_ms").pairs == 5


@pytest.mark.parametrize("name", ["pod-0", "pod-1"])  # one of them hangs with the change
def test_a_server_that_hangs_holds_up_nobody_and_still_counts_as_exposed(name):
    result, exposure, seconds = watched(3, {name: 2}, pairs=6, canary=1)
    [lost] = [each for each in result.servers if each.left]
    assert (exposure, lost.server, lost.pairs, lost.left_out > 0) == (1, name, 0, True)
    assert seconds < 6 * 2 * 5 + 15
    assert (result.verdict, compared(result, "itl_p99_ms").pairs >= 3) == (None, True)
    assert "pairs lack a slice, and are left out" in " ".join(result.notes)


def test_a_limit_that_one_server_breaks_ends_it_everywhere():
    paced = FOUND.merged({"chunk": 128})
    fleet = fleet_of(4, policies=[paced, paced, FOUND.merged({"chunk": 4096}), paced])
    limits = parse_limits("ITL max under 100 ms")
    plan = Switchback(change={"short_first": 3}, pairs=6, slice_s=5, limits=limits)
    result = simulate_switchback(plan, fleet)
    assert [c.reason.rpartition(" on ")[2] for c in result.checks if c.verdict == "fail"] == [
        "pod-2"
    ]
    assert (result.exit_code, fleet.now < 10, result.rollout) == (1, True, None)


def test_a_balancer_that_spares_slowed_servers_is_noticed():
    def said(balancer, **keys):
        plan = Switchback(change={"chunk": 32}, pairs=6, slice_s=5, **keys)
        result = simulate_switchback(plan, fleet_of(4, balancer))
        return " ".join([*result.notes, result.advice["chunk=32"].text])

    assert "fewer requests with chunk=32" in said(least_loaded)
    assert "moved load" not in said(round_robin) + said(least_loaded, together=True)


def made(ratio, arrivals=100, servers=4, noise=0.01):
    """Slices whose ITL changes by `ratio`, with noise that all servers share."""
    names, draw = [f"pod-{n}" for n in range(servers)], random.Random(0)
    plan = Switchback(change=CHANGE, pairs=8, slice_s=5, rollout="stepdeck policy set step_ms=40")
    plan.servers = {name: Participation(8) for name in names}
    usual = {"ttft_max_ms": 100, "itl_max_ms": None}
    trials = [
        Trial(
            cell="live",
            arm=arm,
            repeat=period * servers + place,
            period=period,
            server=name,
            arrivals=count,
            metrics=usual | {"itl_p99_ms": itl_ms * (1 + place)},
        )
        for period in range(8)
        for burst in [draw.lognormvariate(0, noise)]
        for place, name in enumerate(names)
        for arm, itl_ms, count in zip(
            plan.arms, (50, 50 * ratio * burst), (100, arrivals), strict=True
        )
    ]
    return switchback_result(plan, trials)


def test_noise_that_servers_share_does_not_narrow_the_interval():
    one, many = (compared(made(0.9, servers=n, noise=0.2), "itl_p99_ms") for n in (1, 16))
    assert (many.low, many.high) == pytest.approx((one.low, one.high))


@pytest.mark.parametrize(
    ("ratio", "arrivals", "action", "warned"),
    [
        (0.9, 100, "apply", False),
        (0.9, 90, "rerun", False),  # less load could explain the gain
        (0.3, 90, "apply", True),  # but not one so large
        (0.9, 110, "apply", True),  # nor could more load
        (1.1, 110, "rerun", False),
        (1.1, 90, "keep", True),
    ],
)
def test_there_is_no_advice_that_moved_load_could_explain(ratio, arrivals, action, warned):
    result = made(ratio, arrivals)
    advice = result.advice["step_ms=40"]
    assert (advice.action, "--together" in advice.text) == (action, action == "rerun")
    assert any(isinstance(note, WarningNote) for note in result.notes) == warned
    assert bool(result.rollout) == (action == "apply")


def test_the_report_has_a_row_for_each_server_and_ends_with_the_rollout():
    sections = result_report(made(0.5)).sections
    [table] = [each.blocks[0] for each in sections if each.title == "Servers"]
    assert [row[0] for row in table.rows] == [f"pod-{n}" for n in range(4)]
    assert sections[-1].blocks == [Command("stepdeck policy set step_ms=40")]
