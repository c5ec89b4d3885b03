"""A replay's own tables: each arm's deployment and hit rate, and the tenants apart."""

from collections.abc import Iterator

from engine_bridge.support.display import counted, milliseconds, percent
from recipes.reports.document import Block, Column, Phrase, Section, Table
from recipes.results.replay import Replay

_TENANTS_SHOWN = 8


def replay_sections(replay: Replay | None) -> Iterator[Section]:
    if replay is None or len(replay.arms) < 2:
        return
    deployments = {(arm.replicas, arm.kv_tokens, arm.routing) for arm in replay.arms}
    if len(deployments) > 1 or any(arm.hit_rate for arm in replay.arms):
        yield Section("Deployment and prefix cache", [_deployments(replay)])
    if len(replay.arms[0].tenants) > 1:
        yield Section("Tenants, from current to the change", _tenants(replay))


def _deployments(replay: Replay) -> Table:
    titles = "replicas", "KV tokens each", "routing", "hit rate"
    return Table(
        [Column("", numeric=False), *map(Column, titles)],
        [
            [
                arm.arm,
                f"{arm.replicas:,}",
                f"{arm.kv_tokens:,}",
                arm.routing or "as recorded",
                percent(arm.hit_rate),
            ]
            for arm in replay.arms
        ],
    )


def _tenants(replay: Replay) -> list[Block]:
    before, after = (arm.tenants for arm in replay.arms)
    rows: list[list[str | Phrase]] = [
        [
            old.user or "(no user)",
            f"{old.requests:,}",
            f"{milliseconds(old.ttft_p50_ms)} → {milliseconds(new.ttft_p50_ms)}",
            f"{milliseconds(old.ttft_p99_ms)} → {milliseconds(new.ttft_p99_ms)}",
            f"{percent(old.hit_rate)} → {percent(new.hit_rate)}",
        ]
        for old, new in zip(before[:_TENANTS_SHOWN], after, strict=False)
    ]
    columns = [Column("tenant", numeric=False), *map(Column, ("requests", "TTFT p50", "TTFT p99"))]
    blocks: list[Block] = [Table([*columns, Column("hit rate", spare=True)], rows)]
    if rest := len(before) - len(rows):
        blocks.append(Phrase(f"--json has {counted(rest, 'smaller tenant')} more.", "dim"))
    return blocks
