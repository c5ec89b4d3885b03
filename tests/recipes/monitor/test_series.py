import random

import pytest
from msgspec.structs import astuple, replace

from benchmarks.history.long_run import busy_stretch
from engine_bridge.protocol.events import StepEvent
from engine_bridge.telemetry.lives import Waits
from recipes.monitor.buckets import Admissions, TimeBucket
from recipes.monitor.series import TimeSeries


def figures(bucket):
    return (
        pytest.approx(astuple(bucket.sums)),
        {name: each.counts for name, each in bucket.latencies.items() if each.counts},
        bucket.longest,
        bucket.admissions,
    )


def test_a_window_is_the_merge_of_its_columns_whatever_was_looked_at_before():
    """Through late events, corrected steps and the loss of old columns."""
    draw, series = random.Random(0), TimeSeries(20, 1.0, (1,))
    model = next(event for event in busy_stretch(1) if isinstance(event, StepEvent))
    for tick in range(600):
        now = tick / 5
        end, ms = now - draw.choice((0, 0, 0, 3, 9)), draw.uniform(10, 2500)
        step = replace(model, started_at=end - ms / 1000, time=end, duration_ms=ms)
        for bucket, part in series.across(step.started_at, end):
            bucket.add_work(step, part)
        bucket.add_step(step, Waits(ms, ()))
        bucket.admissions = bucket.admissions.plus(Admissions(1, tick))
        for corrects in (False, draw.random() < 0.2):
            if corrects:
                series.retime(step, replace(step, time=end - ms / 2000, duration_ms=ms / 2), 0)
            for seconds in (1, 5, 12, 30):
                window = series.window(now, seconds)
                merged = TimeBucket.of(series.columns(0, int(now), seconds))
                assert (astuple(window.sums), *figures(window)[1:]) == figures(merged)
                assert series.admissions(now, seconds) == merged.admissions
