"""A server's fingerprint (model, device, flags), so that a run never mixes trials of two."""

from collections.abc import Iterable
from typing import Any

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import spell
from engine_bridge.protocol.status import Status

Traits = dict[str, Any]

_POOL = "KV pool tokens"
_POOL_SLACK = 0.05  # a default pool goes by the memory that was free at the start
_IGNORED_FLAGS = {"vllm", "max_chunk", "max_seats"}  # where the program lies, and what may be asked


def engine_traits(status: Status) -> Traits:
    flags = EngineOptions().model_dump(mode="json") | status.options
    return {name: value for name, value in flags.items() if name not in _IGNORED_FLAGS} | {
        "engine": status.engine,
        "version": status.version,
        "model": status.model,
        "device": status.device,
        "dtype": status.dtype,
        "kernels": status.kernels,
        "max_model_len": status.max_model_len,
        "replicas": len(status.replicas),
        _POOL: status.kv_total_blocks * status.kv_block_tokens,
    }


def pool_tokens(blocks: int, block_tokens: int, group_kinds: Iterable[str]) -> int:
    """The tokens of context that a pool holds: each takes room in every full-attention group."""
    return blocks // max(1, sum(kind == "full" for kind in group_kinds)) * block_tokens


def replica_pool_tokens(status: Status) -> int:
    blocks = status.kv_total_blocks // max(1, len(status.replicas))
    return pool_tokens(blocks, status.kv_block_tokens, (group.kind for group in status.kv_groups))


def changed_traits(then: Traits, now: Traits) -> str:
    """Each difference in words; empty if there is none."""
    if then.get("engine") != now.get("engine"):
        return f"engine was {then.get('engine')} and is {now.get('engine')}"
    return "; ".join(
        f"{name} was {_shown(was)} and is {_shown(now[name])}"
        for name, was in then.items()
        if now.get(name, was) != was
        and not (name == _POOL and abs(now[name] - was) <= _POOL_SLACK * was)
    )


def _shown(value: object) -> str:
    return "not set" if value is None else spell(value)
