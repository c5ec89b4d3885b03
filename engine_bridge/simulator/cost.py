"""The simulator's cost model."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.gpus import GPUS, is_gpu
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.validation import Integer, Number, Strict
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.work import StepWork
from engine_bridge.support.files import read_json

_BUNDLED = Path(__file__).with_name("costs")
_SHORTEST_STEP_MS = 1e-6  # a clock that has run for a day can still count this

Term = Annotated[Number, Field(ge=0, le=86_400_000)]  # milliseconds, up to a day


class GpuEstimate(Strict):
    """Whom an estimated cost model stands for, and how that engine would divide its memory."""

    gpu: str
    model: str
    error: Number | None
    """The largest known error in speed. None for a card or a size that was never checked."""
    layout: CacheLayout
    blocks: Integer = Field(ge=1)
    max_chunk: Integer = Field(ge=1)
    max_seats: Integer = Field(ge=1)
    notices: tuple[str, ...]
    defaults: Policy = Field(default_factory=Policy)
    """For the policy's keys that are not set."""

    @property
    def device(self) -> str:
        return f"{self.gpu} (estimate, {f'±{self.error:.0%}' if self.error else 'unchecked'})"


class CostModel(Strict):
    base_ms: Term
    """Every step."""
    decode_ms: Term
    """Each decode."""
    prefill_base_ms: Term
    """A step that has prompt tokens."""
    prefill_token_ms: Term
    """Each prompt token."""
    decode_context_ms: Term = 0
    """Each token of each decode's context."""
    prefill_context_ms: Term = 0
    """Each prompt token, for each token before it: tokens * (start + tokens / 2) in a chunk."""
    window_tokens: Integer = Field(0, ge=0)
    decode_window_ms: Term = 0
    prefill_window_ms: Term = 0
    """As the two context terms, for layers that see only the last `window_tokens`."""
    decode_knee: Integer = Field(0, ge=0)
    decode_knee_ms: Term = 0
    """Each decode beyond the first `decode_knee`: a large batch is bound by arithmetic."""
    draft_token_ms: Term = 0
    """Each draft, kept or not."""
    draft_acceptance: Number | None = Field(None, ge=0, le=1)
    """The chance that a draft is kept, if those before it were."""
    draft_share: Number = Field(1, ge=0, le=1)
    """The share of decodes for which drafts are found."""
    gap_ms: Term = 0
    """The host's time before each step, which overlap hides."""
    gap_context_ms: Term = 0
    """More of it, for each token of each decode's context."""
    transit_ms: Term = 0
    """A request's way from its client and back, in virtual time. Real HTTP has its own."""
    noise: Number = Field(0, ge=0, le=1)
    """The standard deviation of the logarithm of one factor on all times, drawn for each trial."""
    kv_tokens: Integer = Field(2**22, ge=16)
    max_model_len: Integer = Field(131_072, ge=2)
    estimate: GpuEstimate | None = None
    """Its pool stands in for `kv_tokens`."""

    @model_validator(mode="after")
    def _time_passes(self) -> Self:
        decode = self.base_ms + self.decode_ms
        prefill = self.base_ms + self.prefill_base_ms + self.prefill_token_ms
        if min(decode, prefill) < _SHORTEST_STEP_MS:
            raise ValueError(
                f"every step must take some time; give base_ms {_SHORTEST_STEP_MS:f} or more"
            )
        return self

    def step_ms(self, work: StepWork) -> float:
        time = self.base_ms + self.decode_ms * work.decodes
        time += self.decode_context_ms * work.decode_context
        if work.draft_tokens:
            time += self.draft_token_ms * work.draft_tokens
        if work.decodes > self.decode_knee:
            time += self.decode_knee_ms * (work.decodes - self.decode_knee)
        if work.prefill_tokens:
            time += self.prefill_base_ms + self.prefill_token_ms * work.prefill_tokens
            time += self.prefill_context_ms * work.prefill_context
        if window := self.window_tokens:  # as if all of the step's contexts were alike
            time += self.decode_window_ms * min(work.decode_context, window * work.decodes)
            time += self.prefill_window_ms * min(work.prefill_context, window * work.prefill_tokens)
        return time

    def host_ms(self, work: StepWork) -> float:
        return self.gap_ms + self.gap_context_ms * work.decode_context


def bundled_costs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUNDLED.glob("*.json"))}


def load_cost(name_or_path: str | Path) -> CostModel:
    """A JSON file, or else a bundled name."""
    path = Path(name_or_path).expanduser()
    if is_gpu(name_or_path) and not path.is_file():
        raise BadInput(f"{name_or_path} is a GPU: give --simulate {name_or_path} --model MODEL")
    if not path.exists():
        bundled = bundled_costs()
        if (name := str(name_or_path).lower()) not in bundled:
            cause = unknown("cost model", str(name_or_path), [*bundled, *GPUS])
            raise BadInput(f"{cause} (and no file has that name)")
        path = bundled[name]
    return CostModel.parse(read_json(path), str(path))
