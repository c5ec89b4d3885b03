"""The answer for one arm, in a sentence or two: apply, keep, a trade-off, or rerun."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine_bridge.support.display import listing, number, percent
from recipes.analysis.comparisons import Pairing, comparison
from recipes.analysis.deciders import TOLERATED
from recipes.analysis.evidence import Evidence, Weighing
from recipes.analysis.intervals import MOST_REPEATS
from recipes.results.metrics import FAILURES, LATENCIES, METRICS
from recipes.results.runs import CURRENT_ARM, VALIDITY, Action, Advice, Check
from recipes.schema.recipe import DEFAULT_REPEATS

_MOVES_TOLD = 3
_OWN_FAULTS = {"no result", "starvation"}  # gates that a policy can trip by itself


def with_repeats(repeats: int) -> str:
    return f"with {'over' if repeats >= MOST_REPEATS else 'about'} {repeats:,} repeats"


class Question(NamedTuple):
    """The two sides, as a sentence names them."""

    change: str
    baseline: str
    larger: Callable[[int], str] = with_repeats  # says how to rerun with that many repeats
    obstacle: str = ""  # what to do first, where the figures cannot answer whatever they show

    @classmethod
    def of_arms(cls, arm: str, baseline: str) -> "Question":
        return cls(_arm_words(arm), _arm_words(baseline))


def _arm_words(arm: str) -> str:
    """A bare name such as `off` would read as part of the sentence."""
    return "the current policy" if arm == CURRENT_ARM else arm if "=" in arm else f"arm {arm}"


def advise(
    arm: str,
    question: Question,
    weighing: Weighing,
    checks: Sequence[Check] = (),
    spoilt: Sequence[Pairing] = (),
) -> Advice:
    """No advice goes against the arm's `checks`, or passes over a cell that is `spoilt` by having
    no valid pair."""
    action, text, repeats = _Answer(question, weighing, checks).find(spoilt)
    evidence = [
        comparison(e.cell, arm, e.metric, (e.baseline, e.value, e.change), e.outcome)
        for e in weighing.evidence
    ]
    return Advice(action=action, text=text, repeats_needed=repeats, evidence=evidence)


class _Answer:
    def __init__(self, question: Question, weighing: Weighing, checks: Sequence[Check]) -> None:
        self._question, self._weighing = question, weighing
        self._checks = [check for check in checks if check.metric != VALIDITY]
        self._cells = {each.cell for each in weighing.evidence} | {each.cell for each in checks}
        self._gains = self._moves(weighing.having("better"))
        self._losses = self._moves(weighing.having("worse"))

    def find(self, spoilt: Sequence[Pairing]) -> tuple[Action, str, int | None]:
        question, weighing = self._question, self._weighing
        if failed := self._judged("fail"):
            despite = f" That is although {self._gains}." if self._gains else ""
            return "keep", f"{self._keep} fails {self._criteria(failed)}.{despite}", None
        if question.obstacle:
            return "rerun", f"{question.obstacle}.{self._so_far}", None
        if spoilt:
            return self._no_valid_pair(spoilt[0])
        if not weighing.evidence:
            return "rerun", "Rerun: none of the deciding metrics was measured on both sides.", None
        if (action := weighing.action) == "rerun":
            return self._too_noisy()
        if action == "keep":
            return action, self._nothing_gained(), None
        unjudged = self._judged("inconclusive")
        if any(check.repeats_needed or action == "apply" for check in unjudged):
            return self._criteria_open(unjudged)
        if action == "apply":
            return action, f"Apply {question.change}: {self._gains}. {self._risk()}.", None
        doubt = f". Still open: {self._unsure(weighing.doubts[0])}" if weighing.doubts else ""
        trade = f"A trade-off: with {question.change}, {self._gains}."
        return action, f"{trade} The price: {self._losses}{doubt}.", None

    @property
    def _keep(self) -> str:
        return f"Keep {self._question.baseline}: {self._question.change}"

    @property
    def _so_far(self) -> str:
        moves = listing([each for each in (self._gains, self._losses) if each], ", but ")
        return f" So far, with {self._question.change}, {moves}." if moves else ""

    def _judged(self, verdict: str) -> list[Check]:
        return [check for check in self._checks if check.verdict == verdict]

    def _criteria(self, checks: list[Check]) -> str:
        first, *rest = checks
        criterion = f"a criterion{self._on([first.cell])} ({first.reason.partition(';')[0]})"
        return criterion + f", and {len(rest)} more" * bool(rest)

    def _criteria_open(self, checks: list[Check]) -> tuple[Action, str, int | None]:
        repeats = max((check.repeats_needed or 0 for check in checks), default=0) or None
        larger = f" {self._question.larger(repeats)}" if repeats else ""
        text = f"Rerun{larger}: {self._question.change} has yet to pass {self._criteria(checks)}."
        return "rerun", text + self._so_far, repeats

    def _no_valid_pair(self, pairing: Pairing) -> tuple[Action, str, None]:
        invalid = [trial for trial in pairing.trials + pairing.baseline if not trial.valid]
        gates = {problem.partition(":")[0] for trial in invalid for problem in trial.problems}
        if gates & _OWN_FAULTS and all(trial.valid for trial in pairing.baseline):
            fault = "completed no request" if "no result" in gates else "starves the prompts"
            return "keep", f"{self._keep} {fault} on {pairing.cell}.", None
        cause = "its trials are invalid" if invalid else "one side has no trial"
        text = f"Rerun once the problem is mended: {pairing.cell} tells nothing, as {cause}."
        return "rerun", text + self._so_far, None

    def _too_noisy(self) -> tuple[Action, str, int]:
        weighing = self._weighing
        if weighing.has_intervals:
            repeats = weighing.repeats_needed()
            cause = f"with {self._question.change}, {self._unsure(weighing.doubts[0])}"
        else:
            repeats = max(DEFAULT_REPEATS, 2 * weighing.samples)
            cause = f"there is too little to tell the effect of {self._question.change} from noise"
        so_far = self._so_far.replace(f", with {self._question.change},", "", 1)
        return "rerun", f"Rerun {self._question.larger(repeats)}: {cause}.{so_far}", repeats

    def _nothing_gained(self) -> str:
        if self._losses:
            return f"{self._keep} shows no gain. With it, {self._losses}."
        main = [each for each in self._weighing.evidence if not each.decider.extreme]
        labels = listing([*dict.fromkeys(map(_label, main or self._weighing.evidence))], " or ")
        if not self._weighing.having("inconclusive"):
            return f"{self._keep} makes no real difference to {labels}."
        most = max((each.gains[1] for each in main), default=0)
        bound = f" Any gain is under {percent(most)}." if most > 0 else ""
        return f"{self._keep} shows no gain in {labels}.{bound}"

    def _risk(self) -> str:
        """A sure loss that a criterion allows, or else the largest that is still open."""
        if allowed := self._moves(self._weighing.allowed_losses()):
            return f"The price is within the criteria's margin: {allowed}"
        unsure = [e for e in self._weighing.having("inconclusive") if not e.decider.extreme]
        worst = min(unsure, key=lambda each: each.gains[0], default=None)
        if worst is None or worst.gains[0] > -TOLERATED:
            return "No deciding metric got worse"
        return (
            f"No loss is seen, though {_label(worst)}{self._on([worst.cell])} could be up to "
            f"{percent(-worst.gains[0])} worse"
        )

    def _unsure(self, each: Evidence) -> str:
        low, high = each.change.interval or (-math.inf, math.inf)
        subject = _label(each) + self._on([each.cell])
        if high >= 1:
            return f"{subject} {_moved(each)}, but that cannot yet be told from noise"
        ends = (percent(end, signed=True) for end in (low, high))
        return f"{subject} may have changed by anything from {' to '.join(ends)}"

    def _moves(self, evidence: list[Evidence]) -> str:
        """The largest change of each subject, such as ITL at any of its percentiles."""
        subjects: dict[str, list[Evidence]] = defaultdict(list)
        for each in evidence:
            stem = each.metric.removeprefix("injected_").partition("_")[0]
            subjects[stem if stem in LATENCIES else each.metric].append(each)
        told: list[tuple[str, str]] = []
        for first, *rest in list(subjects.values())[:_MOVES_TOLD]:
            cells = [each.cell for each in (first, *rest) if each.metric == first.metric]
            told.append((f"{_label(first)} {_moved(first, len(cells) > 1)}", self._on(cells)))
        more = ", among others" * (len(subjects) > len(told))
        if len({where for _, where in told}) == 1:
            return listing([move for move, _ in told]) + told[0][1] + more
        return listing([move + where for move, where in told]) + more

    def _on(self, cells: list[str]) -> str:
        if len(self._cells) == 1:
            return ""
        return f" on {len(cells)} cells" if cells[1:] else f" on {cells[0]}"


def _label(each: Evidence) -> str:
    label = METRICS[each.metric].label
    return f"the count of {label} requests" if each.metric in FAILURES else label


def _moved(each: Evidence, largest_of_several: bool = False) -> str:
    change = each.change.value
    if math.isinf(change):
        return f"rose from 0 to {number(each.value)}"
    size = f"{number(1 + change)}-fold" if change >= 9 else percent(abs(change))
    return f"{'rose' if change > 0 else 'fell'} {'up to ' * largest_of_several}{size}"
