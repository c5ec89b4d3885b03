"""Adds the replicas' status figures up to one engine's."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec.structs import replace

from engine_bridge.protocol.status import Fairness, GroupUse, ReplicaStatus, StepInProgress


def largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def oldest_wait_priority(replicas: Sequence[ReplicaStatus]) -> int | None:
    oldest = max(replicas, key=lambda replica: replica.oldest_wait_s or 0, default=None)
    return oldest.oldest_wait_priority if oldest else None


def longest_step(replicas: Sequence[ReplicaStatus]) -> StepInProgress | None:
    steps = filter(None, (replica.step_in_progress for replica in replicas))
    return max(steps, key=lambda step: step.elapsed_ms, default=None)


def total_groups(replicas: Sequence[ReplicaStatus]) -> list[GroupUse]:
    return [
        replace(
            alike[0],
            used_blocks=sum(group.used_blocks for group in alike),
            padding_bytes=sum(group.padding_bytes for group in alike),
        )
        for alike in zip(*(replica.kv_groups for replica in replicas), strict=False)
    ]


def total_fairness(replicas: Sequence[ReplicaStatus], setting: float | str | None) -> Fairness:
    """The mean share, the highest pressures and the whole backlog."""
    each = [replica.fairness for replica in replicas]
    shares = [share for one in each if (share := one.effective_prefill_compute_share) is not None]
    return Fairness(
        prefill_compute_share=setting,
        effective_prefill_compute_share=fmean(shares) if shares else None,
        decode_pressure=largest(one.decode_pressure for one in each),
        prefill_pressure=largest(one.prefill_pressure for one in each),
        local_prefill_backlog_tokens=sum(one.local_prefill_backlog_tokens for one in each),
    )
