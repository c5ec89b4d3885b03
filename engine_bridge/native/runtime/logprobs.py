"""Logprobs from a row of logits, on the host."""

import numpy as np
from numpy.typing import NDArray

from engine_bridge.step.request import Logprobs

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@np.errstate(invalid="ignore")
def logprobs_of(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    """A token's logprob and rank, and the top `count` tokens. Ties go to the lower id, as in greedy
    sampling."""
    peak = logits.max()
    shifted = logits - peak
    log_total = peak + np.log(np.exp(shifted, out=shifted).sum())
    top = np.zeros(0, np.intp)
    if count := min(count, len(logits)):
        near = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = near[np.argsort(-logits[near], kind="stable")[:count]]
    own, *others = np.fmax(logits[[token, *top]] - log_total, LEAST_LOGPROB).tolist()
    rank = 1 + int(np.count_nonzero(logits > logits[token]))
    return Logprobs(own, rank, tuple(zip(top.tolist(), others, strict=True)))
