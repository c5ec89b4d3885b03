"""Step times from a host that launches each step before it collects the last. No vLLM is needed."""

from types import SimpleNamespace

import pytest

from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.step.work import StepWork
from engine_bridge.vllm_plugin.timing import StepTimer
from tests.storage.made import request, step

# As on an H100 with an 8B model, where 1,135 prompt tokens made the step before them take 34 ms.
LAUNCH_MS, LARGEST_GRAPH = 33, 512
MIXED = [0, 0, 0, 1135, 0, 0, 100, 0, 0, 2000, 0, 0, 4000, 4000, 0, 0, 400, 0] * 4


def device_ms(prompt_tokens):
    return 10 + 0.027 * prompt_tokens


def play(prompt_tokens, *, device_times=False, records=True, late_ms=None):
    """The steps' events, the steps as a pacing rule gets them, and the costs that were learnt.

    The host comes `late_ms[n]` too late for the result of step n.
    """
    timer = StepTimer(costs := MeasuredCosts(), device_times=device_times)
    steps = [
        step(number, start=0.0, prompts=tokens and {"p": tokens}, execute_ms=None)
        for number, tokens in enumerate(prompt_tokens)
    ]
    host, ends, for_the_rule = 0.0, device_ms(prompt_tokens[0]), []
    for number, (event, following) in enumerate(zip(steps, [*steps[1:], None], strict=True)):
        ended = ends
        if following:
            following.started_at, tokens = host / 1000, following.prefill_tokens
            ends = max(ends, host) + device_ms(tokens)
            host += LAUNCH_MS if tokens > LARGEST_GRAPH else 0.1
        host = max(host, ended) + (late_ms or {}).get(number, 0)
        earlier = SimpleNamespace(
            iteration_index=number - 1, elapsed_ms=device_ms(prompt_tokens[number - 1])
        )
        timer.collected(event, host / 1000, [earlier] if records else [])
        for_the_rule.append(timer.with_own_time(event, following))
        timer.add(request("arrival", f"after {number}", host / 1000))
    timer.flush()
    events = timer.take()
    assert [getattr(event, "phase", "step") for event in events] == ["step", "arrival"] * len(steps)
    return events[::2], for_the_rule, costs


def assert_costs_are_the_devices(costs, steps):
    for event in steps:
        fitted_ms = costs.fit().step_ms(StepWork.of_event(event))
        assert fitted_ms == pytest.approx(device_ms(event.prefill_tokens), rel=0.05)


def test_events_keep_the_times_at_which_tokens_came():
    steps, _, _ = play(MIXED)
    before, prompt = steps[-16:-14]
    assert (before.prefill_tokens, prompt.prefill_tokens) == (0, 1135)
    assert before.duration_ms == before.execute_ms == pytest.approx(LAUNCH_MS)
    assert before.duration_ms + prompt.duration_ms == pytest.approx(10 + device_ms(1135))


@pytest.mark.parametrize(
    "clock", [{}, {"device_times": True}, {"device_times": True, "records": False}], ids=str
)
def test_costs_are_right_though_a_launch_is_booked_a_step_early(clock):
    steps, _, costs = play(MIXED, **clock)
    assert_costs_are_the_devices(costs, steps[:18])


@pytest.mark.parametrize("late_step", [54, 56, 57])
def test_a_host_that_is_late_once_does_not_bend_the_costs(late_step):
    steps, _, costs = play(MIXED + MIXED[:18], late_ms={late_step: 900})
    assert_costs_are_the_devices(costs, steps[:18])


@pytest.mark.parametrize("device_times", [False, True])
def test_a_rule_is_told_that_the_launch_was_the_prompts_time(device_times):
    _, steps, _ = play([0, 0, 0, 1135] + [0, 1135] * 10, device_times=device_times)
    told = [each.duration_ms for each in steps[-6:]]
    assert told == pytest.approx([10, device_ms(1135)] * 3, rel=0.05)


def test_a_device_time_that_never_comes_is_null():
    steps, _, _ = play(MIXED, device_times=True)
    assert [each.execute_ms for each in steps] == [*map(device_ms, MIXED[:-1]), None]
