"""Seeded lengths and arrival times."""

from enum import IntEnum

import numpy as np

from recipes.load.schema.values import percentile_level


class Stream(IntEnum):
    """A random stream for each use of the seed, so that one setting never shifts another."""

    PROMPT = 1
    PROMPT_LENGTH = 2
    OUTPUT_LENGTH = 3
    ARRIVAL = 4
    SHARED_PREFIX = 5
    BACKGROUND = 7
    BACKGROUND_PROMPT_LENGTH = 8
    BACKGROUND_OUTPUT_LENGTH = 9
    WARMUP = 10
    PRIORITY = 11
    SYSTEM_PROMPT = 12


def lengths(length: int | dict[str, int], count: int, seed: int, stream: Stream) -> list[int]:
    """`count` lengths that have the given percentiles, in random order.

    They are spread evenly between two entries, from 1 unless there is a `min`, and never pass the
    highest.
    """
    if isinstance(length, int):
        return [length] * count
    points = {0.0: 1} | {percentile_level(key): tokens for key, tokens in length.items()}
    drawn = np.interp((np.arange(count) + 0.5) / count, list(points), list(points.values()))
    order = np.random.default_rng((seed, stream))
    shuffled: list[int] = order.permutation(np.rint(drawn).astype(int)).tolist()
    return shuffled


def chosen(share: float, count: int, seed: int, stream: Stream) -> list[bool]:
    """`count` flags, of which that share is true, in random order."""
    order = np.random.default_rng((seed, stream)).permutation(count)
    flags: list[bool] = (order < round(share * count)).tolist()
    return flags


def arrival_times(qps: float, count: int, arrivals: str, seed: int) -> list[float]:
    """Seconds from the first arrival, evenly spaced or as a Poisson process."""
    if arrivals == "uniform":
        return [place / qps for place in range(count)]
    gaps = np.random.default_rng((seed, Stream.ARRIVAL)).exponential(1 / qps, count - 1)
    return [0.0, *np.cumsum(gaps).tolist()]
