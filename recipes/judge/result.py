"""The judge: from trials to a result with its advice, for every kind of run and comparison."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import listing
from engine_bridge.telemetry.limits import Limit
from recipes.judge.advice import Question, advise, with_repeats
from recipes.judge.comparisons import Pairing
from recipes.judge.criteria import absolute_check, relative_check, validity_check
from recipes.judge.deciders import deciders
from recipes.judge.evidence import ArmEvidence, Evidence
from recipes.judge.explanations import explain
from recipes.judge.intervals import USUAL_TAIL
from recipes.judge.published import published_results
from recipes.judge.rounds import tail_of_round
from recipes.judge.sweeps import find_sweeps
from recipes.load.schema.recipe import Recipe
from recipes.results.notes import Note
from recipes.results.runs import EARLIER, Check, RunResult, Trial, worst

_Groups = dict[tuple[str, str], list[Trial]]  # by cell and arm


def build_result(
    recipe: Recipe,
    trials: Sequence[Trial],
    *,
    simulated: bool = False,
    earlier: Sequence[Trial] = (),
    complete: bool = True,
    ran_on: bool = False,
    more_checks: Sequence[Check] = (),
    same_work: bool = True,
    reworded: Callable[[Question], Question] = lambda question: question,
) -> RunResult:
    """Compare each arm with the first arm, or with the `earlier` trials if those are given.

    `ran_on` says that the run was extended beyond its planned repeats, which widens the intervals.
    """
    found, past, tail = _grouped(trials), _grouped(earlier), tail_of_round(ran_on)
    limited = [check.metric for check in more_checks]
    keys = [(cell.name, arm) for cell in recipe.cells for arm in recipe.arms]
    groups = {key: found[key] for key in keys if key in found}
    baseline, pairings = EARLIER if earlier else recipe.baseline_arm, {}
    for (cell, arm), own in groups.items():
        if earlier or arm != baseline:
            other = _earlier_trials(past, cell, arm) if earlier else found.get((cell, baseline), [])
            named = deciders(recipe, cell, arm, other + own, limited)
            pairings[cell, arm] = Pairing(cell, arm, baseline, other, own, named, same_work)
    checks = [*_checks(recipe, groups, pairings, tail), *more_checks]
    questions = {
        arm: reworded(_question(recipe, arm, bool(earlier), complete))
        for arm in list(recipe.arms)[0 if earlier else 1 :]
    }
    result = judge(_trials_of(groups), pairings.values(), questions, checks, tail)
    result.name, result.baseline_arm, result.simulated = recipe.name, baseline, simulated
    if earlier:
        result.earlier = [replace(t, arm=p.arm) for p in pairings.values() for t in p.baseline]
    for arm in recipe.arms:
        if verdict := worst(check.verdict for check in checks if check.arm == arm):
            # An unfinished run cannot pass: the trials still to come could fail it.
            result.verdicts[arm] = verdict if complete or verdict != "pass" else "inconclusive"
    result.verdict = worst(result.verdicts.values())
    result.notes += map(Note, _unused(recipe, result))
    result.published = published_results(recipe, trials)
    result.sweeps = find_sweeps(recipe)
    return result


def _question(recipe: Recipe, arm: str, of_earlier: bool, complete: bool) -> Question:
    question = Question.of_arms(arm, recipe.baseline_arm)
    if of_earlier:
        change = f"this run's setup (arm {arm})" if len(recipe.arms) > 1 else "this run's setup"
        question = _of_two_runs(change, f"{EARLIER}'s setup")
    question = question._replace(limits=lambda cell: _limits_of(recipe, cell, arm))
    return question if complete else question._replace(obstacle="Rerun: the run is not finished")


def _limits_of(recipe: Recipe, cell: str, arm: str) -> list[Limit]:
    return [
        Limit(rule.metric, bound, is_ceiling)
        for rule in recipe.criteria
        if rule.covers(cell, arm)
        for bound, is_ceiling in ((rule.min, False), (rule.max, True))
        if bound is not None
    ]


def _of_two_runs(change: str, baseline: str) -> Question:
    return Question(change, baseline, lambda repeats, _: f"both {with_repeats(repeats)}")


def _unused(recipe: Recipe, result: RunResult) -> Iterator[str]:
    if not result.advice and any(rule.expect for rule in recipe.criteria):
        yield "criteria that compare were not judged: add an arm, or --baseline"
    if result.earlier and not recipe.criteria:
        yield "the recipe has no criteria, so no change can fail it"
    deciding = {each.metric for advice in result.advice.values() for each in advice.evidence}
    if result.comparisons and (unused := [m for m in recipe.decide_by if m not in deciding]):
        yield f"decide_by names {listing(unused)}, which this run could not compare"


def compare_results(before: RunResult, after: RunResult, recipe: Recipe | None = None) -> RunResult:
    """Two runs as two arms, on the cells and arms that they have in common.

    `recipe` is that of `after`, and names the deciding metrics.
    """
    old, new = _grouped(before.trials), _grouped(after.trials)
    names = names_as_arms(before.run_id, after.run_id)
    if len(old) == len(new) == 1:
        matches = {cell: (*old.values(), own) for (cell, _), own in new.items()}
    elif len(before.arms) == len(after.arms) == 1:
        matches = {cell: (_earlier_trials(old, cell, arm), own) for (cell, arm), own in new.items()}
    else:
        matches = {", ".join(key): (old.get(key, []), own) for key, own in new.items()}
    groups: _Groups = {}
    pairings = []
    for cell, (first, second) in matches.items():
        if first:
            named = deciders(recipe, second[0].cell, second[0].arm, first + second)
            for name, side in zip(names, (first, second), strict=True):
                groups[cell, name] = [replace(trial, cell=cell, arm=name) for trial in side]
            sides = groups[cell, names[0]], groups[cell, names[1]]
            pairings.append(Pairing(cell, names[1], names[0], *sides, named))
    if not groups:
        raise BadInput(f"{' and '.join(names)} have no cell and arm in common")
    question = _of_two_runs(f"the setup of {names[1]}", f"the setup of {names[0]}")
    if before.simulated != after.simulated:
        question = question._replace(obstacle="Rerun one: only one of the two is simulated")
    result = judge(_trials_of(groups), pairings, {names[1]: question})
    result.simulated = before.simulated or after.simulated
    result.name, result.baseline_arm = f"{names[1]} against {names[0]}", names[0]
    result.notes += differences(before, after)
    if left_out := len(old) + len(new) - len(groups):
        result.notes.append(Note(f"{left_out} cells or arms are in only one run and are left out"))
    return result


def names_as_arms(before: int | None, after: int | None) -> tuple[str, str]:
    return f"run {before}", f"run {after} again" if after == before else f"run {after}"


def differences(before: object, after: object) -> list[Note]:
    """A note for each way in which two runs' machines differ."""
    return [
        Note(f"{key} differs: {old} before, {new} now")
        for key in ("simulated", "model", "device")
        if (old := getattr(before, key)) != (new := getattr(after, key))
    ]


def _earlier_trials(past: _Groups, cell: str, arm: str) -> list[Trial]:
    """The earlier trials of this arm, or else of the cell's first arm."""
    first = (trials for (name, _), trials in past.items() if name == cell)
    return past.get((cell, arm)) or next(first, [])


def _grouped(trials: Iterable[Trial]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.repeat):
        groups[trial.cell, trial.arm].append(trial)
    return dict(groups)


def _trials_of(groups: _Groups) -> list[Trial]:
    return [trial for trials in groups.values() for trial in trials]


def judge(
    trials: list[Trial],
    pairings: Iterable[Pairing],
    questions: dict[str, Question],
    checks: Sequence[Check] = (),
    tail: float = USUAL_TAIL,
) -> RunResult:
    """Compare each pairing's two sides, and answer each arm's question."""
    pairings = [pairing for pairing in pairings if not pairing.trials[0].expected_invalid]
    evidence: dict[str, list[Evidence]] = {arm: [] for arm in questions}
    for pairing in pairings:
        met = {limit.metric for limit in questions[pairing.arm].limits(pairing.cell)}
        met &= {c.metric for c in checks if (c.cell, c.arm) == (pairing.cell, pairing.arm)}
        met -= {c.metric for c in checks if c.arm == pairing.arm and c.verdict != "pass"}
        evidence[pairing.arm] += [
            dataclasses.replace(each, within_limit=each.metric in met)
            for each in pairing.evidence()
        ]
    family = sum(map(len, evidence.values()))
    by_arm = {arm: ArmEvidence.corrected(own, family, tail) for arm, own in evidence.items()}
    deciding = defaultdict(list)
    for arm, own_evidence in by_arm.items():
        for each in own_evidence.evidence:
            deciding[each.cell, arm].append(each)
    advice = {}
    for arm, question in questions.items():
        unpaired = [pairing for pairing in pairings if pairing.arm == arm and not pairing.pairs]
        own = [check for check in checks if check.arm == arm]
        advice[arm] = advise(arm, question, by_arm[arm], own, unpaired)
    return RunResult(
        advice=advice,
        checks=list(checks),
        trials=trials,
        comparisons=[each for pairing in pairings for each in pairing.comparisons()],
        explanations=[found for p in pairings if (found := explain(p, deciding[p.cell, p.arm]))],
    )


def _checks(
    recipe: Recipe, groups: _Groups, pairings: dict[tuple[str, str], Pairing], tail: float
) -> Iterator[Check]:
    for key, trials in groups.items():
        if check := validity_check(trials):
            yield check
        for criterion in recipe.criteria:
            if trials[0].expected_invalid or not criterion.covers(*key):
                continue
            if criterion.expect is None:
                yield absolute_check(criterion, trials, tail)
            elif key in pairings:
                yield relative_check(criterion, pairings[key], tail)
