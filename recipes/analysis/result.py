"""From trials to a run's result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from engine_bridge.protocol.errors import BadInput
from recipes.analysis.comparisons import Pairing
from recipes.analysis.criteria import absolute_check, relative_check, validity_check
from recipes.analysis.explanations import explain
from recipes.results.runs import Check, RunResult, Trial, worst
from recipes.schema.recipe import Recipe

EARLIER = "the earlier run"

_Groups = dict[tuple[str, str], list[Trial]]  # by cell and arm


def build_result(
    recipe: Recipe,
    trials: Sequence[Trial],
    *,
    run_id: int | None,
    simulated: bool,
    earlier: Sequence[Trial] = (),
    complete: bool = True,
    more_checks: Sequence[Check] = (),
) -> RunResult:
    """Compare each arm with the first, or given `earlier` trials, with its own past."""
    found, past = _grouped(trials), _grouped(earlier)
    keys = [(cell.name, arm) for cell in recipe.cells for arm in recipe.arms]
    groups = {key: found[key] for key in keys if key in found}
    baseline, pairings = recipe.baseline_arm, {}
    for (cell, arm), own in groups.items():
        if earlier:
            pairings[cell, arm] = Pairing(cell, arm, EARLIER, _past_of(past, cell, arm), own)
        elif arm != baseline:
            pairings[cell, arm] = Pairing(cell, arm, baseline, found.get((cell, baseline), []), own)
    checks = [*_checks(recipe, groups, pairings), *more_checks]
    result = _compared(groups, pairings.values(), run_id, simulated)
    result.name, result.baseline_arm = recipe.name, EARLIER if earlier else baseline
    result.checks = checks
    for arm in recipe.arms:
        if verdict := worst(check.verdict for check in checks if check.arm == arm):
            # An unfinished run cannot pass: the trials still to come could fail it.
            result.verdicts[arm] = verdict if complete or verdict != "pass" else "inconclusive"
    result.verdict = worst(result.verdicts.values())
    if not earlier and len(recipe.arms) == 1 and any(rule.expect for rule in recipe.criteria):
        result.notes.append("criteria that compare were not judged: add an arm, or --baseline")
    if earlier and not recipe.criteria:
        result.notes.append("the recipe has no criteria, so no change can fail it")
    return result


def compare_results(before: RunResult, after: RunResult) -> RunResult:
    """Two runs as two arms, on the cells and arms that they have in common."""
    old, new = _grouped(before.trials), _grouped(after.trials)
    names = [f"run {before.run_id}", f"run {after.run_id}"]
    names[1] += " again" * (names[0] == names[1])
    if len(old) == len(new) == 1:
        matches = {cell: (*old.values(), own) for (cell, _), own in new.items()}
    elif len(before.arms) == len(after.arms) == 1:
        matches = {cell: (_past_of(old, cell, arm), own) for (cell, arm), own in new.items()}
    else:
        matches = {", ".join(key): (old.get(key, []), own) for key, own in new.items()}
    groups = {
        (cell, name): [replace(trial, cell=cell, arm=name) for trial in side]
        for cell, sides in matches.items()
        for name, side in zip(names, sides, strict=True)
        if all(sides)
    }
    if not groups:
        raise BadInput(f"{' and '.join(names)} have no cell and arm in common")
    pairings = [
        Pairing(cell, arm, names[0], groups[cell, names[0]], own)
        for (cell, arm), own in groups.items()
        if arm == names[1]
    ]
    result = _compared(groups, pairings, None, before.simulated or after.simulated)
    result.name, result.baseline_arm = f"{names[1]} against {names[0]}", names[0]
    result.notes += differences(before, after)
    if left_out := len(old) + len(new) - len(groups):
        result.notes.append(f"{left_out} cells or arms are in only one run and are left out")
    return result


def differences(before: object, after: object) -> list[str]:
    """A note for each way in which two runs' machines differ."""
    return [
        f"{key} differs: {old} before, {new} now"
        for key in ("simulated", "model", "device")
        if (old := getattr(before, key)) != (new := getattr(after, key))
    ]


def _past_of(past: _Groups, cell: str, arm: str) -> list[Trial]:
    """The earlier trials of this arm, or else of the cell's first arm."""
    first = (trials for (name, _), trials in past.items() if name == cell)
    return past.get((cell, arm)) or next(first, [])


def _grouped(trials: Iterable[Trial]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.repeat):
        groups[trial.cell, trial.arm].append(trial)
    return dict(groups)


def _compared(
    groups: _Groups, pairings: Iterable[Pairing], run_id: int | None, simulated: bool
) -> RunResult:
    pairings = [pairing for pairing in pairings if not pairing.trials[0].expected_invalid]
    return RunResult(
        run_id=run_id,
        simulated=simulated,
        verdict=None,
        verdicts={},
        trials=[trial for trials in groups.values() for trial in trials],
        comparisons=[each for pairing in pairings for each in pairing.comparisons()],
        explanations=[found for pairing in pairings if (found := explain(pairing))],
    )


def _checks(
    recipe: Recipe, groups: _Groups, pairings: dict[tuple[str, str], Pairing]
) -> Iterator[Check]:
    for key, trials in groups.items():
        if check := validity_check(trials):
            yield check
        for criterion in recipe.criteria:
            if trials[0].expected_invalid or not criterion.covers(*key):
                continue
            if criterion.expect is None:
                yield absolute_check(criterion, trials)
            elif key in pairings:
                yield relative_check(criterion, pairings[key])
