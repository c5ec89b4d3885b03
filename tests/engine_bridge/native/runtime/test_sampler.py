import numpy as np
import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engine_bridge.native.runtime.batch import Draw
from engine_bridge.native.runtime.logprobs import logprobs_of
from engine_bridge.native.runtime.sampler import sample_rows, uniforms
from engine_bridge.step.request import Sampling


def draws(count, may_stop=True, seen=None, **sampling):
    return [Draw(0, Sampling(**sampling), 9 + row, may_stop, seen) for row in range(count)]


def drawn(logits, rows, fed=0, masks=None):
    batch = torch.as_tensor(logits, dtype=torch.float32).expand(len(rows), -1).clone()
    return sample_rows(batch.numpy(), rows, [fed] * len(rows), masks or {})[0]


def noise(size, scale):
    return torch.randn(size, generator=torch.Generator().manual_seed(0)) * scale


@pytest.mark.parametrize(
    ("size", "scale", "temperature", "top_k", "top_p"),
    [
        pytest.param(30, 1, 1.0, 0, 1.0, id="plain"),
        pytest.param(30, 1, 0.5, 0, 1.0, id="cool"),
        pytest.param(30, 1, 1.5, 5, 1.0, id="top-k"),
        pytest.param(30, 1, 1.0, 99, 0.7, id="top-k beyond the vocabulary"),
        pytest.param(30, 1, 1.0, 10, 0.6, id="top-p of the top-k"),
        pytest.param(6000, 4, 1.0, 0, 0.8, id="a small nucleus"),
        pytest.param(6000, 0.5, 1.0, 0, 0.3, id="a wide nucleus"),
        pytest.param(6000, 0.2, 1.0, 0, 0.9, id="nearly everything"),
    ],
)
def test_draws_follow_transformers_distribution(size, scale, temperature, top_k, top_p):
    logits = noise(size, scale)
    warped = TemperatureLogitsWarper(temperature)(None, logits[None])
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or size)(None, warped))
    expected = warped[0].double().softmax(0).numpy()
    rows = draws(1500, temperature=temperature, top_k=top_k, top_p=top_p, seed=3)
    counts = np.bincount(drawn(logits, rows), minlength=size)
    assert not counts[expected == 0].any()
    # By rank, where a nucleus cut too short would show.
    ranked = np.argsort(-expected)
    gap = np.abs(np.cumsum(counts[ranked] / len(rows) - expected[ranked])).max()
    assert gap < 0.04


def test_uniforms_are_even_and_independent_across_seeds_and_positions():
    grid = np.array([uniforms(draws(200, seed=seed)) for seed in (*range(49), 2**63 - 1)])
    assert len(np.unique(grid)) == grid.size
    assert stats.kstest(grid.ravel(), "uniform").pvalue > 0.01
    for one, other in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1])):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.04


def test_a_row_does_not_depend_on_its_neighbours():
    logits = noise(500, 2)
    rows = [
        *draws(20, temperature=1.0, top_p=0.9),
        *draws(3),
        *draws(20, temperature=2.0, top_k=7, seed=5),
    ]
    assert drawn(logits, rows) == [drawn(logits, [row])[0] for row in rows]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1e-30},
        {"temperature": 9.0, "top_k": 1},
        {"temperature": 9.0, "top_p": 1e-9},
    ],
    ids=str,
)
def test_limits_are_greedy(sampling):
    assert drawn([0.0, 30.0, 29.0], draws(20, **sampling)) == [1] * 20


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_stop_tokens_wait_for_min_tokens(temperature):
    sampling = {"temperature": temperature, "stop_tokens": frozenset({0, 2, 99})}
    assert set(drawn([50.0, 0.0, 40.0], draws(20, may_stop=False, **sampling))) == {1}
    assert set(drawn([50.0, 0.0, 10.0], draws(20, may_stop=True, **sampling))) == {0}


def test_the_penalty_counts_a_token_once_and_includes_the_one_just_fed():
    rows = draws(1, seen=[0, 0, 0], repetition_penalty=2.0)
    assert drawn([4.0, 1.9, 0.0], rows, fed=2) == [0]
    assert drawn([4.0, 3.0, 2.1], rows, fed=1) == [2]
    assert drawn([-1.0, -1.9, -9.0], rows, fed=2) == [1]


def test_presence_and_frequency_count_the_output_alone():
    def winner(logits, **penalties):
        """The prompt is token 0 twice. The output is 1, 2 and 2, of which the last is in flight."""
        draw = Draw(0, Sampling(**penalties), 5, True, [0, 0, 1, 2], prompt_tokens=2)
        return drawn(logits, [draw], fed=2)[0]

    assert winner([1.0, 1.9, 1.9], presence_penalty=1.0) == 0
    assert winner([1.0, 1.9, 2.1], presence_penalty=1.0) == 2
    assert winner([1.0, 2.1, 3.0], frequency_penalty=1.0) == 1
    assert winner([1.0, 2.1, 3.2], frequency_penalty=1.0) == 2
    assert winner([1.0, -0.5, -1.0], frequency_penalty=-0.9, presence_penalty=-0.3) == 2


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    logits = noise(30, 2)
    kept = MinPLogitsWarper(0.2)(None, logits[None] / 1.5)[0].isfinite().nonzero().ravel().tolist()
    assert set(drawn(logits, draws(300, temperature=1.5, min_p=0.2))) == set(kept)


def test_a_bias_moves_a_token_and_a_mask_outweighs_it():
    rows = draws(2, logit_bias=((0, -100.0), (9, 100.0)))
    assert drawn([50.0] + [0.0] * 9, rows, masks={1: bytes([0b1, 0b1, 0, 0])}) == [9, 8]


def test_logprobs_are_finite_and_ties_go_to_the_lower_id():
    found = logprobs_of(np.array([-np.inf, 2.0, 2.0], np.float32), 0, 20)
    half = pytest.approx(np.log(0.5))
    assert (found.logprob, found.rank) == (-9999, 3)
    assert found.top == ((1, half), (2, half), (0, -9999))


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
@pytest.mark.parametrize(
    "logits", [[1.0, -1.0, 0.0], [torch.nan] * 3, [torch.inf, 0.0, 1.0]], ids=str
)
def test_extreme_values_still_give_a_token(logits, penalty):
    for temperature in (0.0, 1e-4, 1e300):
        rows = draws(
            2, seen=[0, 1, 2], repetition_penalty=penalty, temperature=temperature, top_p=0.5
        )
        assert set(drawn(logits, rows)) <= {0, 1, 2}


def test_a_step_may_draw_nothing():
    assert drawn([1.0, 2.0], []) == []
