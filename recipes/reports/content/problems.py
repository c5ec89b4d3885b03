"""What the gates found, for each cell."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from recipes.reports.content.cells import CellView
from recipes.reports.document import Phrase


def problems(views: list[CellView]) -> list[Phrase]:
    """Invalid trials first."""
    found = [phrase for view in views for phrase in _of_cell(view)]
    return sorted(found, key=lambda phrase: phrase.tone != "warn")


def _of_cell(view: CellView) -> Iterator[Phrase]:
    """Each arm's first cause for each gate. A cause has its arm's own figures, so arms share a
    line only where theirs read the same."""
    hits: dict[tuple[str, str], list[str]] = defaultdict(list)
    invalidating = set()
    for trial in view.trials:
        for gate, problem in {p.gate: p for p in trial.problems}.items():
            hits[gate, trial.arm].append(problem)
            if not trial.valid and not trial.expected_invalid:
                invalidating.add((gate, trial.arm))
    repeats = Counter(trial.arm for trial in view.trials)
    lines: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for (gate, arm), causes in hits.items():
        some = f" in {len(causes)} of {repeats[arm]} trials" if len(causes) < repeats[arm] else ""
        lines[causes[0], (gate, arm) in invalidating].append(arm + some)
    for (cause, invalid), arms in lines.items():
        text = f"{view.name} ({', '.join(arms)}): {cause}"
        yield Phrase(f"invalid: {text}", "warn") if invalid else Phrase(text)
