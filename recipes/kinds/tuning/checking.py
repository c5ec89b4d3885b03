"""Checks a fitted cost model by comparing simulated latencies with the recorded ones."""

from contextlib import suppress
from itertools import pairwise

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.judge.trial import measure
from recipes.kinds.tuning.calibration import calibrate
from recipes.kinds.tuning.recorded import AS_THE_ENGINE_SEES, read_recorded, run_within
from recipes.load.schema import TraceCell
from recipes.results.tuning import Calibration, LatencyCheck
from recipes.runner.virtual_testbed import VirtualTestbed
from recipes.stored import StoredRun
from storage.db.records import Range

_CHECKED = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms")
_MOST_EVENTS = 20_000  # so that a check takes about a second
_FEWEST_REQUESTS = 20


def calibrate_and_check(run: StoredRun) -> Calibration:
    """Fit a cost model and check its latencies. The check is skipped if the run has too few
    consecutive requests under one policy."""
    fit = calibrate(run)
    with suppress(BadInput):
        fit.latencies = _check(run, fit)
    return fit


def _check(run: StoredRun, fit: Calibration) -> LatencyCheck | None:
    span = _longest_under_one_policy(run)
    policy = run.history.events.policy_at(span.boot_id, span.last_seq)
    if not (policy and run.boots[span.boot_id].status):
        return None
    if not (part := run_within(run, span)).timed_ranges:
        return None
    recorded = read_recorded(part)
    if (requests := len(recorded.conversations) - len(recorded.partial)) < _FEWEST_REQUESTS:
        return None
    cost = CostModel.parse(fit.cost | AS_THE_ENGINE_SEES)
    options = EngineOptions(
        simulate=f"run {run.run_id}",
        replicas=recorded.replicas,
        draft_tokens=fit.draft_tokens,
    )
    load = recorded.load(TraceCell(name="check", run=part.pinned))
    testbed = VirtualTestbed(cost, options, found := Policy.parse(policy))
    observed = testbed.run_trial(load, found, "", lambda _: None)
    recorded.leave_out_partial(observed.calls)
    simulated = measure(observed, arm="", repeat=0, seed=0).metrics
    return LatencyCheck(
        requests=requests,
        recorded={metric: recorded.metrics.get(metric) for metric in _CHECKED},
        simulated={metric: simulated.get(metric) for metric in _CHECKED},
    )


def _longest_under_one_policy(run: StoredRun) -> Range:
    pieces = []
    for span in run.spans:
        switches = [event.seq for event in run.history.events.scan(span, kinds=[PolicyEvent])]
        cuts = [span.first_seq - 1, *switches, span.last_seq + 1]
        pieces += [Range(span.boot_id, start + 1, end - 1) for start, end in pairwise(cuts)]
    longest = max(pieces, key=lambda piece: piece.last_seq - piece.first_seq)
    first_seq = max(longest.first_seq, longest.last_seq - _MOST_EVENTS)
    return Range(longest.boot_id, first_seq, longest.last_seq)
