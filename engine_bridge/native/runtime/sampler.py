"""Draws a token from each row of logits, on the host.

numpy's argmax and exp are vectorised, and a row at a time stays in the cache.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_bridge.native.runtime.batch import Draw
from engine_bridge.step.request import Sampling

Floats = NDArray[np.float32]

_MIN_TEMPERATURE = 1e-5
_SPAN = 256  # tokens summed together in the first pass of a draw
_SHORTLISTS = (1e-2, 1e-3, 1e-5)  # least weights, against the likeliest token's


def sample(logits: Tensor, draws: Sequence[Draw], fed: Tensor) -> Tensor:
    """`sample_rows` for tensors on any device."""
    tokens = sample_rows(logits.cpu().numpy(), draws, fed.tolist())
    return torch.tensor(tokens, dtype=torch.int64, device=logits.device)


def sample_rows(logits: Floats, draws: Sequence[Draw], fed: Sequence[int]) -> list[int]:
    """Overwrites `logits`. `fed` holds the token that went in at each of their rows.

    The token of a row that follows a rejected draft means nothing.
    """
    for row, draw in enumerate(draws):
        if draw.seen is not None or not draw.may_stop:
            _constrain(logits[row], draw, fed[row - draw.depth : row + 1])
    tokens: list[int] = logits.argmax(1).tolist()
    if drawn := [row for row, draw in enumerate(draws) if not is_greedy(draw)]:
        missed = False
        for row, uniform in zip(drawn, uniforms([draws[row] for row in drawn]), strict=True):
            missed = draws[row].depth > 0 and (missed or tokens[row - 1] != fed[row])
            if not missed and np.isfinite(best := logits[row, tokens[row]]):
                tokens[row] = _draw(logits[row], best, draws[row].sampling, uniform)
    return tokens


def is_greedy(draw: Draw) -> bool:
    return draw.sampling.temperature < _MIN_TEMPERATURE or draw.sampling.top_k == 1


def uniforms(draws: Sequence[Draw]) -> NDArray[np.float64]:
    """For each draw a number strictly between 0 and 1, from its seed and position alone."""
    seeds = np.array([draw.sampling.seed for draw in draws], np.uint64)
    positions = np.array([draw.position for draw in draws], np.uint64)
    bits = _mix(_mix(seeds) + positions * np.uint64(0x9E3779B97F4A7C15))
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@np.errstate(over="ignore")
def _constrain(logits: Floats, draw: Draw, fed: Sequence[int]) -> None:
    """`fed` is what the span has fed up to this draw: the last tokens before its position."""
    sampling = draw.sampling
    if draw.seen is not None:
        seen = np.array([*draw.seen[: draw.position - len(fed)], *fed])
        scores, penalty = logits[seen].astype(np.float64), sampling.repetition_penalty
        logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
    if not draw.may_stop:
        logits[[token for token in sampling.stop_tokens if 0 <= token < len(logits)]] = -np.inf


@np.errstate(over="ignore")
def _draw(logits: Floats, best: float, sampling: Sampling, uniform: float) -> int:
    """Invert the distribution in order of token id, so that no order among near ties matters."""
    logits -= best
    logits *= np.float32(1 / min(sampling.temperature, 1e30))
    weights = np.exp(logits, out=logits)
    if least := _least_kept(weights, sampling.top_k, sampling.top_p):
        weights *= weights >= least
    span, uniform = _invert(np.add.reduceat(weights, np.arange(0, len(weights), _SPAN)), uniform)
    return span * _SPAN + _invert(weights[span * _SPAN :][:_SPAN], uniform)[0]


def _invert(weights: Floats, uniform: float) -> tuple[int, float]:
    """The entry that holds this fraction of the total, and how far into that entry it lies."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(uniform * totals[-1], np.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(target, side="right"))
    return index, (target - (totals[index - 1] if index else 0)) / weights[index]


def _least_kept(weights: Floats, top_k: int, top_p: float) -> float:
    """The weight of the last token that top-k, and then top-p, keeps. The likeliest weighs 1."""
    if 0 < top_k < len(weights):
        best = _likeliest(weights, lambda shortlist: len(shortlist) >= top_k)[:top_k]
        if top_p >= 1:
            return float(best[-1])
        goal = top_p * float(best.sum())
    elif top_p < 1:
        goal = top_p * float(weights.sum())
        best = _likeliest(weights, lambda shortlist: float(shortlist.sum()) >= goal)
    else:
        return 0.0
    return float(best[min(int(best.cumsum(dtype=np.float64).searchsorted(goal)), len(best) - 1)])


def _likeliest(weights: Floats, enough: Callable[[Floats], bool]) -> Floats:
    """Enough of the largest weights, in falling order. Sorting them all is the last resort."""
    shortlists = (np.compress(weights >= least, weights) for least in _SHORTLISTS)
    return np.sort(next(filter(enough, shortlists), weights))[::-1]
