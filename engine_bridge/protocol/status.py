"""The reply of `GET /status`."""

from collections.abc import Iterable
from typing import Any, Self

from msgspec import Struct, convert, field
from msgspec.structs import replace

from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import StepClass, StepEvent, step_class
from engine_bridge.protocol.options import precision_text
from engine_bridge.protocol.policy import Ceilings, Policy, spell


class GroupUse(Struct, kw_only=True):
    """The blocks that one cache group uses."""

    kind: str
    layers: int
    used_blocks: int
    padding_bytes: int  # lost in those blocks because a larger group sets their size


class Fairness(Struct, kw_only=True):
    """The reply of `GET /prefill_fairness`."""

    prefill_compute_share: float | str | None = None
    effective_prefill_compute_share: float | None = None
    decode_pressure: float | None = None
    prefill_pressure: float | None = None
    local_prefill_backlog_tokens: int = 0


class StepInProgress(Struct, kw_only=True):
    """A step that has begun and not ended. The names are those of its event."""

    replica: int
    started_at: float
    elapsed_ms: float = 0.0
    decode_reqs: int
    prefill_reqs: int
    prefill_tokens: int

    @classmethod
    def of(cls, step: StepEvent) -> Self:
        return convert(step, cls, from_attributes=True)

    @property
    def step_class(self) -> StepClass:
        return step_class(self.prefill_tokens, self.decode_reqs)

    def at(self, now: float) -> Self:
        return replace(self, elapsed_ms=max(0.0, now - self.started_at) * 1000)


class ReplicaStatus(Struct, kw_only=True):
    replica: int
    data_parallel_rank: int | None = None  # in vLLM, whose API server may have only some ranks
    up: bool = True
    error: str | None = None
    policy_version: int = 0  # ahead of the engine's while a switch rolls through the replicas
    idle: bool
    running: int
    waiting: int
    oldest_wait_s: float | None = None
    oldest_wait_priority: int | None = None
    drain_estimate_s: float | None = None  # until idle, if nothing more arrived
    kv_used_blocks: int
    kv_total_blocks: int
    kv_groups: list[GroupUse]
    kv_hybrid: bool = False  # in vLLM, which lists no groups: some layers keep a window or a state
    fairness: Fairness
    step_in_progress: StepInProgress | None = None


class GpuStatus(Struct, kw_only=True):
    name: str
    uuid: str = ""
    memory_used_bytes: int
    memory_total_bytes: int
    utilization: float | None  # 0 to 1
    power_watts: float | None


class Capabilities(Struct, kw_only=True):
    """What an engine can do. The defaults are those of our own."""

    fixed_keys: list[str] = []  # the keys of `why_fixed`, filled in from it
    why_fixed: dict[str, str] = {}  # for each policy key that no switch may change, the cause
    stop_after: bool = True  # a request may carry it
    live_switch: bool = False
    tenant_header: str | None = None  # which alone names a request's tenant, if there is one
    step_time: str = "host"  # or "device": the clock behind `execute_ms`
    outside_cache: bool = False  # it keeps prompts where /reset_prefix_cache does not reach

    def __post_init__(self) -> None:
        self.fixed_keys = list(self.why_fixed)


class Status(Struct, kw_only=True):
    """An engine's state. Counts are totals over the replicas."""

    boot_id: str
    version: str
    started_unix: float  # the wall time at which the events' clock read zero
    time: float  # that clock now
    last_seq: int
    model: str
    device: str
    dtype: str
    kernels: str  # "reference" on the slow path
    simulated: bool
    notices: list[str] = []  # what an operator must know, such as a fall-back
    idle: bool
    running: int
    waiting: int
    held: int = 0  # new requests that wait in the API server until a drain is over
    oldest_wait_s: float | None = None
    oldest_wait_priority: int | None = None
    drain_estimate_s: float | None = None
    step_in_progress: StepInProgress | None = None  # of all replicas', the longest so far
    kv_used_blocks: int
    kv_total_blocks: int
    kv_block_tokens: int
    kv_block_bytes: int | None
    kv_groups: list[GroupUse]
    max_model_len: int
    vocab_size: int
    options: dict[str, Any]  # the engine flags that were given
    ceilings: dict[str, Any]  # a dump of Ceilings
    policy: dict[str, Any]
    default_policy: dict[str, Any] = {}  # what our engine gives the keys that are not set
    policy_version: int
    replicas: list[ReplicaStatus]
    gpus: list[GpuStatus] = []
    lease: Lease | None = None
    hash_key_fingerprint: str | None = None  # equal on servers whose hashes can be compared
    engine: str = "stepdeck"  # or "vllm"
    capabilities: Capabilities = field(default_factory=Capabilities)

    @property
    def runs_on(self) -> str:
        """What computes a step, in words."""
        if self.simulated:
            return self.device
        precision = precision_text(self.dtype, self.options.get("quantize"))
        kernels = self.kernels if self.engine == "vllm" else f"{self.kernels} kernels"
        return f"{self.device}, {precision}, {kernels}"

    @property
    def lasting_policy(self) -> dict[str, Any]:
        """The policy, less what a runner has switched for the time of its run."""
        return self.lease.restore if self.lease else self.policy

    @property
    def versions(self) -> dict[str, str]:
        """What a run keeps of the engine's software."""
        return {"engine": self.version, "kernels": self.kernels, "dtype": self.dtype}

    def require_keys(self, keys: Iterable[str]) -> None:
        """Raise BadInput if the engine is too old to have one of these policy keys."""
        if missing := [key for key in keys if key not in self.policy]:
            raise BadInput(
                f"the engine's stepdeck ({self.version}) has no {', '.join(missing)}; "
                "upgrade the engine"
            )

    def check(self, policy: Policy) -> None:
        """Raise BadInput unless this engine could switch to `policy`."""
        self.require_keys(policy.changes_from(Policy()))
        # A whole policy that is made here would overwrite such a value.
        for key in Policy.unreadable(self.policy):
            raise BadInput(
                f"the engine's stepdeck ({self.version}) has {key}={spell(self.policy[key])}, "
                "which this one does not know; upgrade this stepdeck"
            )
        for key, why in self.capabilities.why_fixed.items():
            if key in Policy.model_fields and getattr(policy, key) != (fixed := self.policy[key]):
                raise BadInput(f"{key} is fixed at {spell(fixed)}: {why}")
        Ceilings.reported(self.ceilings).check(policy, self.engine)
