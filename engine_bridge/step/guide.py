"""Structured output as a step sees it: bitmasks of the tokens that a grammar allows next."""

from collections.abc import Mapping, Sequence
from typing import Protocol

# An allowed-token bitmask: bit `id % 8` of byte `id // 8` is set if the grammar allows token `id`.
# It is padded to whole 32-bit words.
Mask = bytes

# Allowed-token masks, by span index. A span has one mask for its next token and, under speculative
# decoding, one more after each draft token that the grammar allows. Positions past the last mask
# are sampled without one: they follow a draft that must be rejected, or the end of the reply.
Masks = Mapping[int, Sequence[Mask]]


# The longest that a step waits for all of its masks together.
MASK_WAIT_S = 0.1


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class GrammarFailed(Exception):
    """A request's grammar cannot be compiled or followed. The message may quote the grammar."""


class Guide(Protocol):
    """One request's grammar matcher: it follows the output, and says which tokens may come next."""

    @property
    def end_tokens(self) -> frozenset[int]:
        """The EOS tokens, which end the reply once it matches the grammar."""

    def ask(self, tokens: list[int], drafts: Sequence[int]) -> None:
        """Ask for one span's masks: for the token after `tokens` (the prompt and the output so
        far), and after each of `drafts`, up to the first draft that is forbidden or EOS."""

    def wait(self, deadline: float) -> bool:
        """Whether the masks, or their failure, came by that time on `perf_counter`."""

    def masks(self) -> list[Mask]:
        """The masks that came. Raises GrammarFailed."""

    def close(self) -> None:
        """The request has ended."""
