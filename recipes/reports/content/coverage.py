"""Which of a fleet's servers a report's figures cover."""

from collections.abc import Iterable, Iterator, Sequence

from engine_bridge.protocol.boot import Boot
from engine_bridge.support.display import date_and_time, listing
from recipes.reports.document import Phrase
from recipes.stored import StoredRun
from storage.inspect.switches import PolicySwitch

_NAMED = 4


def some_names(servers: Sequence[str]) -> str:
    if len(servers) > _NAMED + 1:
        return listing([*servers[:_NAMED], f"{len(servers) - _NAMED:,} more"])
    return listing(list(servers))


def scraped_servers(boots: Iterable[Boot]) -> list[str]:
    """The servers that gave only /metrics, beside others that gave steps."""
    boots = list(boots)
    scraped = sorted({boot.server for boot in boots if boot.is_scraped})
    return [] if all(boot.is_scraped for boot in boots) else scraped


def without_steps(servers: Sequence[str]) -> str:
    return (
        f"These figures leave out {some_names(servers)}, which gave only /metrics; "
        "`stepdeck servers` has what is known of each."
    )


def left_out(*runs: StoredRun) -> Iterator[Phrase]:
    if servers := scraped_servers(boot for run in runs for boot in run.boots.values()):
        yield Phrase(without_steps(servers), "warn")


def when_and_where(run: StoredRun, rollout: Sequence[PolicySwitch]) -> str:
    """Such as `2026-01-31 14:00:00 to 14:00:20, on a and b`."""
    start, end = (date_and_time(switch.unix_time) for switch in (rollout[0], rollout[-1]))
    when = start if start == end else f"{start} to {end.removeprefix(start.split()[0]).strip()}"
    if not run.is_fleet:
        return when
    return f"{when}, on {some_names(sorted({switch.server for switch in rollout}))}"
