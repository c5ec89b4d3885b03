"""The A/B run of the candidates against the current policy, and what it shows."""

from recipes.results.runs import RunResult, mean_metric
from recipes.results.tuning import Candidate, Finding, Goal
from recipes.schema import Recipe
from recipes.tuning.goals import RATE, goal_metrics, may_compete, merit, summed_up, worst_strain
from recipes.tuning.prediction import is_sound
from recipes.tuning.traffic import Traffic

_MEASURED_TIE = 0.03


def proof_recipe(
    traffic: Traffic, goal: Goal, candidates: list[Candidate], repeats: int | None
) -> Recipe:
    rivals = [candidate.arm for candidate in candidates[1:]]
    return Recipe.parse(
        dict(traffic.recipe)
        | {
            "name": f"tune {traffic.recipe.name}",
            "repeats": repeats,
            "engine": {},
            "arms": {candidate.arm: candidate.change for candidate in candidates},
            "criteria": [
                {"arms": rivals, "metric": metric, "expect": "better"}
                for metric in _deciding(goal, candidates[0], candidates[1])
            ],
        }
    )


def _deciding(goal: Goal, current: Candidate, rival: Candidate) -> list[str]:
    """The metrics that must improve: the objective, or else the limits that only a rival meets."""
    if current.predicted_meets_limits or not rival.predicted_meets_limits:
        return [goal.objective]
    gains = merit(goal.objective, rival.predicted) > merit(goal.objective, current.predicted)
    missed = [limit.metric for limit in goal.limits if limit.strain(current.predicted) > 1]
    # At one offered rate, a policy that bears more shows it in the limits, not in the rate.
    return [goal.objective] if (gains and goal.objective != RATE) or not missed else missed


def record_measurements(goal: Goal, candidates: list[Candidate], result: RunResult) -> None:
    metrics = goal_metrics(goal)
    for candidate in candidates:
        own = [trial for trial in result.trials if trial.arm == candidate.arm and trial.valid]
        cells = [[trial for trial in own if trial.cell == cell] for cell in result.cells]
        means = [{name: mean_metric(trials, name) for name in metrics} for trials in cells]
        candidate.measured = summed_up(goal, means, metrics)
        candidate.measured_meets_limits = (
            all(cells) and all(map(is_sound, own)) and worst_strain(goal, candidate.measured) <= 1
        )
        candidate.comparisons = [
            each
            for each in result.comparisons
            if each.arm == candidate.arm and each.metric in metrics
        ]


def judge(goal: Goal, candidates: list[Candidate]) -> tuple[Finding, Candidate | None]:
    """The finding and the best candidate, from the A/B run's measurements alone."""
    current, *rivals = candidates
    merits = {rival.arm: merit(goal.objective, rival.measured or {}) for rival in rivals}
    tied = max(merits.values()) - _MEASURED_TIE * abs(max(merits.values()))
    # Among equals the search's order stays, which favours the simpler change.
    rivals.sort(key=lambda c: (not c.measured_meets_limits, -min(merits[c.arm], tied)))
    standings = [_standing(goal, current, rival) for rival in rivals]
    for finding in ("confirmed", "unconfirmed"):
        if finding in standings:
            return finding, rivals[standings.index(finding)]
    return "keep", None


def _standing(goal: Goal, current: Candidate, rival: Candidate) -> Finding:
    if not rival.comparisons:
        return "unconfirmed"
    competes = may_compete(goal, rival.measured or {}, current.measured or {})
    if not rival.measured_meets_limits and (current.measured_meets_limits or not competes):
        return "keep"
    deciding = [goal.objective]
    if rival.measured_meets_limits and not current.measured_meets_limits:
        deciding += [each.metric for each in goal.limits if each.strain(current.measured or {}) > 1]
    outcomes = [{c.outcome for c in rival.comparisons if c.metric == name} for name in deciding]
    if any("better" in found and "worse" not in found for found in outcomes):
        return "confirmed"
    unsettled = any("inconclusive" in found and "worse" not in found for found in outcomes)
    return "unconfirmed" if unsettled else "keep"
