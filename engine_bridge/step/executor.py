"""The interface between the step loop and whatever computes a step."""

from dataclasses import dataclass, field
from typing import Protocol

from engine_bridge.protocol.options import Quantization
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.guide import Masks
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import Plan, StepResult
from engine_bridge.step.request import DraftProposer, Request


class StepOutOfMemory(Exception):
    """A step could not get its working memory. The executor can still run later ones."""


@dataclass(frozen=True, kw_only=True)
class ExecutorInfo:
    model: str
    device: str
    dtype: str
    kernels: str
    quantize: Quantization | None = None
    simulated: bool = False
    vocab_size: int
    eos_tokens: frozenset[int]
    max_model_len: int
    max_chunk: int
    max_seats: int
    draft_tokens: int = 0  # the most that a decode carries
    chunk_block_tokens: int = 0  # if set, chunks end with blocks of this size, as vLLM's do
    layout: CacheLayout
    blocks: int  # usable blocks, numbered from 1; the pool also holds NULL_BLOCK
    notices: tuple[str, ...] = ()
    defaults: Policy = field(default_factory=Policy)  # for the policy's keys that are not set


class Executor(Protocol):
    """An executor runs plans in order: `forward`, `sample`, then `collect`. Only `collect` waits.

    At most two steps are started and not yet collected. If a call raises, its step is over.
    """

    @property
    def info(self) -> ExecutorInfo: ...

    def guesser(self, request: Request) -> DraftProposer:
        """Where a request's drafts come from. Called only with speculative decoding on."""

    def forward(self, plan: Plan) -> None:
        """Start a step's forward pass. Requests change afterwards, so copy what is needed."""

    def sample(self, masks: Masks | None = None) -> None:
        """Start drawing the newest step's tokens. The step before may be collected first."""

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight."""
