"""The distributions that a trial keeps, and its percentile metrics, which are read off them."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from engine_bridge.telemetry.percentiles import Sorted, percentile
from engine_bridge.telemetry.steps import Metrics
from recipes.results.metrics import PERCENTILES
from recipes.results.runs import QUANTILES, Distribution

Samples = NDArray[np.float64]


def distributions(samples_ms: Mapping[str, Sorted]) -> dict[str, Distribution]:
    """A distribution for each name that has samples."""
    return {
        name: Distribution(
            len(samples), np.round([percentile(samples, q) for q in QUANTILES], 6).tolist()
        )
        for name, samples in samples_ms.items()
        if len(samples)
    }


def percentiles(name: str, found: dict[str, Distribution], levels: Iterable[str]) -> Metrics:
    """Metrics such as `ttft_p50_ms`, read off the distribution `name`."""
    quantiles = dict(zip(QUANTILES, found[name].quantiles_ms, strict=True)) if name in found else {}
    return {f"{name}_{level}_ms": quantiles.get(PERCENTILES[level]) for level in levels}
