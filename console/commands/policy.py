"""`stepdeck policy`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from console.commands.common import fleet_policy
from console.commands.common.flags import CHANGE_HELP, JsonFlag, with_flags
from console.commands.common.output import note, print_json, print_table
from console.commands.common.signals import on_stop_signals
from console.session.rollout import conclusion
from console.session.settings import (
    FLEET_KEYS,
    ClientOptions,
    Settings,
    load_settings,
    save_change,
    save_policy,
)
from engine_bridge.client.balancers import sole_status
from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.fleet import Server
from engine_bridge.client.rollout import ServerSwitch, SwitchMethod, SwitchOutcome, roll_out
from engine_bridge.client.survey import Answering, Leaving, Starting, Unusable, survey
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput, ExitCode, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy, parse_assignments, spell
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.protocol.status import Status
from engine_bridge.support.display import milliseconds

app = typer.Typer(
    help="Show or switch the policy (scheduler settings) of a server or a fleet.",
    add_completion=False,
)

DrainFlag = Annotated[
    float | None,
    typer.Option(
        min=0,
        metavar="SECONDS",
        help="Hold new requests back for up to this long, until the engine is idle.",
    ),
]
WhenIdleFlag = Annotated[
    float | None,
    typer.Option(
        min=0, metavar="SECONDS", help="Wait up to this long for an idle moment, holding nobody."
    ),
]
LiveFlag = Annotated[
    bool, typer.Option("--live", help="Switch at the next step, on an engine with --live-switch.")
]
with_servers = with_flags(ClientOptions, ServerOptions, only=(*FLEET_KEYS, "api_key", "admin_key"))

_NOTHING_TO_RESTORE = "there is nothing to restore: no dead runner left its policy here"


@app.command("show")
@with_servers
def show(
    flags: dict[str, Any],
    env: Annotated[
        bool, typer.Option("--env", help="Print the variables that give a new server this policy.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print the policy in force."""
    settings = load_settings(**flags)
    if settings.is_fleet:
        _show_fleet(settings, env, as_json)
        return
    with Server(settings.url).client(settings.keys) as client:
        status, reply = sole_status(client), client.policy()
    if env:
        fleet_policy.print_variables([status], as_json)
        return
    if status.lease and status.lease.expired:
        note(
            f"{status.lease.holder} died in the middle of a run and left this policy; "
            f"`stepdeck policy restore` puts the earlier one back.",
            "pressure",
        )
    _print(reply, reply.config, as_json)


@app.command("set")
@with_servers
def set_(
    flags: dict[str, Any],
    assignments: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help=CHANGE_HELP)],
    drain: DrainFlag = None,
    when_idle: WhenIdleFlag = None,
    live: LiveFlag = False,
    save: Annotated[
        bool,
        typer.Option("--save", help="Also write the policy to stepdeck.toml, for later starts."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Switch the policy with no restart; a busy server needs --live, --drain or --when-idle.

    prefill_compute_share, prefill_schedule_interval, decode_priority and step_ms each pace prefill,
    so naming one turns the others off.

    A fleet is checked first, then switched server by server, and rolled back if one fails.
    """
    change, method = parse_assignments(assignments), SwitchMethod(drain, when_idle, live)
    settings = load_settings(**flags)
    if settings.is_fleet:
        _set_fleet(settings, change, method, save, as_json)
        return
    with Server(settings.url).client(settings.keys) as client:
        status = sole_status(client)
        reply = _switch(client, status, change, method, as_json)
        if save and (status.lease or client.status().lease):  # a runner's keys are not to be kept
            note(f"Saved in {save_change(change)}.")
        elif save:
            path = save_policy(Policy.reported(reply.config), status.default_policy, change)
            note(f"Saved in {path}.")


@app.command("restore")
@with_servers
def restore(
    flags: dict[str, Any],
    drain: DrainFlag = None,
    when_idle: WhenIdleFlag = None,
    live: LiveFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Put back the policy that a killed `run`, `ab` or `tune` had replaced."""
    settings, method = load_settings(**flags), SwitchMethod(drain, when_idle, live)
    if settings.is_fleet:
        _restore_fleet(settings, method, as_json)
        return
    with Server(settings.url).client(settings.keys) as client:
        status = sole_status(client)
        if not (status.lease and status.lease.expired):
            raise BadInput(_NOTHING_TO_RESTORE)
        _switch(client, status, status.lease.restore, method, as_json)


def _show_fleet(settings: Settings, env: bool, as_json: bool) -> None:
    with settings.fleet() as fleet, survey(fleet, settings.keys) as found:
        statuses = [server.status for server in found if isinstance(server, Answering)]
    unread = [
        server for server in found if isinstance(server, Unusable) and _may_have_policy(server)
    ]
    if not env:
        fleet_policy.print_policies(found, as_json)
    if unread:
        names, first = ", ".join(server.name for server in unread), unread[0].error
        kind = Unavailable if isinstance(first, Unavailable) else BadInput
        raise kind(f"cannot read the policy of {names}: {first}")
    if not statuses:
        raise Unavailable(f"no server has a policy ({fleet.description})")
    if env:
        fleet_policy.print_variables(statuses, as_json)


def _may_have_policy(server: Unusable) -> bool:
    return not isinstance(server.error, Leaving | Starting | NotStepdeck)


def _set_fleet(
    settings: Settings, change: Mapping[str, Any], method: SwitchMethod, save: bool, as_json: bool
) -> None:
    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    def announce(server: str) -> None:
        if method.drain or method.when_idle:
            note(f"{'Draining' if method.drain else 'Waiting for an idle moment on'} {server}.")

    with settings.fleet() as fleet, on_stop_signals(interrupt):
        rollout = roll_out(fleet, settings.keys, change, method, on_switch=announce)
    fleet_policy.print_switches(rollout.servers, as_json)
    note(conclusion(rollout), "" if rollout.is_done else "failure")
    if rollout.needs_method:
        note("To switch busy servers, give --live, --drain SECONDS or --when-idle SECONDS.")
    if save:
        note("Nothing was saved." if rollout.error else f"Saved in {save_change(change)}.")
    if not rollout.is_done:
        raise typer.Exit(rollout.error.exit_code if rollout.error else ExitCode.UNAVAILABLE)


def _restore_fleet(settings: Settings, method: SwitchMethod, as_json: bool) -> None:
    """Each server returns by itself: one that cannot is no reason to keep the others astray."""
    with settings.fleet() as fleet, survey(fleet, settings.keys) as found:
        switches = [_restore_server(server, method) for server in found]
    outcomes = {switch.outcome for switch in switches}
    if outcomes == {SwitchOutcome.UNCHANGED}:
        raise BadInput(_NOTHING_TO_RESTORE)
    fleet_policy.print_switches(switches, as_json)
    if SwitchOutcome.FAILED in outcomes:
        raise typer.Exit(ExitCode.UNAVAILABLE)


def _restore_server(server: Answering | Unusable, method: SwitchMethod) -> ServerSwitch:
    if isinstance(server, Unusable):
        outcome = SwitchOutcome.FAILED if _may_have_policy(server) else SwitchOutcome.UNCHANGED
        return ServerSwitch(server.name, outcome, str(server.error))
    status = server.status
    switch = ServerSwitch(server.name, SwitchOutcome.UNCHANGED, before=status.policy)
    switch.saw(status.policy, status.policy_version)
    if status.lease and status.lease.expired:
        try:
            reply = method.switch(server.client, status.lease.restore, status.policy_version)
        except StepdeckError as error:
            switch.outcome, switch.detail = SwitchOutcome.FAILED, str(error)
        else:
            switch.outcome = SwitchOutcome.SWITCHED
            switch.saw(reply.config, reply.policy_version, reply.notices)
    return switch


def _switch(
    client: EngineClient,
    status: Status,
    change: Mapping[str, Any],
    method: SwitchMethod,
    as_json: bool,
) -> PolicyReply:
    if method.drain and not status.idle:
        note(
            f"Draining {status.running} running and {status.waiting} waiting: about "
            f"{milliseconds((status.drain_estimate_s or 0) * 1000)} if each runs to its max_tokens."
        )
    elif method.when_idle and not status.idle:
        note(f"Waiting up to {method.when_idle:g} s for an idle moment; no request is held.")
    reply = method.switch(client, change)
    _print(reply, status.policy, as_json)
    for notice in reply.notices:
        note(notice, "pressure")
    return reply


def _print(reply: PolicyReply, before: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(reply)
        return
    rows = [
        (key, spell(value), "" if before[key] == value else f"was {spell(before[key])}")
        for key, value in reply.config.items()
    ]
    print_table(("key", "value", ""), rows, title=f"Policy, version {reply.policy_version}")
