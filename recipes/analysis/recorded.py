"""A recording or an imported log as a result: one trial, with only the metrics that steps give."""

from recipes.analysis.steps import StepTable, steps_trial
from recipes.results.metrics import METRICS
from recipes.results.runs import RunResult, Trial
from storage.db.records import Run
from storage.history import History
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
    rows = []
    if (summary.metrics["steps"] or 0) <= _MOST_STEPS_READ:
        # Each boot has a clock of its own, so steps are placed by wall time.
        columns = ", ".join(StepTable.columns()).replace(
            "started_at", "unix_time - duration_ms/1e3"
        )
        rows = history.database.rows(f"SELECT {columns} FROM steps WHERE run_id = ?", run.run_id)
    trial = steps_trial(StepTable.of_rows(rows), cell=run.kind, arm="recorded")
    trial.metrics |= {name: value for name, value in summary.metrics.items() if name in METRICS}
    return trial
