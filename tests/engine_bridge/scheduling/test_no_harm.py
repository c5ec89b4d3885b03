"""What pacing costs a prompt of 16,000 tokens beside 8 decodes, on the H100's costs."""

from functools import cache

import pytest

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.work import StepWork
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import step

MODELS = ("h100-dense", "h100-experts", "h100-hybrid")
STOCK = {"chunk": 8184, "overlap": True}  # vLLM's 8,192, less the decodes


class HostTimed(MeasuredCosts):
    """As in a vLLM that has no device times."""

    def observe(self, step, overlapped=False):
        self.observe_host_timed(step)


def engine(model, costs=None, **policy):
    """Given `costs`, it has had no start-up profile."""

    def executor(clock):
        return SimulatedExecutor(load_cost(model), EngineOptions(), Policy(**STOCK), clock)

    sim = SimulatedEngine(executor=executor, **STOCK | policy)
    if costs:
        sim.engine.scheduler.costs = costs
        sim.engine.scheduler.configure(sim.engine.policy)
    for _ in range(8):
        sim.send(512, 4000)
    sim.run(8)
    return sim


def inject(sim):
    """The prompt's TTFT, and the longest token gap beside it."""
    steps = sim.run(until=(name := sim.send(16_000)))
    sim.run(8)
    return sim.ttft_ms(name), max(each.duration_ms for each in steps)


@cache
def stock(model):
    return inject(engine(model))


LEARNING = {"profile": lambda: None, "device times": MeasuredCosts, "host times": HostTimed}


@pytest.mark.parametrize("step_ms", [1, 20, 45, "auto"])
@pytest.mark.parametrize("learning", LEARNING)
@pytest.mark.parametrize("model", MODELS)
def test_step_ms_slows_no_prompt_much_over_five_times(model, learning, step_ms):
    sim = engine(model, LEARNING[learning](), step_ms=step_ms)
    ttfts_ms, gaps_ms = zip(*(inject(sim) for _ in range(4)), strict=True)
    assert max(ttfts_ms) < 5.5 * stock(model)[0]
    assert gaps_ms[-1] < 0.75 * stock(model)[1]  # by then its trials are over


@pytest.mark.parametrize("learning", LEARNING)
@pytest.mark.parametrize("model", MODELS)
def test_paced_keeps_its_stretch_and_cuts_a_dense_models_stall(model, learning):
    sim = engine(model, LEARNING[learning](), decode_priority="paced")
    ttfts_ms, gaps_ms = zip(*(inject(sim) for _ in range(3)), strict=True)
    assert max(ttfts_ms) < 1.35 * stock(model)[0]
    if model == "h100-dense":  # without a profile, the first prompt times whole chunks
        assert max(gaps_ms[learning != "profile" :]) < 0.25 * stock(model)[1]


def test_a_rule_that_has_seen_only_small_steps_tries_a_large_one():
    costs = MeasuredCosts()
    for tokens, ms in [(0, 7), (16, 40)] * 8:
        costs.add(StepWork(8, 4096, bool(tokens), tokens), ms)
    sim = engine("h100-hybrid", step_ms=45)
    sim.engine.scheduler.costs = costs
    sim.engine.scheduler.configure(sim.engine.policy)
    steps = sim.run(until=(name := sim.send(16_000)))
    first = next(each for each in steps if each.prefill_tokens)
    assert first.reason == "trying_size" and first.prefill_tokens > 256
    assert sim.ttft_ms(name) < 5.5 * stock("h100-hybrid")[0]


# Prompt tokens and the host's ms, of the expert model's steps beside 8 decodes on an H100.
RECORDED = [(0, 11), (0, 12), (0, 61), (8184, 109), (7816, 233), (0, 12), (0, 12), (0, 11), (0, 61)]
RECORDED += [(256, ms) for ms in (59, 57, 56, 57, 57, 57, 57, 56, 56, 58, 12)] + [(0, 12), (0, 11)]


def test_a_launch_that_was_booked_to_the_step_before_is_priced_with_its_prompt():
    costs, now, start = MeasuredCosts(), 0.0, 0
    for seq, (tokens, ms) in enumerate(RECORDED):
        event = step(seq, start=now, ms=ms, prompts=tokens and {"p": tokens})
        for span in event.prefills:
            span.start = start
        now, start = event.time, start + tokens if tokens else 0
        event.decode_reqs, event.decode_context_tokens = 8, 4096
        costs.observe_host_timed(event)
    cost = costs.prompt_cost(8, 4096)
    found = cost.decodes_ms, cost.step_ms(0, 256), cost.step_ms(0, 8184), cost.step_ms(8184, 7816)
    assert found == pytest.approx((11.5, 57, 160, 233), rel=0.1)
