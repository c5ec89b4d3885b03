"""The one percentile: linear between the two nearest samples, as numpy's and vLLM's are."""

from typing import Protocol


class Sorted(Protocol):
    """Samples in rising order: a list, an array or a histogram's ranks."""

    def __len__(self) -> int: ...
    def __getitem__(self, rank: int, /) -> float: ...


def percentile(samples: Sorted, level: float) -> float:
    """`level` runs from 0 to 1. There must be a sample."""
    place = level * (len(samples) - 1)
    rank = int(place)
    below = samples[rank]
    return float(below if rank == place else below + (samples[rank + 1] - below) * (place - rank))
