"""The bundled H100 costs, simulated, against what vLLM did on that card."""

import pytest

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.load.schema import InjectCell
from recipes.load.workloads.load import synthetic_load
from recipes.runner.simulation import Simulation
from recipes.runner.virtual_testbed import VirtualTestbed

VLLM = {"chunk": 8192, "max_num_seqs": 128, "admission": "estimate", "overlap": True}


def injection(prompt_tokens=16_000, background=8):
    sizes = {"background": background, "background_output_tokens": 1500}
    return InjectCell(name="inject", prompt_tokens=prompt_tokens, count=2, qps=1, **sizes)


def steps(name, cell, **policy):
    policy = Policy(**VLLM | policy)
    testbed = VirtualTestbed(load_cost(name), EngineOptions(), policy)
    events = testbed.run_trial(synthetic_load(cell, 0), policy, "", lambda _: None).events
    return [event for event in events if isinstance(event, StepEvent)]


@pytest.mark.parametrize(
    ("name", "chunk", "measured_ms"),
    [
        ("h100-dense", 8192, 502),
        ("h100-dense", 256, 761),
        ("h100-experts", 8192, 430),
        ("h100-experts", 256, 3668),
        ("h100-hybrid", 8192, 466),
        ("h100-hybrid", 256, 5065),
    ],
)
def test_a_long_prompt_takes_as_long_as_was_measured(name, chunk, measured_ms):
    trial = Simulation(load_cost(name)).trial(injection(), Policy(**VLLM | {"chunk": chunk}))
    assert trial.metrics["injected_ttft_p50_ms"] == pytest.approx(measured_ms, rel=0.1)
    assert not trial.problems


def test_a_launch_holds_up_the_result_before_it_only_under_overlap():
    def around_the_prompt(overlap):
        found = steps("h100-experts", injection(1200), overlap=overlap)
        place = max(n for n, step in enumerate(found) if step.prefill_tokens)
        return [step.duration_ms for step in found[place - 1 : place + 1]]

    # Recorded: 65 and 5 ms, beside decode steps of 23.
    held, prompt = around_the_prompt(True)
    assert held == pytest.approx(60, rel=0.1) and prompt < 10
    decode, prompt = around_the_prompt(False)
    assert decode < 15 and prompt == pytest.approx(65, rel=0.1)


def test_a_hybrids_chunks_end_with_its_blocks():
    def last_chunks(chunk):
        found = steps("h100-hybrid", injection(1000), chunk=chunk)
        spans = [span for step in found for span in step.prefills]
        return [span.tokens for span in spans if span.request_id == spans[-1].request_id]

    assert last_chunks(256) == [256, 64, 256, 64, 256, 64, 40]
    assert last_chunks(700) == [640, 360]


def test_a_trial_beyond_the_fitted_steps_says_so_and_stays_valid():
    simulation = Simulation(load_cost("h100-experts"))
    trial = simulation.trial(injection(20_000, background=64), Policy(**VLLM | {"chunk": 16_384}))
    [problem] = trial.problems
    assert problem.startswith("extrapolation: ") and trial.valid
    assert "16,384 prompt tokens (fitted up to 8,184) or 64 decodes (fitted up to 47)" in problem
