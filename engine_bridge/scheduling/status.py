"""A scheduler's state, as `/status` reports it."""

from engine_bridge.protocol.status import GroupUse, ReplicaStatus
from engine_bridge.scheduling.pacing.costs import Backlog
from engine_bridge.scheduling.scheduler import Scheduler


def replica_status(scheduler: Scheduler, replica: int, idle: bool, now: float) -> ReplicaStatus:
    allocator, waiting = scheduler.allocator, scheduler.waiting
    layout, used = allocator.layout, allocator.used_by_group()
    backlog = waiting.prompt_tokens
    backlog += sum(request.prompt_left for request in scheduler.prefilling)
    oldest = waiting.longest_waiting(scheduler.prefilling)
    return ReplicaStatus(
        replica=replica,
        idle=idle,
        running=len(scheduler.running),
        waiting=len(waiting),
        oldest_wait_s=now - oldest.arrived_at if oldest else None,
        oldest_wait_priority=oldest.priority if oldest else None,
        drain_estimate_s=scheduler.costs.drain_s(
            [request.tokens_left for request in scheduler.running],
            Backlog(len(waiting), waiting.tokens_left, backlog),
            scheduler.policy.max_num_seqs,
        ),
        kv_used_blocks=sum(used),
        kv_total_blocks=allocator.pool.total,
        kv_groups=[
            GroupUse(
                kind=group.kind,
                layers=len(group.layers),
                used_blocks=blocks,
                padding_bytes=blocks * layout.padding_bytes(group),
            )
            for group, blocks in zip(layout.groups, used, strict=True)
        ],
        fairness=scheduler.pacer.fairness(backlog),
    )
