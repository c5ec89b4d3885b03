"""Timed steps for a fit, in groups whose total time is right even where a single step's is not.

Under async scheduling the host launches step n+1 before it collects step n. A step with prompt
tokens can take most of its time to launch, and that time is then booked to the step before it.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from engine_bridge.step.work import TERMS, StepWork

Floats = NDArray[np.float64]

_HEAD_STEPS = 3
_FEWEST_MIDDLE_STEPS, _MOST_MIDDLE_STEPS = 4, 16


class TimedGroup(NamedTuple):
    """Steps in their order, and their time together. A step whose own time is right is a group."""

    steps: tuple[StepWork, ...]
    ms: float


class StepGrouper:
    """Cuts one replica's steps only where no time is booked across the cut: before a step with no
    prompt tokens, or after a pause.

    A long series of prompt steps would be one group, and teach little and late. So its middle is
    cut into pieces, at places with steps of like sizes on either side: a piece then gains at one
    end about what it loses at the other. The two ends of the series are one group.
    """

    def __init__(self) -> None:
        self._ends: list[tuple[StepWork, float]] = []
        self._middle: list[tuple[StepWork, float]] = []
        self._sizes_at_cut = (0, 0)

    def add(self, work: StepWork, ms: float, *, follows: bool) -> TimedGroup | None:
        """Returns the group that the step before this one completed, if any. `follows` says that
        this step was launched while that one ran."""
        done = None
        if not (follows and work.prefill_tokens):
            done = self.flush()
        elif len(self._ends) == _HEAD_STEPS:
            sizes = size_class((self._middle or self._ends)[-1][0].tokens), size_class(work.tokens)
            alike = sizes == self._sizes_at_cut
            if len(self._middle) >= (_FEWEST_MIDDLE_STEPS if alike else _MOST_MIDDLE_STEPS):
                done, self._middle = _group(self._middle), []
            if not self._middle:
                self._sizes_at_cut = sizes
        (self._ends if len(self._ends) < _HEAD_STEPS else self._middle).append((work, ms))
        return done

    def flush(self) -> TimedGroup | None:
        """The open group, when no step follows."""
        timed, self._ends, self._middle = self._ends + self._middle, [], []
        return _group(timed) if timed else None


def size_class(tokens: int) -> int:
    """A step's size class. Each class ends at a power of two, as CUDA graph sizes do."""
    return 1 + (tokens - 1).bit_length()


def _group(timed: list[tuple[StepWork, float]]) -> TimedGroup:
    steps, times = zip(*timed, strict=True)
    return TimedGroup(steps, sum(times))


class Timings(NamedTuple):
    """Groups as arrays. Joining these is much quicker than making them."""

    amounts: Floats  # for each step, how much it has of each of TERMS
    sizes: NDArray[np.intp]  # for each group: its steps, its time, and its say in a fit
    times_ms: Floats
    weights: Floats

    @classmethod
    def of(cls, groups: Sequence[TimedGroup], weight: float = 1.0) -> Self:
        amounts = chain.from_iterable(work.amounts() for group in groups for work in group.steps)
        return cls(
            np.fromiter(amounts, float).reshape(-1, len(TERMS)),
            np.array([len(group.steps) for group in groups], np.intp),
            np.array([max(group.ms, 1e-9) for group in groups]),
            np.full(len(groups), weight),
        )

    @classmethod
    def joined(cls, parts: Iterable["Timings"]) -> Self:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def only(self, groups: NDArray[np.bool_]) -> "Timings":
        amounts = self.amounts[np.repeat(groups, self.sizes)]
        return Timings(amounts, self.sizes[groups], self.times_ms[groups], self.weights[groups])

    @property
    def firsts(self) -> NDArray[np.intp]:
        """The place of each group's first step."""
        return np.cumsum(self.sizes) - self.sizes

    def amount(self, term: str) -> Floats:
        return self.amounts[:, TERMS.index(term)]

    @property
    def tokens(self) -> Floats:
        """Each step's `StepWork.tokens`."""
        prompt_tokens = self.amount("prefill_token_ms")
        return self.amount("decode_ms") + self.amount("draft_token_ms") + prompt_tokens

    def by_group(self, by_step: Floats) -> Floats:
        """The sums over each group's steps."""
        if len(by_step) == len(self.sizes):
            return by_step
        return np.add.reduceat(by_step, self.firsts)
