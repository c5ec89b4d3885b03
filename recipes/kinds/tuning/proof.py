"""The A/B run of the candidates against the current policy, and what it shows."""

from recipes.kinds.tuning.goals import (
    RATE,
    goal_metrics,
    may_compete,
    signed_value,
    summed_up,
    worst_usage,
)
from recipes.kinds.tuning.prediction import is_sound
from recipes.kinds.tuning.traffic import Traffic
from recipes.load.schema import Recipe
from recipes.results.runs import Action, Advice, RunResult, mean_metric
from recipes.results.tuning import Candidate, Finding, Goal

_MEASURED_TIE = 0.03
# Only the metrics that must improve decide, so a loss in any of them is no trade to offer.
_FINDINGS: dict[Action, Finding] = {
    "apply": "confirmed",
    "rerun": "unconfirmed",
    "trade_off": "keep",
    "keep": "keep",
}


def proof_recipe(
    traffic: Traffic, goal: Goal, candidates: list[Candidate], repeats: int | None
) -> Recipe:
    return Recipe.parse(
        dict(traffic.recipe)
        | {
            "name": f"tune {traffic.recipe.name}",
            "repeats": repeats,
            "engine": {},
            "arms": {candidate.arm: candidate.change for candidate in candidates},
            "decide_by": _deciding(goal, candidates[0], candidates[1]),
        }
    )


def _deciding(goal: Goal, current: Candidate, rival: Candidate) -> list[str]:
    """The metrics that must improve: the objective, or else the limits that only a rival meets."""
    if current.predicted_meets_limits or not rival.predicted_meets_limits:
        return [goal.objective]
    gains = signed_value(goal.objective, rival.predicted) > signed_value(
        goal.objective, current.predicted
    )
    missed = [limit.metric for limit in goal.limits if limit.usage(current.predicted) > 1]
    # At one offered rate, a policy with more capacity shows it in the limits, not in the rate.
    return [goal.objective] if (gains and goal.objective != RATE) or not missed else missed


def record_measurements(goal: Goal, candidates: list[Candidate], result: RunResult) -> None:
    metrics = goal_metrics(goal)
    for candidate in candidates:
        own = [trial for trial in result.trials if trial.arm == candidate.arm and trial.valid]
        cells = [[trial for trial in own if trial.cell == cell] for cell in result.cells]
        means = [{name: mean_metric(trials, name) for name in metrics} for trials in cells]
        candidate.measured = summed_up(goal, means, metrics)
        candidate.measured_meets_limits = (
            all(cells) and all(map(is_sound, own)) and worst_usage(goal, candidate.measured) <= 1
        )
        candidate.comparisons = [
            each
            for each in result.comparisons
            if each.arm == candidate.arm and each.metric in metrics
        ]


def best_candidate(
    goal: Goal, candidates: list[Candidate], result: RunResult
) -> tuple[Finding, Candidate | None]:
    """The finding and the best candidate, by the A/B run's own advice."""
    current, *rivals = candidates
    objectives = {rival.arm: signed_value(goal.objective, rival.measured or {}) for rival in rivals}
    tied = max(objectives.values()) - _MEASURED_TIE * abs(max(objectives.values()))
    # Among equals the search's order stays, which favours the simpler change.
    rivals.sort(key=lambda c: (not c.measured_meets_limits, -min(objectives[c.arm], tied)))
    standings = [_finding(goal, current, rival, result.advice[rival.arm]) for rival in rivals]
    for finding in ("confirmed", "unconfirmed"):
        if finding in standings:
            return finding, rivals[standings.index(finding)]
    return "keep", None


def _finding(goal: Goal, current: Candidate, rival: Candidate, advice: Advice) -> Finding:
    competes = may_compete(goal, rival.measured or {}, current.measured or {})
    too_far = not rival.measured_meets_limits and (current.measured_meets_limits or not competes)
    if too_far and rival.comparisons:
        return "keep"
    return _FINDINGS[advice.action]
