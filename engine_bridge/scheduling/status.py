"""A scheduler's state, as `/status` reports it."""

from engine_bridge.protocol.status import GroupUse, ReplicaStatus
from engine_bridge.scheduling.scheduler import Scheduler


def replica_status(scheduler: Scheduler, replica: int, idle: bool, now: float) -> ReplicaStatus:
    allocator, waiting = scheduler.allocator, scheduler.waiting
    layout, used = allocator.layout, allocator.used_by_group()
    backlog = waiting.prompt_tokens
    backlog += sum(request.prefill_end - request.computed for request in scheduler.prefilling)
    oldest = waiting.oldest_arrival
    return ReplicaStatus(
        replica=replica,
        idle=idle,
        running=len(scheduler.running),
        waiting=len(waiting),
        oldest_wait_s=None if oldest is None else now - oldest,
        drain_estimate_s=_drain_ms(scheduler, backlog) / 1000,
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


def _drain_ms(scheduler: Scheduler, backlog: int) -> float:
    """The time until idle, at the latest steps' speed, if every request runs to its max_tokens."""
    left = [request.tokens_left for request in scheduler.running]
    waiting, costs = scheduler.waiting, scheduler.costs
    at_once = min(scheduler.policy.max_num_seqs, len(left) + len(waiting)) or 1
    steps = max(max(left, default=0), (sum(left) + waiting.tokens_left) / at_once)
    return steps * costs.decode_step_ms + backlog * costs.prompt_token_ms
