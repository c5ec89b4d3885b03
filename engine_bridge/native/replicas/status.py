"""The replicas' state as seen from the door, which knows of requests that are still on the wire."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec.structs import replace

from engine_bridge.native.replicas.replica import Replica
from engine_bridge.protocol.status import Fairness, GroupUse, ReplicaStatus


def largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def drain_estimate(replicas: Sequence[Replica]) -> float | None:
    return largest(replica.status.drain_estimate_s for replica in replicas if replica.up)


def replica_status(replica: Replica) -> ReplicaStatus:
    last = replica.status
    if not replica.up:
        return ReplicaStatus(
            replica=replica.index,
            up=False,
            error=replica.error,
            policy_version=replica.policy_version,
            idle=True,
            running=0,
            waiting=0,
            kv_used_blocks=0,
            kv_total_blocks=0,
            kv_groups=[replace(group, used_blocks=0, padding_bytes=0) for group in last.kv_groups],
            fairness=Fairness(),
        )
    waited = last.oldest_wait_s
    return replace(
        last,
        policy_version=replica.policy_version,
        idle=last.idle and not replica.tickets,
        waiting=max(0, len(replica.tickets) - last.running),
        oldest_wait_s=None if waited is None else waited + replica.silent_s,
    )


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
