"""The interface between the step loop and whatever computes a step."""

from dataclasses import dataclass
from typing import Protocol

from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import Plan, StepResult


class StepOutOfMemory(Exception):
    """A step could not get its working memory. The executor can still run later ones."""


@dataclass(frozen=True, kw_only=True)
class ExecutorInfo:
    model: str
    device: str
    dtype: str
    kernels: str
    simulated: bool = False
    vocab_size: int
    eos_tokens: frozenset[int]
    max_model_len: int
    max_chunk: int  # a step carries at most max_chunk + max_seats tokens
    max_seats: int
    layout: CacheLayout
    blocks: int  # usable blocks, numbered from 1; the pool also holds NULL_BLOCK
    notices: tuple[str, ...] = ()


class Executor(Protocol):
    """Runs plans in order. At most two are submitted and not yet collected."""

    @property
    def info(self) -> ExecutorInfo: ...

    def submit(self, plan: Plan) -> None:
        """Start a step. Lanes change afterwards, so take all that is needed before returning.

        If this raises, the step is not in flight.
        """

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight. If this raises, that step is over."""
