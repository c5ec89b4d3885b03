"""The replicas' state as the API server sees it, which includes requests still on the wire."""

from collections.abc import Sequence

from msgspec.structs import replace

from engine_bridge.control.totals import largest
from engine_bridge.native.replicas.replica import Replica
from engine_bridge.protocol.status import Fairness, ReplicaStatus


def drain_estimate(replicas: Sequence[Replica]) -> float | None:
    return largest(replica.status.drain_estimate_s for replica in replicas if replica.up)


def status_at_api_server(replica: Replica) -> ReplicaStatus:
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
        idle=last.idle and not replica.streams,
        waiting=max(0, len(replica.streams) - last.running),
        oldest_wait_s=None if waited is None else waited + replica.silent_s,
        step_in_progress=replica.step_in_progress,
    )
