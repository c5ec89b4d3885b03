"""Checks every server of a fleet before a switchback touches any."""

from collections.abc import Sequence

from engine_bridge.client.survey import Answering, Leaving, Starting, Unusable
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy, check_live
from engine_bridge.protocol.status import Status
from engine_bridge.support.display import listing
from recipes.results.switchback import Switchback


def servers_to_test(
    plan: Switchback, found: Sequence[Answering | Unusable]
) -> tuple[list[Answering], list[str]]:
    """The servers that take part, and notes on the others. Raises if any is unfit."""
    fit: dict[str, Answering] = {}  # by boot
    refusals: dict[str, StepdeckError] = {}
    notes = []
    for server in found:
        try:
            if isinstance(server, Unusable):
                raise server.error
            check_change(plan, server.status, _own_policy(server))
            if (first := fit.setdefault(server.status.boot_id, server)) is not server:
                raise BadInput(f"it is the same server as {first.name}; name each only once")
        except (Leaving, Starting) as error:
            notes.append(f"{server.name} took no part: {error}")
        except StepdeckError as error:
            refusals[server.name] = error
    for refusal in refusals.values():
        if len(found) == 1:
            raise refusal
        lines = "".join(f"\n  {name}: {why}" for name, why in refusals.items())
        raise type(refusal)(
            f"{len(refusals)} of {len(found)} cannot take part, so no server was switched:{lines}"
        )
    if not (servers := list(fit.values())):
        raise Unavailable(f"no server is serving: {'; '.join(notes)}")
    if not (lacking := [server for server in servers if _lacks_change(plan, server)]):
        return servers, [*notes, "the change is in force already, so any difference is noise"]
    if having := [server.name for server in servers if not _lacks_change(plan, server)]:
        notes.append(f"{listing(having)} had the change already, and so took no part")
    return lacking, notes


def check_change(plan: Switchback, status: Status, found: Policy) -> None:
    status.require_keys(plan.change)
    status.check(changed := found.merged(plan.change))
    check_live(found, changed, allowed=status.capabilities.live_switch)


def _own_policy(server: Answering) -> Policy:
    status = server.status
    return Policy.reported(status.lease.restore if status.lease else status.policy)


def _lacks_change(plan: Switchback, server: Answering) -> bool:
    own = _own_policy(server)
    return bool(own.merged(plan.change).changes_from(own))
