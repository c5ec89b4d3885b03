import random
from collections import deque

import numpy as np
import pytest
from scipy.optimize import nnls

from engine_bridge.step.curve import StepCurve
from engine_bridge.step.curve_fit import fit_curve
from engine_bridge.step.least_squares import non_negative_fit
from engine_bridge.step.pipeline import StepPipeline
from engine_bridge.step.timings import StepGrouper, TimedGroup, Timings
from engine_bridge.step.work import StepWork

LINE = StepCurve(base_ms=10.7, decode_ms=0.27, prefill_base_ms=3.5, prefill_token_ms=0.0613)
HYBRID = StepCurve(
    base_ms=7,
    decode_context_ms=1e-5,
    prefill_context_ms=3e-7,
    tokens_ms=((1, 0), (32, 1), (8032, 193)),
    launch_ms=((0, 40), (256, 62)),
)
DECODES = StepWork(8, 8000)


def beside_decodes(curve, tokens):
    return curve.step_ms(DECODES.with_prompt(0, tokens))


def alone(curve, works):
    return Timings.of([TimedGroup((work,), curve.step_ms(work)) for work in works])


def traffic(seed, sizes):
    """Decode steps, with series of prompt steps between them."""
    chance = random.Random(seed)
    for _ in range(120):
        decodes = chance.randint(1, 32)
        work = StepWork(decodes, decodes * chance.randint(100, 3000))
        yield from [work] * 3
        size = chance.choice(sizes)
        yield from (work.with_prompt(n * size, size) for n in range(chance.choice([1, 1, 2, 12])))


def host_timed(curve, works):
    """As async scheduling times them: a step is collected once the next has been launched."""
    pipeline, grouper, in_flight, now, groups = StepPipeline(curve), StepGrouper(), deque(), 0, []
    for work in works:
        in_flight.append((work, pipeline.launch(work, now)[0]))
        if len(in_flight) == 2:
            oldest, ends_at = in_flight.popleft()
            before, now = now, max(now, ends_at, pipeline.launched_at)
            groups.append(grouper.add(oldest, (now - before) * 1000, follows=True))
    return Timings.of(list(filter(None, groups)))


def test_a_step_takes_the_longer_of_its_launch_and_its_work():
    times = [beside_decodes(HYBRID, tokens) for tokens in (0, 1, 248, 249, 2000)]
    assert times == pytest.approx([7.31, 40, 40, 62, 62], abs=0.01)
    assert beside_decodes(HYBRID, 16_024) == pytest.approx(7.08 + 385 + 38.5, abs=0.1)


@pytest.mark.parametrize("curve", [LINE, HYBRID])
@pytest.mark.parametrize("ms", [5, 40, 61, 62, 100, 5000])
def test_the_inverse_gives_the_far_end_of_a_flat_part(curve, ms):
    fitting = [n for n in range(1, 4097) if beside_decodes(curve, n) <= ms]
    assert curve.tokens_within(ms, DECODES, 0, 4096) == max(fitting, default=0)


def test_a_straight_line_comes_back_exactly_from_a_few_small_steps():
    works = [StepWork(1, 0), StepWork(4, 0), StepWork(0, 0, 1, 16), StepWork(0, 0, 1, 128)]
    fitted = fit_curve(alone(LINE, works))
    assert not fitted.tokens_ms and not fitted.seen.covers(DECODES)
    assert beside_decodes(fitted, 8192) == pytest.approx(beside_decodes(LINE, 8192))


@pytest.mark.parametrize(("thorough", "error"), [(False, 0.15), (True, 0.02)])
def test_time_booked_a_step_early_does_not_bend_the_fit(thorough, error):
    sizes = [16, 100, 200, 300, 1000, 2000, 4000, 8000]
    fitted = fit_curve(host_timed(HYBRID, traffic(0, sizes)), thorough=thorough)
    for tokens in (0, *sizes):
        real = beside_decodes(HYBRID, tokens)
        assert beside_decodes(fitted, tokens) == pytest.approx(real, rel=error)
    assert [size for size, _ in fitted.launch_ms] == ([0, 256] if thorough else [])


@pytest.mark.parametrize("thorough", [False, True])
def test_a_curve_seen_only_where_it_is_flat_still_rises_beyond(thorough):
    fitted = fit_curve(host_timed(HYBRID, traffic(1, [16, 100, 300, 1000])), thorough=thorough)
    assert fitted.seen.prefill_tokens == 1000
    assert 0.5 < beside_decodes(fitted, 8000) / beside_decodes(HYBRID, 8000) < 2


def test_a_long_series_of_prompt_steps_teaches_before_it_ends_and_loses_no_time():
    grouper, works = StepGrouper(), [DECODES, *[DECODES.with_prompt(0, 16)] * 20]
    early = [grouper.add(work, 41, follows=True) for work in works]
    groups = list(filter(None, [*early, grouper.flush()]))
    assert [len(group.steps) for group in groups] == [4, 4, 4, 4, 5]
    assert groups[-1].steps[0] is DECODES and sum(group.ms for group in groups) == 41 * 21


@pytest.mark.parametrize("seed", range(20))
def test_least_squares_does_as_well_as_scipys(seed):
    chance = np.random.default_rng(seed)
    columns = chance.random((30, 12)) * 10.0 ** chance.integers(-3, 6, 12)
    columns[:, 3], columns[:, 5] = 0, 2 * columns[:, 4]
    targets = chance.normal(1, 1, 30)
    found = non_negative_fit(columns, targets)
    assert found.min() >= 0
    assert np.linalg.norm(columns @ found - targets) == pytest.approx(nnls(columns, targets)[1])
