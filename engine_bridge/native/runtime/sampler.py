"""Draws a token from each row of logits, on the host.

numpy's argmax and exp are vectorised, and a row at a time stays in the cache.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine_bridge.native.runtime.batch import Draw
from engine_bridge.native.runtime.logprobs import logprobs_of
from engine_bridge.step.guide import Mask
from engine_bridge.step.request import Logprobs, Sampling

Floats = NDArray[np.float32]

_MIN_TEMPERATURE = 1e-5
_TILE = 256  # tokens summed together in the first pass of a draw
_SHORTLISTS = (1e-2, 1e-3, 1e-5)  # probability thresholds, relative to the likeliest token
# For each byte of a mask, what it adds to the logits of its eight tokens.
_MASK_BIAS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def sample_rows(
    logits: Floats, draws: Sequence[Draw], fed: Sequence[int], masks: Mapping[int, Mask]
) -> tuple[list[int], dict[int, Logprobs]]:
    """Each row's sampled token, and any requested logprobs by row. Overwrites `logits`.

    `fed` holds the input token of each row. The token of a row that follows a rejected draft means
    nothing.
    """
    tokens: list[int] = []
    logprobs = {}
    numbers = () if all(map(is_greedy, draws)) else uniforms(draws)
    rejected = False
    for row, (draw, raw) in enumerate(zip(draws, logits, strict=True)):
        if rejected := draw.depth > 0 and (rejected or tokens[-1] != fed[row]):
            tokens.append(0)
            continue
        if (token := draw.known) is None:
            scores = raw if draw.logprobs is None else raw.copy()
            if draw.seen is not None or not draw.may_stop or draw.sampling.logit_bias:
                _apply_penalties(scores, draw, fed[row - draw.depth : row + 1])
            if row in masks:
                scores += _MASK_BIAS.take(np.frombuffer(masks[row], np.uint8), 0).ravel()[
                    : len(raw)
                ]
            token = int(scores.argmax())
            if not is_greedy(draw) and np.isfinite(best := scores[token]):
                token = _draw(scores, best, draw.sampling, numbers[row])
        tokens.append(token)
        if draw.logprobs is not None:
            logprobs[row] = logprobs_of(raw, token, draw.logprobs)
    return tokens, logprobs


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
def _apply_penalties(logits: Floats, draw: Draw, fed: Sequence[int]) -> None:
    """Apply logit_bias, the penalties and min_tokens in place. `fed` holds this step's inputs up to
    the draw, which `draw.seen` may lack."""
    sampling = draw.sampling
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias, strict=True)
        logits[list(tokens)] += np.array(biases, np.float32)
    if draw.seen is not None:
        end = draw.position - len(fed)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.array([*draw.seen[:end], *fed])
            scores = logits[seen].astype(np.float64)
            logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
        if draw.position > draw.prompt_tokens and (
            sampling.presence_penalty or sampling.frequency_penalty
        ):
            output = [*draw.seen[draw.prompt_tokens : end], *fed]
            seen, counts = np.unique(output, return_counts=True)
            logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if not draw.may_stop:
        logits[[token for token in sampling.stop_tokens if 0 <= token < len(logits)]] = -np.inf


@np.errstate(over="ignore")
def _draw(logits: Floats, best: float, sampling: Sampling, uniform: float) -> int:
    """Sample by inverting the CDF in order of token id, so the order of near ties cannot matter."""
    logits -= best
    logits *= np.float32(1 / min(sampling.temperature, 1e30))
    weights = np.exp(logits, out=logits)
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    if least := _cutoff_weight(weights, sampling.top_k, sampling.top_p):
        weights *= weights >= least
    tile, uniform = _invert(np.add.reduceat(weights, np.arange(0, len(weights), _TILE)), uniform)
    return tile * _TILE + _invert(weights[tile * _TILE :][:_TILE], uniform)[0]


def _invert(weights: Floats, uniform: float) -> tuple[int, float]:
    """Invert the CDF: the index that `uniform` falls in, and the fraction of the way through it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(uniform * totals[-1], np.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(target, side="right"))
    return index, (target - (totals[index - 1] if index else 0)) / weights[index]


def _cutoff_weight(weights: Floats, top_k: int, top_p: float) -> float:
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
    """The largest weights in descending order, as many as satisfy `enough`. A full sort is the last
    resort.
    """
    shortlists = (np.compress(weights >= least, weights) for least in _SHORTLISTS)
    return np.sort(next(filter(enough, shortlists), weights))[::-1]
