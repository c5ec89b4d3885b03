"""A recording or an imported log as a result: one trial, with only the metrics that steps give."""

from recipes.analysis.steps import step_distributions, step_profile
from recipes.results.metrics import METRICS
from recipes.results.runs import RunResult, Trial
from storage.db.records import Run
from storage.history import History
from storage.inspect.steps import timed_steps
from storage.inspect.summary import Summary

_MOST_STEPS_READ = 60_000


def recorded_result(history: History, run: Run, summary: Summary) -> RunResult:
    return RunResult(
        run_id=run.run_id,
        name=run.name,
        status=run.state,
        simulated=run.simulated,
        model=run.model,
        device=run.device,
        verdict=None,
        verdicts={},
        trials=[_recorded_trial(history, run, summary)],
        comparisons=[],
        explanations=[],
    )


def _recorded_trial(history: History, run: Run, summary: Summary) -> Trial:
    """A long run is summed from the history's totals, and so has no profile."""
    steps = (
        timed_steps(history, run.run_id)
        if (summary.metrics["steps"] or 0) <= _MOST_STEPS_READ
        else []
    )
    return Trial(
        cell=run.kind,
        arm="recorded",
        repeat=0,
        metrics={name: summary.metrics.get(name) for name in METRICS},
        distributions=step_distributions(steps),
        profile=step_profile(steps),
    )
