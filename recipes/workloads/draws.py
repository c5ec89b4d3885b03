"""Seeded lengths and arrival times."""

from enum import IntEnum
from statistics import NormalDist

import numpy as np

from recipes.schema.values import percentile_level

_EDGE = 1e-4  # where `min` and `max` stand on the normal scale, which has no ends


class Stream(IntEnum):
    """Each use of a seed has its own random numbers, so that one key never shifts another's."""

    PROMPT = 1
    PROMPT_LENGTH = 2
    OUTPUT_LENGTH = 3
    ARRIVAL = 4
    SHARED_PREFIX = 5
    TRACE_BLOCK = 6
    BACKGROUND = 7
    BACKGROUND_PROMPT_LENGTH = 8
    BACKGROUND_OUTPUT_LENGTH = 9
    WARMUP = 10


def _normal_scores(levels: list[float]) -> list[float]:
    inverse = NormalDist().inv_cdf
    return [inverse(min(max(level, _EDGE), 1 - _EDGE)) for level in levels]


def lengths(length: int | dict[str, int], count: int, seed: int, stream: Stream) -> list[int]:
    """`count` lengths that have the given percentiles, in random order.

    They are log-normal between two entries, carry the first slope on below the lowest, and never
    pass the highest.
    """
    if isinstance(length, int):
        return [length] * count
    known = _normal_scores([percentile_level(key) for key in length])
    logs = np.log(list(length.values()))
    scores = np.array(_normal_scores([(place + 0.5) / count for place in range(count)]))
    drawn = np.interp(scores, known, logs)
    if len(known) > 1 and known[1] > known[0]:
        drawn += np.minimum(scores - known[0], 0) * (logs[1] - logs[0]) / (known[1] - known[0])
    whole = np.maximum(np.rint(np.exp(drawn)), 1).astype(int)
    shuffled: list[int] = np.random.default_rng((seed, stream)).permutation(whole).tolist()
    return shuffled


def arrival_times(qps: float, count: int, arrivals: str, seed: int) -> list[float]:
    """The first is at zero."""
    if arrivals == "uniform":
        return [place / qps for place in range(count)]
    gaps = np.random.default_rng((seed, Stream.ARRIVAL)).exponential(1 / qps, count - 1)
    return [0.0, *np.cumsum(gaps).tolist()]
