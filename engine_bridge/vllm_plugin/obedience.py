"""Watches that vLLM's steps obey the policy, since the proof at start cannot try every load."""

from collections import Counter
from typing import NamedTuple

from engine_bridge.vllm_plugin.stock import ORDER_KEYS, PACING_KEYS

# A single step may pass a limit for good cause, as when a decode's tokens go unused.
_MOST_STRIKES = 8


class Lever(NamedTuple):
    """One way in which the plug-in steers vLLM."""

    keys: tuple[str, ...]  # the policy keys that rest on it
    failure: str


BUDGET = Lever(("chunk", *PACING_KEYS), "steps carried more prompt tokens than their budget")
BATCH_SLOTS = Lever(("max_num_seqs",), "more requests ran than max_num_seqs allows")
ORDER = Lever(ORDER_KEYS, "prompts ran out of the order that was set")


class PolicyViolation(Exception):
    def __init__(self, lever: Lever) -> None:
        super().__init__(f"vLLM does not obey the policy: {lever.failure}")
        self.keys = lever.keys


class ComplianceMonitor:
    def __init__(self) -> None:
        self._strikes: Counter[Lever] = Counter()

    def judge(self, lever: Lever, *, broken: bool, reached: bool) -> None:
        """Add a strike for a step that broke a limit, and remove one for a step that stopped at it.
        A step under the limit shows nothing. Raises PolicyViolation at _MOST_STRIKES."""
        if broken:
            self._strikes[lever] += 1
            if self._strikes[lever] >= _MOST_STRIKES:
                raise PolicyViolation(lever)
        elif reached and self._strikes and self._strikes[lever]:
            self._strikes[lever] -= 1
