import random

import numpy as np
import pytest

from engine_bridge.telemetry.histogram import Histogram
from engine_bridge.telemetry.percentiles import percentile


def exact(samples):
    histogram = Histogram()
    histogram.extend(np.array(samples))
    return histogram


def binned(samples):
    histogram = Histogram()
    for sample in samples:
        histogram.add(sample)
    return histogram


def test_two_samples_have_one_median_on_every_surface():
    samples = [10, 100]
    assert percentile(samples, 0.5) == 55
    assert binned(samples).percentile(0.5) == exact(samples).percentile(0.5) == 55


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
@pytest.mark.parametrize("level", [0, 0.1, 0.5, 0.99, 1])
def test_every_form_agrees_with_numpy(count, level):
    draw = random.Random(count)
    samples = [round(draw.lognormvariate(3, 1), 1) for _ in range(count)]
    expected = np.quantile(samples, level)
    merged = binned(samples[::2])
    merged.merge(binned(samples[1::2]))
    assert percentile(sorted(samples), level) == pytest.approx(expected)
    assert exact(samples).percentile(level) == pytest.approx(expected)
    assert merged.percentile(level) == pytest.approx(expected, rel=0.0101)
