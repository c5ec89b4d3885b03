"""What `stepdeck policy` prints about a fleet."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from console.commands.common.output import note, out, print_json, print_table
from console.session.rollout import detail_of
from engine_bridge.client.rollout import ServerSwitch
from engine_bridge.client.survey import Answering, Unusable
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy, policy_variables, spell, spell_assignments
from engine_bridge.protocol.status import Status
from engine_bridge.support.display import counted, printable


def print_policies(found: Sequence[Answering | Unusable], as_json: bool) -> None:
    if as_json:
        print_json([_as_json(server) for server in found])
        return
    policies = [server.status.policy for server in found if isinstance(server, Answering)]
    differing = _differing(policies)
    if policies:
        shared = [(k, spell(value)) for k, value in policies[0].items() if k not in differing]
        title = "What the policies share" if differing else "Policy"
        print_table(
            ("key", "value"), shared, title=f"{title}, on {counted(len(policies), 'server')}"
        )
        out.print()
    rows = [
        (server.name, server.status.policy_version, _own_part(server.status, differing))
        if isinstance(server, Answering)
        else (server.name, None, str(server.error))
        for server in found
    ]
    print_table(("server", "version", "differs in" if differing else ""), rows, right=("version",))


def print_variables(statuses: Sequence[Status], as_json: bool) -> None:
    """`NAME=VALUE` lines, as `env`, Docker, systemd and `kubectl set env` read them."""
    policies = [status.lasting_policy for status in statuses]
    differing = _differing(policies)
    fixed = {key for status in statuses for key in status.capabilities.why_fixed}
    if chosen := [key for key in differing if key not in fixed]:
        raise BadInput(
            f"the servers differ in {', '.join(chosen)}, so no one set of variables gives their "
            "policy; make them agree with `stepdeck policy set`, or choose one with --url"
        )
    if newer := [key for key in policies[0] if key not in Policy.model_fields]:
        raise BadInput(f"this stepdeck does not know the key {newer[0]}; upgrade it")
    if differing:
        note(f"Left out, as they differ and some servers cannot set them: {', '.join(differing)}.")
    if any(status.lease for status in statuses):
        note("A run has switched the policy for now; this is the one from before it.")
    variables = policy_variables({k: v for k, v in policies[0].items() if k not in differing})
    if as_json:
        print_json(variables)
        return
    for name, value in variables.items():
        out.print(f"{name}={shlex.quote(printable(value))}", soft_wrap=True)


def print_switches(switches: Sequence[ServerSwitch], as_json: bool) -> None:
    if as_json:
        print_json(switches)
        return
    rows = [(one.server, one.outcome, one.policy_version, detail_of(one)) for one in switches]
    print_table(("server", "outcome", "version", ""), rows, right=("version",))
    for notice, count in Counter(each for one in switches for each in one.notices).items():
        note(f"On {counted(count, 'server')}: {notice}", "pressure")


def _differing(policies: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for policy in policies for key in policy)
    return [
        key
        for key in keys
        if any(key not in policy or policy[key] != policies[0].get(key) for policy in policies)
    ]


def _own_part(status: Status, differing: Sequence[str]) -> str:
    parts = [spell_assignments({k: status.policy[k] for k in differing if k in status.policy})]
    if lease := status.lease:
        died = f"{lease.holder} died in a run; see `stepdeck policy restore`"
        parts.append(died if lease.expired else f"in a run by {lease.holder}")
    return "; ".join(filter(None, parts))


def _as_json(server: Answering | Unusable) -> dict[str, Any]:
    status = server.status if isinstance(server, Answering) else None
    return {
        "server": server.name,
        "config": status and status.policy,
        "policy_version": status and status.policy_version,
        "error": str(server.error) if isinstance(server, Unusable) else None,
    }
