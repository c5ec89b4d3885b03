"""Structured output as a step sees it: the tokens that each draw may give."""

from collections.abc import Mapping, Sequence
from typing import Protocol

# A bit for each token, lowest first, set if the token is allowed. It fills whole 32-bit words.
Mask = bytes
# By a span's place in its plan, the masks of its first draws. No later draw of it can be kept.
Masks = Mapping[int, Sequence[Mask]]


class GrammarFailed(Exception):
    """A request's grammar cannot be compiled or followed. Other requests are not affected."""


class Guide(Protocol):
    """Follows one request's output through its grammar."""

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a reply that matches."""

    def masks(self, tokens: list[int], drafts: Sequence[int]) -> list[Mask]:
        """For the draw after the request's `tokens`, and after each draft until one is barred."""
