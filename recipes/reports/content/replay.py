"""A replay's own table: each arm's deployment and hit rate."""

from collections.abc import Iterator

from engine_bridge.support.display import percent
from recipes.reports.document import Column, Section, Table
from recipes.results.replay import ReplaySummary


def replay_sections(replay: ReplaySummary | None) -> Iterator[Section]:
    if replay is None or len(replay.arms) < 2:
        return
    deployments = {(arm.replicas, arm.kv_tokens, arm.routing) for arm in replay.arms}
    if len(deployments) > 1 or any(arm.hit_rate for arm in replay.arms):
        yield Section("Deployment and prefix cache", [_deployments(replay)])


def _deployments(replay: ReplaySummary) -> Table:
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
