"""Percentiles, by linear interpolation between the sorted samples."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from recipes.results.metrics import PERCENTILES
from recipes.results.runs import QUANTILES, Distribution, Metrics

Samples = NDArray[np.float64]


def _quantiles(samples: Samples) -> list[float]:
    """As np.quantile, which is slower for this many levels."""
    places = np.multiply(QUANTILES, len(samples) - 1)
    values = np.interp(places, np.arange(len(samples)), np.sort(samples))
    rounded: list[float] = values.round(6).tolist()
    return rounded


def distributions(samples_ms: dict[str, Samples]) -> dict[str, Distribution]:
    """Those that have samples."""
    return {
        name: Distribution(len(samples), _quantiles(samples))
        for name, samples in samples_ms.items()
        if len(samples)
    }


def percentiles(name: str, found: dict[str, Distribution], levels: Iterable[str]) -> Metrics:
    """Such metrics as `ttft_p50_ms`."""
    quantiles = dict(zip(QUANTILES, found[name].quantiles_ms, strict=True)) if name in found else {}
    return {f"{name}_{level}_ms": quantiles.get(PERCENTILES[level]) for level in levels}


def ratio(amount: float, whole: float) -> float | None:
    return float(amount / whole) if whole > 0 else None
