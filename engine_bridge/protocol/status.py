"""The reply of `GET /status`."""

from typing import Any

from msgspec import Struct

from engine_bridge.protocol.control import Lease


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


class ReplicaStatus(Struct, kw_only=True):
    replica: int
    up: bool = True
    error: str | None = None
    policy_version: int = 0  # ahead of the engine's while a switch rolls through the replicas
    idle: bool
    running: int
    waiting: int
    oldest_wait_s: float | None = None
    drain_estimate_s: float | None = None  # until idle, if nothing more arrived
    kv_used_blocks: int
    kv_total_blocks: int
    kv_groups: list[GroupUse]
    fairness: Fairness


class GpuStatus(Struct, kw_only=True):
    name: str
    uuid: str = ""
    memory_used_bytes: int
    memory_total_bytes: int
    utilization: float | None  # 0 to 1
    power_watts: float | None


class Status(Struct, kw_only=True):
    """Counts are totals over the replicas."""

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
    held: int = 0  # new requests that wait at the edge until a drain is over
    oldest_wait_s: float | None = None
    drain_estimate_s: float | None = None
    kv_used_blocks: int
    kv_total_blocks: int
    kv_block_tokens: int
    kv_block_bytes: int
    kv_groups: list[GroupUse]
    max_model_len: int
    vocab_size: int
    options: dict[str, Any]  # the engine flags that were given
    ceilings: dict[str, Any]  # a dump of Ceilings
    policy: dict[str, Any]
    policy_version: int
    replicas: list[ReplicaStatus]
    gpus: list[GpuStatus] = []
    lease: Lease | None = None
