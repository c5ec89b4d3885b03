"""Speculative decoding: guesses at a request's next tokens, and which of them a step carries."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from engine_bridge.memory.allocator import Allocation, Allocator
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.request import Guess, Request

LONGEST_MATCH = 8

# The chance that a guessed token is right, by the length of the match before it, until measured.
_PRIOR_ACCEPTANCE = (0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9)
_FIRST_WEIGHT, _REMEMBERED = 8, 128  # in guessed tokens
_LEAST_CHANCE = 0.005  # for a draft that seems to cost nothing


class Lookup:
    """The n-gram proposer. It finds the latest earlier occurrence of a request's last tokens (up to
    LONGEST_MATCH of them), and proposes the tokens that followed there."""

    def __init__(self, request: Request) -> None:
        self._tokens = request.tokens
        self._text = ""  # a character for each token, since `rfind` is quicker than any index

    def __call__(self, count: int) -> Guess | None:
        tokens = self._tokens
        text = self._text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        # A longer match cannot lie after a shorter one, so these searches make one pass in all.
        matched, end = 0, len(text) - 1
        while matched < LONGEST_MATCH and (at := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = at + matched
        if not matched:
            return None
        return Guess(len(tokens), list(islice(cycle(tokens[end : end + count]), count)), matched)


class Drafter:
    """Gives a decode the drafts whose chance of being kept is worth their time.

    Every guess is checked against the tokens that follow, whether or not a step carried it. So the
    chances stay up to date at no cost while drafting has backed off.
    """

    def __init__(self, most: int, costs: MeasuredCosts, allocator: Allocator) -> None:
        self.most = most
        self._costs = costs
        self._allocator = allocator
        self._acceptance_by_match = list(_PRIOR_ACCEPTANCE)
        self._weights = [_FIRST_WEIGHT] * len(_PRIOR_ACCEPTANCE)

    def add_drafts(self, step: ScheduledStep, running: Mapping[Request, Allocation]) -> None:
        """Add drafts to the step's decodes. Call once those have their pages, before prefills."""
        allocator = self._allocator
        price = self._costs.draft_price(step.decodes, step.decode_context_tokens)
        for span in step.spans:
            request, after = span.request, span.start + 1
            drafts = self._drafts_worth_verifying(request, after, max(price, _LEAST_CHANCE))
            if (end := after + len(drafts)) > request.paged:
                # Drafts take only spare blocks, so they never cause a preemption.
                if allocator.shortfall([(running[request], end)]) <= allocator.available:
                    allocator.grow(running[request], end)
                else:
                    drafts = drafts[: request.paged - after]
            if drafts:
                span.drafts, span.count = drafts, 1 + len(drafts)
                step.draft_reqs += 1
                step.draft_tokens += len(drafts)

    def settle(self, step: ScheduledStep, running: Mapping[Request, Allocation]) -> None:
        """Once the step's tokens are delivered, cut its spans and their pages to what was kept."""
        for span in step.spans[: step.decodes]:
            if span.drafts and (allocation := running.get(request := span.request)):
                request.computed = len(request.tokens) - 1
                span.count = request.computed - span.start
                self._allocator.shrink(allocation, request.computed)

    def _drafts_worth_verifying(
        self, request: Request, position: int, price: float
    ) -> Sequence[int]:
        """Drafts from `position` on, as far as each one's chance is above `price`."""
        if request.guess:
            self._score(request.guess, request.tokens)
        # Under async scheduling, that token is guessed too.
        in_flight = position - len(request.tokens)
        count = min(self.most, request.limit - 1 - position)
        assert request.guesser
        guess = request.guess = request.guesser(in_flight + count) if count else None
        if not guess:
            return ()
        chance, worthy = 1.0, 0
        for matched in range(guess.matched, guess.matched + len(guess.tokens)):
            chance *= self._acceptance_by_match[min(matched, LONGEST_MATCH)]
            if chance <= price:
                break
            worthy += 1
        return guess.tokens[in_flight:worthy]

    def _score(self, guess: Guess, tokens: list[int]) -> None:
        """Update the acceptance rates, by comparing a guess with the tokens that followed."""
        matched = guess.matched
        for guessed, drawn in zip(guess.tokens, tokens[guess.position :], strict=False):
            weight = self._weights[matched] = min(self._weights[matched] + 1, _REMEMBERED)
            self._acceptance_by_match[matched] += (
                (guessed == drawn) - self._acceptance_by_match[matched]
            ) / weight
            if guessed != drawn:
                return
            matched = min(matched + 1, LONGEST_MATCH)
