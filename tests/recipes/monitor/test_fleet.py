"""Fleet findings: each is found where it is true, and none among servers that merely differ."""

import lzma
import random
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from engine_bridge.client import EngineClient
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.events import PrefillSpan, StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork
from engine_bridge.telemetry.launches import book_all
from engine_bridge.telemetry.window import Window
from recipes.monitor.costs import WatchedCosts
from recipes.monitor.fleet import (
    POLICY_DIFFERS,
    SKEWED,
    SLOW,
    LastingFindings,
    ServerReading,
    fleet_findings,
)
from recipes.monitor.state import State
from recipes.monitor.updates import Begin
from tests.storage.made import step

CURVE = load_cost("h100-dense").curve()
H100 = Path(__file__).parents[2] / "storage" / "h100"


def server(name, steps=(), window=None, policy=None, version=0, **boot):
    boot = Boot(boot_id=name, started_unix=0, pod=name, **{"model": "m", "device": "cuda"} | boot)
    policy = Policy().merged(policy or {}).model_dump()
    return ServerReading(boot, window or Window(), 30.0, policy, version, steps)


def titles(servers):
    return {name: [f.title for f in found] for name, found in fleet_findings(servers).items()}


def worked(draw, pace=1.0, decodes=20, prompt=400, context=800):
    """Steps that cost what an H100's do, with noise of 10% and a hiccup in one of thirty."""
    steps = []
    for number in range(120):
        batch = max(1, round(draw.gauss(decodes, decodes**0.5)))
        tokens = min(int(draw.lognormvariate(0, 0.7) * prompt) + 1, 8192) if number % 2 else 0
        event = replace(
            step(number, start=number, ms=1),
            decode_reqs=batch,
            decode_context_tokens=int(batch * context * draw.uniform(0.8, 1.2)),
            prefill_reqs=int(tokens > 0),
            prefill_tokens=tokens,
            prefills=[PrefillSpan("r", 0, tokens)] if tokens else [],
        )
        noise = draw.lognormvariate(0, 0.1) * (5 if draw.random() < 1 / 30 else 1)
        event.duration_ms = CURVE.step_ms(StepWork.of_event(event)) * pace * noise
        steps.append(event)
    return steps


OTHER_WORK = {
    "the same": {},
    "longer prompts": {"prompt": 5000},
    "shorter prompts": {"prompt": 20},
    "longer contexts": {"context": 20_000},
    "larger batches": {"decodes": 200},
    "smaller batches": {"decodes": 1},
}


@pytest.mark.parametrize("work", OTHER_WORK.values(), ids=OTHER_WORK)
@pytest.mark.parametrize("others", [1, 4])
def test_a_server_with_other_work_is_not_slow(work, others):
    for seed in range(4):
        draw = random.Random(seed)
        fleet = [server(f"s{n}", worked(draw)) for n in range(others)]
        assert titles([*fleet, server("odd", worked(draw, **work))]) == {}


@pytest.mark.parametrize(("pace", "decodes"), [(1.5, 20), (1.5, 30), (3, 60)])
@pytest.mark.parametrize("others", [1, 2, 15])
def test_a_slow_server_is_found_though_its_batches_have_grown(pace, decodes, others):
    draw = random.Random(0)
    fleet = [server(f"s{n}", worked(draw)) for n in range(others)]
    slow = worked(draw, pace, decodes)
    assert titles([*fleet, server("slow", slow)]) == {"slow": [SLOW]}
    assert titles([*fleet, server("slow", slow, device="cpu")]) == {}
    assert titles([*fleet, server("slow", slow, model="larger")]) == {}


COST = {"base_ms": 20, "decode_ms": 0.1, "prefill_base_ms": 1, "prefill_token_ms": 0.3}


def evenly_loaded(name, draw, cost, per_s, reply, prompt=200):
    """The second half of a minute of even arrivals, in virtual time. Batches hardly vary."""
    curve, costs, window = StepCurve(**cost), WatchedCosts(), Window(totals={"arrivals": 0})
    now, due, number, left = 0.0, 0.0, 0, []
    while now < 60:
        now, number = now if left else max(now, due), number + 1
        arrives = due <= now
        event = step(number, decodes=len(left), prompts={"r": prompt} if arrives else {})
        event.decode_context_tokens = sum(prompt + reply - tokens for tokens in left)
        event.duration_ms = curve.step_ms(StepWork.of_event(event)) * draw.lognormvariate(0, 0.03)
        now, due = now + event.duration_ms / 1000, due + arrives / per_s
        left = [tokens - 1 for tokens in left if tokens > 1] + [reply] * arrives
        if now > 30:
            costs.add(event)
            window.sums.count(event)
            window.sums.measure(event)
            window.totals["arrivals"] += arrives
    return server(name, costs.steps, window)


@pytest.mark.parametrize(("per_s", "reply"), [(1, 100), (2, 200)])
@pytest.mark.parametrize(
    ("cost", "ratio"), [({k: 2 * ms for k, ms in COST.items()}, 2), (COST | {"base_ms": 55}, 2.6)]
)
def test_batches_that_grew_under_the_same_load_do_not_excuse_a_server(per_s, reply, cost, ratio):
    draw = random.Random(0)
    costs = {"usual": COST, "slow": cost}
    fleet = [evenly_loaded(name, draw, each, per_s, reply) for name, each in costs.items()]
    assert titles(fleet) == {"slow": [SLOW]}
    told = fleet_findings(fleet)["slow"][0].evidence
    assert float(told.split()[3].rstrip("×")) == pytest.approx(ratio, rel=0.2)


@pytest.mark.parametrize(
    ("per_s", "reply", "prompt"), [(3, 200, 200), (2, 300, 200), (2, 200, 800)]
)
def test_batches_that_grew_from_more_load_are_not_slowness(per_s, reply, prompt):
    draw, steep = random.Random(0), COST | {"decode_ms": 1}
    usual = evenly_loaded("usual", draw, steep, 2, 200)
    busy = evenly_loaded("busy", draw, steep, per_s, reply, prompt)
    assert all(SLOW not in found for found in titles([usual, busy]).values())


@pytest.mark.parametrize("name", ["dense-device-timed", "experts", "hybrid"])
def test_no_part_of_an_h100_recording_is_slow_against_the_others_until_it_is_slowed(name):
    lines = lzma.decompress((H100 / f"{name}.jsonl.xz").read_bytes()).splitlines()
    steps = [
        msgspec.json.decode(line, type=StepEvent) for line in lines if b'"duration_ms"' in line
    ]
    book_all(steps)
    third = len(steps) // 3
    parts = [steps[n * third : (n + 1) * third] for n in range(3)]
    fleet = [server(f"s{n}", part) for n, part in enumerate(parts)]
    assert titles(fleet) == {}
    slowed = [replace(s, duration_ms=s.duration_ms + s.work_ms * 0.6) for s in parts[1]]
    assert titles([*fleet, server("slow", slowed)]) == {"slow": [SLOW]}


def loaded(draw, per_s, prompt=500):
    """Thirty seconds of Poisson arrivals, whose lengths have a long tail."""
    window, now = Window(totals={"arrivals": 0, "admitted_tokens": 0}), 0.0
    while per_s and (now := now + draw.expovariate(per_s)) < 30:
        window.totals["arrivals"] += 1
        window.totals["admitted_tokens"] += prompt * draw.lognormvariate(0, 1.3)
    return window


@pytest.mark.parametrize("per_s", [0.1, 1, 20])
def test_chance_is_not_skew(per_s):
    draw = random.Random(0)
    for _ in range(60):
        assert titles([server(f"s{n}", window=loaded(draw, per_s)) for n in range(8)]) == {}


@pytest.mark.parametrize(("per_s", "prompt"), [(30, 500), (10, 4000), (0, 500)])
def test_a_server_with_far_more_or_no_load_is_skewed(per_s, prompt):
    draw = random.Random(0)
    fleet = [server(f"s{n}", window=loaded(draw, 10)) for n in range(2)]
    assert titles([*fleet, server("odd", window=loaded(draw, per_s, prompt))]) == {"odd": [SKEWED]}


def test_the_server_that_lost_the_policy_differs_and_its_remedy_is_the_others_policy():
    switched, restarted = server("a", policy={"step_ms": 50}, version=1), server("b")
    for fleet in ([switched, restarted], [restarted, switched]):
        ((name, [finding]),) = fleet_findings(fleet).items()
        assert (name, finding.title, finding.remedy) == ("b", POLICY_DIFFERS, {"step_ms": 50})


def test_another_engine_may_have_other_sizes_but_not_another_pacing_rule():
    ours = [server(name, policy={"step_ms": 50}) for name in "ab"]
    assert titles([*ours, server("v", policy={"step_ms": 50, "chunk": 8192}, engine="vllm")]) == {}
    assert titles([*ours, server("v", engine="vllm")]) == {"v": [POLICY_DIFFERS]}


def test_a_canarys_policy_does_not_differ_unless_its_runner_died_and_left_it(start_engine):
    with EngineClient(start_engine()) as client:
        usual = client.status()

    def reading(name, **changes):
        state, status = State(brief=True), replace(usual, **changes)
        state.apply(Begin(replace(Boot.of(status, client.url), pod=name), 0.0))
        state.apply(status)
        return ServerReading.of(state)

    for expired, expected in ((False, {}), (True, {"c": [POLICY_DIFFERS]})):
        lease = Lease(holder="ab", expired=expired, restore=usual.policy)
        canary = reading("c", policy=usual.policy | {"step_ms": 50}, lease=lease)
        assert titles([reading("a"), reading("b"), canary]) == expected


def test_a_rollout_that_is_over_by_the_next_look_is_no_finding():
    lasting = LastingFindings()
    fleet = [server("a", policy={"chunk": 256}, version=1), server("b")]
    assert lasting.look(fleet) == {"b": []}
    assert [finding.title for finding in lasting.look(fleet)["b"]] == [POLICY_DIFFERS]
