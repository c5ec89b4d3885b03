"""Draws a token from each row of logits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_bridge.memory.workspace import SAMPLER_ROWS
from engine_bridge.runtime.batch import Draw

# Most nuclei are small, so they are looked for among the likeliest tokens first.
_SHORTLISTS = (256, 4096)
_MIN_TEMPERATURE = 1e-5


def sample(logits: Tensor, draws: Sequence[Draw], fed: Tensor) -> Tensor:
    """Overwrites `logits`. `fed` holds the token that went in at each of their rows."""
    constrain(logits, draws, fed)
    tokens = _argmax(logits)
    drawn = [row for row, draw in enumerate(draws) if not is_greedy(draw)]
    for first in range(0, len(drawn), SAMPLER_ROWS):
        rows = drawn[first : first + SAMPLER_ROWS]
        tokens[rows] = _draw(logits[rows], [draws[row] for row in rows])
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


def constrain(logits: Tensor, draws: Sequence[Draw], fed: Tensor) -> None:
    """Apply repetition penalties and min_tokens in place."""
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if draw.seen is not None:
            known = torch.from_numpy(np.array(draw.seen[: draw.position])).to(logits.device)
            seen = torch.cat([known, fed[row : row + 1].to(known)])
            scores, penalty = logits[row, seen], sampling.repetition_penalty
            logits[row, seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
        if not draw.may_stop and sampling.stop_tokens:
            logits[row, list(sampling.stop_tokens)] = -torch.inf


def _argmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":
        return torch.from_numpy(logits.numpy().argmax(1))  # vectorised, which torch's is not
    return logits.argmax(1)


def _draw(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Invert the distribution over token ids, so that no order among near ties matters."""
    temperatures = logits.new_tensor([draw.sampling.temperature for draw in draws])
    weights = logits.div_(temperatures[:, None]).softmax(1)
    for row, draw in zip(weights, draws, strict=True):
        if floor := _least_kept(row, draw.sampling.top_k, draw.sampling.top_p):
            row.masked_fill_(row < floor, 0)
    totals = weights.cumsum(1, dtype=torch.float64)
    targets = torch.from_numpy(uniforms(draws)).to(logits.device) * totals[:, -1]
    return torch.searchsorted(totals, targets[:, None])[:, 0].clamp_(max=logits.shape[1] - 1)


def _least_kept(weights: Tensor, top_k: int, top_p: float) -> float:
    """The probability of the last token that top-k, and then top-p, keeps."""
    if 0 < top_k < len(weights):
        best = weights.topk(top_k).values
        totals = best.cumsum(0)
        goal = top_p * float(totals[-1])
    elif top_p < 1:
        goal = top_p
        for size in (*_SHORTLISTS, len(weights)):
            best = weights.topk(min(size, len(weights))).values
            totals = best.cumsum(0)
            if totals[-1] >= goal:
                break
    else:
        return 0.0
    return float(best[min(int(torch.searchsorted(totals, goal)), len(best) - 1)])
