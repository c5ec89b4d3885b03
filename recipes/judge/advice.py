"""The answer for one arm, in a sentence or two: apply, keep, a trade-off, or rerun."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine_bridge.support.display import listing, percent
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS, USER_LATENCIES
from engine_bridge.telemetry.window import LOSSES
from recipes.judge.comparisons import Pairing, comparison
from recipes.judge.deciders import COMPLETION, COUNTS_FROM, TOLERATED
from recipes.judge.evidence import ArmEvidence, Evidence
from recipes.judge.intervals import MOST_REPEATS
from recipes.load.schema.recipe import DEFAULT_REPEATS
from recipes.results.figures import change_range, figure, from_to, limit_words
from recipes.results.notes import Gate
from recipes.results.runs import CURRENT_ARM, VALIDITY, Action, Advice, Check

_MOST_CHANGES_NAMED = 3
# The gates that a policy can trip by itself.
_POLICY_FAULTS = {Gate.NO_RESULT: "completed no request", Gate.STARVATION: "starves the prompts"}


def with_repeats(repeats: int, so_far: int = 0) -> str:
    return f"with {'over' if repeats >= MOST_REPEATS else 'about'} {repeats:,} repeats"


class Question(NamedTuple):
    """The wording of one arm's advice: what to call each side, and how to ask for more data."""

    change: str
    baseline: str
    # Says how to rerun with that many samples, given how many there are so far.
    larger: Callable[[int, int], str] = with_repeats
    obstacle: str = ""  # what to do first, where the figures cannot answer whatever they show
    repeatable: bool = True  # whether its samples are repeats, of which a user can ask for more
    limits: Callable[[str], Sequence[Limit]] = lambda _: ()  # the user's, on a cell
    unanswerable: str = ""  # why the figures must not be used at all

    @classmethod
    def of_arms(cls, arm: str, baseline: str) -> "Question":
        return cls(_arm_words(arm), _arm_words(baseline))


def _arm_words(arm: str) -> str:
    """The arm's name in a sentence, where a bare name such as `off` would be confusing."""
    return "the current policy" if arm == CURRENT_ARM else arm if "=" in arm else f"arm {arm}"


def advise(
    arm: str,
    question: Question,
    found: ArmEvidence,
    checks: Sequence[Check] = (),
    unpaired: Sequence[Pairing] = (),
) -> Advice:
    """Advice for one arm. It never contradicts the arm's `checks`, and never ignores the `unpaired`
    cells, which have no valid pair of trials."""
    if question.unanswerable:
        return Advice(action="rerun", text=f"No advice: {question.unanswerable}.")
    answer = _Answer(question, found, checks)
    action, text, repeats = answer.find(unpaired)
    text += answer.limits_met
    evidence = [
        comparison(e.cell, arm, e.metric, (e.baseline, e.value, e.change), e.outcome)
        for e in found.evidence
    ]
    repeats = repeats if question.repeatable else None
    return Advice(action=action, text=text, repeats_needed=repeats, evidence=evidence)


class _Answer:
    def __init__(self, question: Question, found: ArmEvidence, checks: Sequence[Check]) -> None:
        self._question, self._found = question, found
        self._checks = [check for check in checks if check.metric != VALIDITY]
        self._cells = {each.cell for each in found.evidence} | {each.cell for each in checks}
        self._gains = self._moves(found.having("better"))
        self._losses = self._moves(found.having("worse"))

    def find(self, unpaired: Sequence[Pairing]) -> tuple[Action, str, int | None]:
        question, found = self._question, self._found
        if failed := self._checks_with("fail"):
            despite = f" That is although {self._gains}." if self._gains else ""
            return "keep", f"{self._keep} fails {self._criteria(failed)}.{despite}", None
        if dropped := self._fewer_completed():
            return "keep", dropped, None
        if question.obstacle:
            return "rerun", f"{question.obstacle}.{self._so_far}", None
        if unpaired:
            return self._no_valid_pair(unpaired[0])
        if not found.evidence:
            return "rerun", "Rerun: none of the deciding metrics was measured on both sides.", None
        if (action := found.action) == "rerun":
            return self._too_noisy()
        if action == "keep":
            return action, self._nothing_gained(), None
        unjudged = self._checks_with("inconclusive")
        if any(check.repeats_needed or action == "apply" for check in unjudged):
            return self._criteria_open(unjudged)
        if action == "apply":
            return action, f"Apply {question.change}: {self._gains}. {self._risk()}.", None
        doubt = f". Still open: {self._unsure(found.doubts[0])}" if found.doubts else ""
        trade = f"A trade-off: with {question.change}, {self._gains}."
        return action, f"{trade} The price: {self._losses}{doubt}.", None

    @property
    def limits_met(self) -> str:
        """A sentence on the user's limits, if the arm passed all that it was held to."""
        limits = dict.fromkeys(
            limit_words(limit) for c in self._checks for limit in self._limits(c.cell, c.metric)
        )
        if not limits or any(check.verdict != "pass" for check in self._checks):
            return ""
        named = listing([*limits]) if len(limits) <= _MOST_CHANGES_NAMED else "every limit"
        return f" It meets {named}."

    def _limits(self, cell: str, metric: str) -> list[Limit]:
        return [limit for limit in self._question.limits(cell) if limit.metric == metric]

    def _figures(self, each: Evidence) -> str:
        """Such as `(507 → 61.0 ms, limit 100 ms)`."""
        bounds = [
            figure(each.metric, limit.value) for limit in self._limits(each.cell, each.metric)
        ]
        limit = f", limit {' to '.join(bounds)}" if bounds else ""
        return f"({from_to(each.metric, each.baseline, each.value)}{limit})"

    def _after_settled(self, rerun: str) -> str:
        """What is settled, if anything, and then the sentence that asks for a rerun."""
        moves = self._significant_changes
        return f"Settled: with {self._question.change}, {moves}. {rerun}" if moves else rerun

    @property
    def _keep(self) -> str:
        return f"Keep {self._question.baseline}: {self._question.change}"

    @property
    def _significant_changes(self) -> str:
        return listing([each for each in (self._gains, self._losses) if each], ", but ")

    @property
    def _so_far(self) -> str:
        moves = self._significant_changes
        return f" So far, with {self._question.change}, {moves}." if moves else ""

    def _fewer_completed(self) -> str | None:
        """Advice against an arm that completes fewer requests. Its latency gains do not count,
        since the remaining requests had a less busy server."""
        for each in self._found.having("worse"):
            if each.metric == COMPLETION and each.gain <= -COUNTS_FROM:
                shares = f"{percent(each.value)} against {percent(each.baseline)}"
                others = f" For those that it served, {self._gains}." if self._gains else ""
                where = self._on([each.cell])
                return (
                    f"{self._keep} completes fewer of its requests{where}, {shares}; the rest "
                    f"failed, were refused or were cancelled.{others}"
                )
        return None

    def _checks_with(self, verdict: str) -> list[Check]:
        return [check for check in self._checks if check.verdict == verdict]

    def _criteria(self, checks: list[Check]) -> str:
        first, *rest = checks
        criterion = f"a criterion{self._on([first.cell])} ({first.summary or first.reason})"
        return f"{criterion}, and {len(rest)} more" if rest else criterion

    def _criteria_open(self, checks: list[Check]) -> tuple[Action, str, int | None]:
        repeats = max((check.repeats_needed or 0 for check in checks), default=0) or None
        larger = f" {self._question.larger(repeats, self._found.samples)}" if repeats else ""
        text = f"Rerun{larger}: {self._question.change} has yet to pass {self._criteria(checks)}."
        return "rerun", self._after_settled(text), repeats

    def _no_valid_pair(self, pairing: Pairing) -> tuple[Action, str, None]:
        invalid = [trial for trial in pairing.trials + pairing.baseline if not trial.valid]
        if all(trial.valid for trial in pairing.baseline):
            for gate, fault in _POLICY_FAULTS.items():
                if any(trial.has(gate) for trial in invalid):
                    return "keep", f"{self._keep} {fault} on {pairing.cell}.", None
        cause = "its trials are invalid" if invalid else "one side has no trial"
        text = f"Rerun once the problem is mended: {pairing.cell} tells nothing, as {cause}."
        return "rerun", text + self._so_far, None

    def _too_noisy(self) -> tuple[Action, str, int]:
        found = self._found
        if found.has_intervals:
            repeats = found.repeats_needed()
            cause = f"with {self._question.change}, {self._unsure(found.doubts[0])}"
        else:
            repeats = max(DEFAULT_REPEATS, 2 * found.samples)
            cause = f"there is too little to tell the effect of {self._question.change} from noise"
            cause += self._largest_changes
        larger = self._question.larger(repeats, found.samples)
        rerun = f"Rerun {larger}: {cause}."
        if found.doubts and self._significant_changes:
            rerun = f"Still open: {self._unsure(found.doubts[0])}. To settle that, rerun {larger}."
        return "rerun", self._after_settled(rerun), repeats

    @property
    def _largest_changes(self) -> str:
        """The largest gain and loss of a single trial, which has no interval to judge them by."""
        ranked = sorted(self._found.evidence, key=lambda each: each.gain)
        ends = [e for e in ranked[-1:] if e.gain > TOLERATED]
        ends += [e for e in ranked[:1] if e.gain < -TOLERATED]
        return f". So far {self._moves(ends)}" if ends else ""

    def _nothing_gained(self) -> str:
        if self._losses:
            return f"{self._keep} shows no gain. With it, {self._losses}."
        main = [each for each in self._found.evidence if not each.decider.extreme]
        labels = listing([*dict.fromkeys(map(_label, main or self._found.evidence))], " or ")
        if not self._found.having("inconclusive"):
            return f"{self._keep} makes no real difference to {labels}."
        most = max((each.gains[1] for each in main), default=0)
        bound = f" Any gain is under {percent(most)}." if most > 0 else ""
        return f"{self._keep} shows no gain in {labels}.{bound}"

    def _risk(self) -> str:
        """A sentence on the risk of applying: a significant loss within a criterion's margin, or
        else the largest loss that is not ruled out."""
        if allowed := self._moves(self._found.allowed_losses()):
            return f"The price is within the criteria's margin: {allowed}"
        unsure = [e for e in self._found.having("inconclusive") if not e.decider.extreme]
        worst = min(unsure, key=lambda each: each.gains[0], default=None)
        if worst is None or worst.gains[0] > -TOLERATED:
            return "No deciding metric got worse"
        if worst.gains[0] <= -1:
            return f"No loss is seen, though {self._unsure(worst)}"
        return (
            f"No loss is seen, though {_label(worst)}{self._on([worst.cell])} could be up to "
            f"{percent(-worst.gains[0])} worse"
        )

    def _unsure(self, each: Evidence) -> str:
        low, high = each.change.interval or (-math.inf, math.inf)
        subject = _label(each) + self._on([each.cell])
        figures = self._figures(each)
        if high >= 1:
            return f"{subject} {each.moved()} {figures}, but that cannot yet be told from noise"
        return f"{subject} {figures} may have changed by anything from {change_range(low, high)}"

    def _moves(self, evidence: list[Evidence]) -> str:
        """The largest change of each subject, such as ITL at any of its percentiles. A metric that
        the user set a limit on is a subject of its own."""
        subjects: dict[str, list[Evidence]] = defaultdict(list)
        for each in evidence:
            family = METRICS[each.metric].family
            family = "ttft" if family in ("injected_ttft", "others_ttft") else family
            is_own = family not in USER_LATENCIES or self._limits(each.cell, each.metric)
            subjects[each.metric if is_own or not family else family].append(each)
        told: list[tuple[str, str]] = []
        for first, *rest in list(subjects.values())[:_MOST_CHANGES_NAMED]:
            cells = [each.cell for each in (first, *rest) if each.metric == first.metric]
            move = f"{_label(first)} {first.moved(len(cells) > 1)} {self._figures(first)}"
            told.append((move, self._on(cells)))
        more = ", among others" if len(subjects) > len(told) else ""
        if len({where for _, where in told}) == 1:
            return listing([move for move, _ in told]) + told[0][1] + more
        return listing([move + where for move, where in told]) + more

    def _on(self, cells: list[str]) -> str:
        if len(self._cells) == 1:
            return ""
        return f" on {len(cells)} cells" if cells[1:] else f" on {cells[0]}"


def _label(each: Evidence) -> str:
    label = METRICS[each.metric].label
    return f"the count of {label} requests" if each.metric in LOSSES else label
