"""The change that a replay tries, and whether a recording can answer for it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from pydantic import Field

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import SHARE_KEYS, Policy, parse_assignments, spell_assignments
from engine_bridge.protocol.validation import Integer, Strict
from engine_bridge.scheduling.routing import Routing
from recipes.kinds.tuning.recorded import Recorded
from recipes.stored import StoredRun
from storage.inspect.prefixes import hash_key_groups

_INSTEAD = "test it with a recipe on an idle engine: `stepdeck ab` without --replay"
_MOST_REPLICAS = 1024


class Deployment(Strict):
    """What a replay can change besides the policy. None leaves it as it was recorded."""

    kv_tokens: Integer | None = Field(None, ge=16, le=2**30)  # of each replica
    replicas: Integer | None = Field(None, ge=1, le=_MOST_REPLICAS)  # of all servers together
    routing: Routing | None = None


class Change(NamedTuple):
    policy: dict[str, Any]
    deployment: Deployment

    @classmethod
    def of(cls, change: Mapping[str, Any]) -> Self:
        keys = Deployment.model_fields
        deployment = Deployment.parse({key: change[key] for key in keys if key in change})
        return cls({key: value for key, value in change.items() if key not in keys}, deployment)


def parse_change(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words of the policy and of the deployment, with typed values."""
    of_policy, stated = [], {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        key = key.strip().replace("-", "_")
        if not (equals and key in Deployment.model_fields):
            of_policy.append(assignment)
        elif key in stated:
            raise BadInput(f"{key} is given twice")
        else:
            stated[key] = value
    return parse_assignments(of_policy) | Deployment.parse(stated).model_dump(exclude_none=True)


def policy_found(run: StoredRun) -> Policy:
    """The policy at the range's end, which all of a fleet's servers must have."""
    if not run.is_fleet:
        return Policy.reported(run.current_policy() or {})
    found = {
        name: Policy.reported(last)
        for name, own in run.by_server.items()
        if (last := own.current_policy())
    }
    (first, usual), *others = found.items()
    for name, policy in others:
        if differences := policy.changes_from(usual):
            own = {key: value for key, (_, value) in differences.items()}
            raise BadInput(
                f"a replay simulates one policy, and {name} ends with "
                f"{spell_assignments(own)}, unlike {first}: add --server NAME"
            )
    return usual


def check_answerable(
    change: Change, found: Policy, was: Deployment, recorded: Recorded, run: StoredRun
) -> None:
    """Refuse a change for which a replay would make up its answer."""
    changed = set(found.merged(change.policy).changes_from(found))
    stated = change.deployment.model_dump(exclude_none=True)
    changed |= {key for key, value in stated.items() if value != getattr(was, key)}
    if not changed:
        raise BadInput(
            f"{spell_assignments(change.policy | stated)} was already in force at the end of "
            f"{run.name}; name another change, or a range that ends before it was set"
        )
    if "overlap" in changed and found.overlap:
        raise BadInput(
            "a replay cannot test overlap=off, since async scheduling hid the host's time between "
            f"steps from the recording; {_INSTEAD}"
        )
    if "routing" in changed and stated.get("replicas", was.replicas) == 1:
        raise BadInput("routing has no effect on one replica; add replicas=N")
    tenants = {each.turns[0].user for each in recorded.conversations}
    if changed.intersection(SHARE_KEYS):
        if len(tenants) < 2:
            raise BadInput(
                f"{run.name} has one tenant, so fair shares would change nothing; a tenant is a "
                "request's `user`, or its --tenant-header"
            )
        if not (found.fair_share or found.merged(change.policy).fair_share):
            raise BadInput(
                "tenant_weights has no effect while fair_share is off; add fair_share=on"
            )
    if recorded.prefixes.is_guessed:
        asked: list[str] = [key for key in ("kv_tokens", "routing") if key in changed]
        asked += (
            ["prefix_caching=on"]
            if "prefix_caching" in changed and not found.prefix_caching
            else []
        )
        if asked:
            raise BadInput(
                f"a replay of {run.name} cannot test {asked[0]}: its server recorded how many "
                "tokens were cached, but not which requests shared them. Upgrade stepdeck on the "
                "server, and record again"
            )
        return
    rerouted = sorted(changed & {"replicas", "routing"})
    if rerouted and run.is_fleet and len(groups := hash_key_groups([*run.boots.values()])) > 1:
        raise BadInput(
            f"a replay of {run.name} cannot test {rerouted[0]}: {groups[0][0]} and "
            f"{groups[1][0]} do not share a hash key, so it is not known which prompts they "
            "had in common. Give them one STEPDECK_HASH_KEY and record again, or add --server"
        )
