"""What steps cost on this engine, as measured. The measurements outlive policy switches."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise
from math import inf, isclose
from statistics import median_low
from typing import NamedTuple

from engine_bridge.protocol.events import StepEvent
from engine_bridge.scheduling.pacing.prompt_cost import PromptCost
from engine_bridge.scheduling.pacing.single_steps import SingleSteps
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.curve_fit import fit_curve
from engine_bridge.step.timings import StepGrouper, TimedGroup, Timings, size_class
from engine_bridge.step.work import TERMS, StepWork

_KEPT_GROUPS = 8  # timed groups kept for each step size
_LATEST_GROUPS = 16
_REFIT_STEPS = 16
_DECODE_STEP = 0.25  # a decode-only step counts as this much of a step toward a refit
_FEW_GROUPS = 4
_MOSTLY_FLOOR_TOKENS = 256
_ONE_PAUSE_AMONG = 10
_FAR_BELOW = 0.75
_STEADY, _SLOWED = 0.1, 1.2
_AVERAGE_WEIGHT = 0.2
_DRAFT_WEIGHT = 0.05
_NOTHING_TO_LEARN = 1e-4  # a relative error

# Steps are kept by their size, which is negated if they only decode.
_PROFILE = 0  # the start-up profile's decodes count as a size of their own, and so are kept


class Backlog(NamedTuple):
    requests: int  # that wait for a batch slot
    tokens_left: int  # of their output
    prompt_tokens: int  # still to compute, also of started prompts


class MeasuredCosts:
    """Keeps recent step timings by step size, and fits a StepCurve to them."""

    def __init__(self) -> None:
        self.decode_step_ms = 0.0  # the latest step of each kind
        self.prefill_step_ms = 0.0
        self.prompt_token_ms = 0.0  # a moving average of whole steps over their prompt tokens
        self.drafts_per_decode = 0.0  # moving averages
        self.tokens_per_decode = 1.0
        self.timed_sizes: set[int] = set()  # of steps with prompt tokens
        self.largest_timed = 0  # the most prompt tokens that a step has had
        self.deepest_timed = 0.0  # and the most context, summed over them
        # Steps of one size cannot tell the curve, and would soon crowd the others out. So each
        # size keeps its own latest steps.
        self._by_size: defaultdict[int, deque[TimedGroup]] = defaultdict(
            lambda: deque(maxlen=_KEPT_GROUPS)
        )
        self._by_size[_PROFILE] = deque()
        self._arrays: dict[int, Timings] = {}  # of the sizes that have had no step since a fit
        self._changed_sizes: set[int] = set()  # since `curve` last looked
        self._latest_prefills: deque[TimedGroup] = deque(maxlen=_LATEST_GROUPS)
        self._overruns: deque[tuple[float, float]] = deque(maxlen=_LATEST_GROUPS)
        self._grouper = StepGrouper()
        self._singles = SingleSteps()
        self._last_host_end = -inf
        self._curve = StepCurve()
        self._steps_to_refit = 0.0

    def observe(self, step: StepEvent, *, overlapped: bool = False) -> None:
        """Record a step's time. Under async scheduling the host's time may include the next step's
        launch, so the executor's own measure counts."""
        self._add(TimedGroup((StepWork.of_event(step),), _own_ms(step, overlapped)))
        if step.draft_tokens or self.drafts_per_decode:
            self._count_drafts(step)

    def observe_host_timed(self, step: StepEvent) -> None:
        """Record a step of an engine that has no device times. Call for every step, in order."""
        follows, self._last_host_end = step.started_at <= self._last_host_end, step.time
        work = StepWork.of_event(step)
        if group := self._grouper.add(work, step.duration_ms, follows=follows):
            self._add(group)
        # A group comes late and mixes sizes, so a new size is also learnt from single steps.
        single = self._singles.add(work, step.duration_ms, follows, self.largest_timed)
        if (
            single
            and len(self._by_size.get(_prefill_size_class(single.steps[0].tokens), ()))
            < _FEW_GROUPS
        ):
            self._add(single)
        if step.draft_tokens or self.drafts_per_decode:
            self._count_drafts(step)

    def observe_decodes(self, steps: Sequence[StepEvent], *, overlapped: bool) -> None:
        """As `observe` on each of these like steps, which have no prompt tokens and no drafts."""
        groups = [
            TimedGroup(
                (StepWork(step.decode_reqs, step.decode_context_tokens),), _own_ms(step, overlapped)
            )
            for step in steps[-_KEPT_GROUPS:]
        ]
        self.decode_step_ms = groups[-1].ms
        self._keep(-size_class(steps[0].decode_reqs), groups, len(steps) * _DECODE_STEP)

    def add(self, work: StepWork, ms: float, *, profile: bool = False) -> None:
        self._add(TimedGroup((work,), ms), profile)

    def fit(self) -> StepCurve:
        """The curve of the kept steps. It takes a fraction of a millisecond."""
        for size in self._by_size.keys() - self._arrays.keys():
            kept = self._by_size[size]
            # Each size has an equal say, once it has a few steps.
            self._arrays[size] = Timings.of(kept, 1 / max(len(kept), _FEW_GROUPS))
        timings = _without_outliers(Timings.joined(self._arrays[size] for size in self._by_size))
        # A floor that is only guessed would keep rules from the small steps that could disprove it.
        tokens = timings.amount("prefill_token_ms")
        tells_floor = ((tokens > 0) & (tokens <= _MOSTLY_FLOOR_TOKENS)).any()
        return fit_curve(timings, TERMS if tells_floor else set(TERMS) - {"prefill_base_ms"})

    @property
    def curve(self) -> StepCurve:
        """The fitted curve, which is refitted every few steps."""
        if self._steps_to_refit <= 0:
            if not all(self._is_predicted(self._by_size[size][-1]) for size in self._changed_sizes):
                self._curve = self.fit()
                self._overruns.extend(map(self._overrun_of, self._latest_prefills))
            self._changed_sizes.clear()
            self._steps_to_refit = _REFIT_STEPS
        return self._curve

    def prompt_cost(self, decodes: int, decode_context: int, draft_tokens: int = 0) -> PromptCost:
        work = StepWork(decodes, decode_context, 0, 0, 0.0, draft_tokens)
        return PromptCost(self.curve, work, self.largest_timed)

    def overrun(self, least_ms: float) -> float:
        """How many times their fitted time the slowest of the latest steps with prompt tokens took.

        Steps under `least_ms` scatter more, and do not count. Nor does one pause among many steps.
        """
        ratios = sorted([ratio for ms, ratio in self._overruns if ms >= least_ms])
        return ratios[-1 - len(ratios) // _ONE_PAUSE_AMONG] if ratios else 1.0

    @property
    def scatter(self) -> float:
        """By what share a prompt step usually differs from the one before, beyond what the curve
        explains. An error that they have in common does not count."""
        changes = [abs(b - a) / (a + b) for (_, a), (_, b) in pairwise(self._overruns) if a + b]
        return 2 * median_low(changes) if len(changes) > _FEW_GROUPS else 0.0

    def draft_price(self, decodes: int, decode_context: int) -> float:
        """The tokens that these decodes usually yield in the time that one more draft takes."""
        curve, drafts = self.curve, round(decodes * self.drafts_per_decode)
        step_ms = curve.step_ms(StepWork(decodes, decode_context, draft_tokens=drafts))
        one_more_each = StepWork(decodes, decode_context, draft_tokens=drafts + decodes)
        if not step_ms:
            return 0.0
        return (curve.step_ms(one_more_each) / step_ms - 1) * self.tokens_per_decode

    def drain_s(self, running_left: list[int], waiting: Backlog, slots: int) -> float:
        """The time until idle at the latest steps' speed, if every request runs to max_tokens."""
        at_once = min(slots, len(running_left) + waiting.requests) or 1
        steps = (sum(running_left) + waiting.tokens_left) / at_once
        steps = max(max(running_left, default=0), steps) / self.tokens_per_decode
        return (steps * self.decode_step_ms + waiting.prompt_tokens * self.prompt_token_ms) / 1000

    def _add(self, group: TimedGroup, profile: bool = False) -> None:
        last = group.steps[-1]  # a group's steps after its first all have prompt tokens
        if last.prefill_tokens:
            self._add_prefills(group, profile)
        else:
            self.decode_step_ms = group.ms
            self._keep(_PROFILE if profile else -size_class(last.tokens), (group,), _DECODE_STEP)

    def _add_prefills(self, group: TimedGroup, profile: bool) -> None:
        steps = tokens = size = 0
        for work in group.steps:
            # A cached prompt's one token is computed as a decode is.
            if work.prefill_tokens > work.prompts:
                steps, tokens, total = steps + 1, tokens + work.prefill_tokens, work.tokens
                size = max(size, _prefill_size_class(total))
                self.timed_sizes.add(size_class(total))
                if work.prefill_context > self.deepest_timed:
                    self.deepest_timed = work.prefill_context
                if work.prefill_tokens > self.largest_timed:
                    self.largest_timed, self._steps_to_refit = work.prefill_tokens, 0
        if not steps:
            return
        ms = max(0.0, group.ms - (len(group.steps) - steps) * self.decode_step_ms)
        self.prefill_step_ms = ms / steps
        weight = 1 if profile or not self.prompt_token_ms else _AVERAGE_WEIGHT
        self.prompt_token_ms += weight * (ms / tokens - self.prompt_token_ms)
        self._latest_prefills.append(group)
        self._overruns.append(overrun := self._overrun_of(group))
        if overrun[1] > _SLOWED and self._has_just_slowed(size):
            self._slow_kept_steps(size + 2)
        self._keep(size, (group,), steps)

    def _keep(self, size: int, groups: Sequence[TimedGroup], steps: float) -> None:
        kept = self._by_size[size]
        # The first steps of a size teach the most.
        self._steps_to_refit -= _REFIT_STEPS if len(kept) < _FEW_GROUPS else steps
        kept.extend(groups)
        self._arrays.pop(size, None)
        self._changed_sizes.add(size)

    def _has_just_slowed(self, size: int) -> bool:
        """Whether the two latest groups ran far over a curve that those before them followed."""
        overruns = self._overruns
        if len(self._by_size.get(size, ())) <= _FEW_GROUPS + 1 or overruns[-2][1] <= _SLOWED:
            return False
        return all(abs(overruns[-3 - back][1] - 1) < _STEADY for back in range(_FEW_GROUPS))

    def _slow_kept_steps(self, largest_size: int) -> None:
        """Scale the kept timings up after a slowdown. At their old times they would make the curve
        seem flat where it is not."""
        factor = min(self._overruns[-1][1], self._overruns[-2][1])
        already_slow = self._latest_prefills[-2]
        for size, kept in self._by_size.items():
            if size <= largest_size:
                for place, group in enumerate(list(kept)):
                    if group is not already_slow:
                        kept[place] = TimedGroup(group.steps, factor * group.ms)
        self._arrays.clear()
        self._steps_to_refit = 0

    def _count_drafts(self, step: StepEvent) -> None:
        if decodes := step.decode_reqs:
            drafts, tokens = step.draft_tokens / decodes, step.decode_tokens / decodes
            self.drafts_per_decode += _DRAFT_WEIGHT * (drafts - self.drafts_per_decode)
            self.tokens_per_decode += _DRAFT_WEIGHT * (tokens - self.tokens_per_decode)

    def _overrun_of(self, group: TimedGroup) -> tuple[float, float]:
        """The group's mean step time, and that over the fitted one."""
        fitted_ms = sum(map(self._curve.step_ms, group.steps))
        return group.ms / len(group.steps), group.ms / fitted_ms if fitted_ms else 1.0

    def _is_predicted(self, group: TimedGroup) -> bool:
        """Whether the curve predicts the group's time exactly, as is usual in a simulation."""
        fitted_ms = sum(map(self._curve.step_ms, group.steps))
        return isclose(fitted_ms, group.ms, rel_tol=_NOTHING_TO_LEARN)


def _prefill_size_class(tokens: int) -> int:
    """The size class of a prefill step. Classes go by half powers of two, so that paced steps do
    not crowd out whole chunks."""
    return size_class(tokens * tokens)


def _without_outliers(timings: Timings) -> Timings:
    """The timings, less prefill steps timed far below every decode step: those are errors."""
    has_prompt = timings.by_group(timings.amount("prefill_token_ms")) > 0
    if has_prompt.all():
        return timings
    too_short = timings.times_ms < _FAR_BELOW * timings.times_ms[~has_prompt].min()
    return timings.only(~too_short) if too_short.any() else timings


def _own_ms(step: StepEvent, overlapped: bool) -> float:
    return step.execute_ms if overlapped and step.execute_ms else step.duration_ms
