import random
import re

import numpy as np
import pytest

from engine_bridge.protocol.samples import Sample
from engine_bridge.telemetry.metrics import metrics_of
from storage.inspect.windows import StoredWindows, count_steps
from tests.storage.made import boot, record, request, rows, step, step_metrics, stored_metrics


def varied(count):
    draw = random.Random(0)
    return [
        step(seq, ms=draw.uniform(5, 90), decodes=draw.randrange(3), prompts={"p": seq})
        if draw.random() < 0.3
        else step(
            seq,
            ms=draw.uniform(1, 9),
            decodes=draw.randrange(1, 9),
            decode_tokens=9,
            contended=seq % 3 == 0,
            retracted=seq % 2,
        )
        for seq in range(1, count + 1)
    ]


@pytest.mark.parametrize(("first", "last"), [(1, 1000), (64, 127), (37, 901), (70, 90)])
def test_totals_by_block_agree_with_the_steps(history, small_blocks, first, last):
    events = varied(1000)
    whole, part = (history.runs.create("recipe", name) for name in ("whole", "part"))
    for start in (500, 0, 750, 250):  # a later page fills a block that was closed without it
        history.events.store(whole, boot(), events[start : start + 250], after=start)
    history.events.store(part, boot(), events := events[first - 1 : last], after=first - 1)
    assert rows(history, "SELECT count(*) FROM step_blocks") == [(15,)]
    metrics = stored_metrics(history, part)
    stalls = [event.duration_ms for event in events if event.step_class == "stall"]
    decodes = [event.duration_ms for event in events if event.step_class == "decode"]
    assert metrics["steps"] == count_steps(history, history.events.ranges(part)) == len(events)
    assert metrics["output_tokens"] == sum(event.output_tokens for event in events)
    assert (metrics["stall_steps"], metrics["stall_max_ms"]) == (len(stalls), max(stalls))
    for name, value in step_metrics(events).items():  # the SQL, held to the Python
        binned = re.search(r"_p\d+_ms", name)
        assert metrics[name] == (value and pytest.approx(value, rel=0.0101 if binned else 1e-9)), (
            name
        )
    assert metrics["stall_total_ms"] == pytest.approx(sum(stalls))
    assert metrics["stall_p50_ms"] == pytest.approx(np.percentile(stalls, 50), rel=0.0101)
    assert metrics["decode_step_p99_ms"] == pytest.approx(np.percentile(decodes, 99), rel=0.0101)


def test_a_short_runs_percentiles_are_exact_and_the_unmeasured_is_none(history):
    events = [*(step(ms=ms) for ms in (1, 2, 4, 8)), request("end", "a", 1, outcome="cancelled")]
    window = StoredWindows(history, record(history, events)[0]).whole
    metrics = metrics_of(window)
    assert metrics["decode_step_p50_ms"] == 3
    assert metrics["stall_p50_ms"] is metrics["peak_memory_bytes"] is None
    assert window.outcomes == {"cancelled": 1}


def test_another_servers_run_is_summed_from_its_counters(history):
    samples = [Sample(time=t, output_tokens_total=n, running=2) for t, n in ((0, 100), (2, 160))]
    metrics = stored_metrics(history, record(history, samples)[0])
    assert (metrics["output_tokens_per_s"], metrics["peak_running"]) == (30, 2)
    assert metrics["steps"] is metrics["prompt_tokens"] is None
