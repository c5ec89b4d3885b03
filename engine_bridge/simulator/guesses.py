"""Simulated tokens, and guesses at them that are right as often as the cost model says."""

from random import Random

from engine_bridge.scheduling.drafts import LONGEST_MATCH
from engine_bridge.simulator.cost import CostModel
from engine_bridge.step.request import Guess, Request

VOCAB_SIZE = 32_000


def token_at(request: Request, position: int) -> int:
    return (request.tokens[0] + position - 1) % VOCAB_SIZE


class ChanceGuesser:
    def __init__(self, cost: CostModel, request: Request) -> None:
        self._share, self._acceptance = cost.draft_share, cost.draft_acceptance or 0.0
        self._request = request
        self._draw = Random(hash(tuple(request.tokens))).random

    def __call__(self, count: int) -> Guess | None:
        request, draw, first = self._request, self._draw, len(self._request.tokens)
        if draw() >= self._share:
            return None
        tokens = [
            token_at(request, position + (draw() >= self._acceptance))
            for position in range(first, first + count)
        ]
        return Guess(first, tokens, LONGEST_MATCH)
