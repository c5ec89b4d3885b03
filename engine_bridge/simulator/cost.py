"""The simulator's cost model."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.gpus import GPUS, is_gpu
from engine_bridge.protocol.options import Target
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.validation import Integer, Number, Strict
from engine_bridge.step.curve import Points, SeenRange, StepCurve
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.work import StepWork
from engine_bridge.support.files import read_json

_BUNDLED = Path(__file__).with_name("costs")
_SHORTEST_STEP_MS = 1e-6  # a clock that has run for a day can still count this

Term = Annotated[Number, Field(ge=0, le=86_400_000)]  # milliseconds, up to a day
Count = Annotated[Integer, Field(ge=0)]


class Seen(Strict):
    """The most of each amount in any step that the costs were fitted to."""

    prefill_tokens: Count
    decodes: Count
    decode_context: Count
    prefill_context: Count


class GpuEstimate(Strict):
    """The GPU and model of an estimated cost model, and how an engine would divide that memory."""

    gpu: str
    model: str
    target: Target = "stepdeck"
    tensor_parallel_size: Integer = Field(1, ge=1)
    """The cards of one replica. `layout` and `blocks` are those of each."""
    vllm_flags: tuple[str, ...] = ()
    """What `vllm serve` needs to run the model as it was estimated."""
    error: Number | None
    """The largest known error in speed. None for a set-up that was never checked."""
    layout: CacheLayout
    blocks: Integer = Field(ge=1)
    max_chunk: Integer = Field(ge=1)
    max_seats: Integer = Field(ge=1)
    notices: tuple[str, ...]
    defaults: Policy = Field(default_factory=Policy)
    """For the policy's keys that are not set."""

    @property
    def device(self) -> str:
        cards = f"{self.tensor_parallel_size} x " if self.tensor_parallel_size > 1 else ""
        engine = "vLLM " if self.target == "vllm" else ""
        error = f"±{self.error:.0%}" if self.error else "unchecked"
        return f"{cards}{self.gpu} ({engine}estimate, {error})"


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
    tokens_ms: tuple[tuple[Count, Term], ...] = ()
    """Points of a curve in all of the step's tokens. After the last, it keeps its slope."""
    launch_ms: tuple[tuple[Count, Term], ...] = ()
    """The host's time to launch a step with prompt tokens that has more than that many tokens."""
    launch_decode_ms: Term = 0
    """More of it, for each decode."""
    draft_token_ms: Term = 0
    """Each draft, kept or not."""
    draft_acceptance: Number | None = Field(None, ge=0, le=1)
    """The chance that a draft is kept, if those before it were."""
    draft_share: Number = Field(1, ge=0, le=1)
    """The share of decodes for which drafts are found."""
    gap_ms: Term = 0
    """The host's time before each step, which async scheduling hides."""
    gap_context_ms: Term = 0
    """More of it, for each token of each decode's context."""
    transit_ms: Term = 0
    """A request's way from its client and back, in virtual time. Real HTTP has its own."""
    transit_stream_ms: Term = 0
    """More of it, for each other open request: the API server sends a step's tokens in turn."""
    intake_ms: Term = 0
    """Likewise its way from the API server's door to the scheduler."""
    intake_token_ms: Term = 0
    """More of it, for each prompt token."""
    noise: Number = Field(0, ge=0, le=1)
    """The standard deviation of the logarithm of one factor on all times, drawn for each trial."""
    kv_tokens: Integer = Field(2**22, ge=16)
    max_model_len: Integer = Field(131_072, ge=2)
    chunk_block_tokens: Count = 0
    """vLLM ends a hybrid model's chunks where a block of this many tokens ends."""
    seen: Seen | None = None
    estimate: GpuEstimate | None = None
    """Its pool stands in for `kv_tokens`."""

    @field_validator("tokens_ms", "launch_ms")
    @classmethod
    def _points_rise(cls, points: Points) -> Points:
        for (left, low), (right, high) in pairwise(points):
            if right <= left or high < low:
                raise ValueError(
                    f"[{right}, {high:g}] comes after [{left}, {low:g}], but each point needs "
                    "more tokens than the one before, and no less time"
                )
        return points

    @model_validator(mode="after")
    def _time_passes(self) -> Self:
        smallest = StepWork(1, 0), StepWork(0, 0, 1, 1)
        if min(map(self.curve().step_ms, smallest)) < _SHORTEST_STEP_MS:
            raise ValueError(
                f"every step must take some time; give base_ms {_SHORTEST_STEP_MS:f} or more"
            )
        return self

    def curve(self) -> StepCurve:
        keys = {key: getattr(self, key) for key in StepCurve.__struct_fields__}
        keys["seen"] = SeenRange(**dict(self.seen)) if self.seen else None
        return StepCurve(**keys)

    def step_ms(self, work: StepWork) -> float:
        """One step's time. For many steps, call `curve` once and ask that."""
        return self.curve().step_ms(work)

    def slowed(self, factor: float) -> Self:
        """A copy with every time multiplied by `factor`."""

        def scaled(time: float | Points) -> float | Points:
            if isinstance(time, tuple):
                return tuple((tokens, ms * factor) for tokens, ms in time)
            return time * factor

        times = {name: scaled(value) for name, value in self if name.endswith("_ms")}
        return self.model_copy(update=times)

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
