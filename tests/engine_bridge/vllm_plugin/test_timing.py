"""Step times from a host that collects results late. These need no vLLM."""

from types import SimpleNamespace

import pytest

from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.telemetry.gaps import LongestGaps
from engine_bridge.vllm_plugin.timing import StepTimer
from tests.storage.made import request, step

WARM_UP = [0, 64, 0, 512, 0, 1000, 0, 0, 0, 0]


def device_ms(prompt_tokens):
    return 10 + 0.1 * prompt_tokens


def play(prompt_tokens, late_ms, device_times=False):
    """Steps with two in flight. The host collects step n `late_ms[n]` after it has ended."""
    timer = StepTimer(costs := MeasuredCosts(), device_times=device_times)
    ended = collected = 0.0
    planned = [0.0, 0.0]
    for number, tokens in enumerate(prompt_tokens):
        ended = max(ended, planned[number]) + device_ms(tokens) / 1000
        collected = max(collected + 1e-4, ended + late_ms.get(number, 0) / 1000)
        planned.append(collected)
        event = step(
            number, start=planned[number], prompts=tokens and {"p": tokens}, execute_ms=None
        )
        earlier = SimpleNamespace(
            iteration_index=number - 1, elapsed_ms=device_ms(prompt_tokens[number - 1])
        )
        timer.collected(event, collected, [earlier], more_in_flight=True)
        timer.add(request("arrival", f"after {number}", collected))
    timer.flush()
    events = timer.take()
    assert [getattr(event, "phase", "step") for event in events] == ["step", "arrival"] * len(
        prompt_tokens
    )
    return events[::2], costs


@pytest.mark.parametrize("device_times", [False, True])
@pytest.mark.parametrize("late_ms", [70, 110, 900])
def test_two_steps_collected_at_once_share_their_time(late_ms, device_times):
    steps, costs = play([*WARM_UP, 0, 1000, 0, 0], {len(WARM_UP): late_ms}, device_times)
    first, second = steps[len(WARM_UP) :][:2]
    assert (first.duration_ms, second.duration_ms) == pytest.approx((10, 110), rel=0.02)
    assert (first.execute_ms, second.execute_ms) == ((10, 110) if device_times else (None, None))
    assert costs.prompt_cost(1, 100).per_token == pytest.approx(0.1, rel=0.02)
    gaps = LongestGaps(limit=1)
    gaps.feed(steps[len(WARM_UP) - 1 :])
    assert gaps.worst()[0].cause == "prompt"  # a host late with its result was launching it


def test_a_host_that_keeps_up_has_its_own_times_kept():
    steps, _ = play(WARM_UP, {})
    assert [each.execute_ms for each in steps] == pytest.approx(list(map(device_ms, WARM_UP)))


def test_a_device_time_that_never_comes_is_null():
    steps, _ = play(WARM_UP, {}, device_times=True)
    assert [each.execute_ms for each in steps] == [*map(device_ms, WARM_UP[:-1]), None]
