"""`stepdeck policy`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from console.commands.common.flags import JsonFlag, UrlFlag, with_flags
from console.commands.common.output import note, print_json, print_table
from console.session.settings import load_settings, save_policy
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy, parse_assignments, spell
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.display import milliseconds

app = typer.Typer(help="Show or switch the engine's policy.", add_completion=False)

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
with_keys = with_flags(ServerOptions, only=("api_key", "admin_key"))


@app.command("show")
@with_keys
def show(flags: dict[str, Any], url: UrlFlag = None, as_json: JsonFlag = False) -> None:
    """Print the policy in force."""
    with _client(url, flags) as client:
        reply, lease = client.policy(), client.status().lease
    if lease and lease.expired:
        note(
            f"{lease.holder} died in the middle of a run and left this policy; "
            f"`stepdeck policy restore` puts the earlier one back.",
            "pressure",
        )
    _print(reply, reply.config, as_json)


@app.command("set")
@with_keys
def set_(
    flags: dict[str, Any],
    assignments: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")],
    url: UrlFlag = None,
    drain: DrainFlag = None,
    when_idle: WhenIdleFlag = None,
    live: LiveFlag = False,
    save: Annotated[bool, typer.Option("--save", help="Write the settings file too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Switch the policy, by default only when idle. Naming a pacing key turns the others off."""
    change = parse_assignments(assignments)
    with _client(url, flags) as client:
        reply = _switch(client, change, drain, when_idle, live, as_json)
        if save:
            path = save_policy(
                Policy.reported(reply.config), client.status().default_policy, change
            )
            note(f"Saved in {path}.")


@app.command("restore")
@with_keys
def restore(
    flags: dict[str, Any],
    url: UrlFlag = None,
    drain: DrainFlag = None,
    when_idle: WhenIdleFlag = None,
    live: LiveFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Put back the policy from before a run whose runner died."""
    with _client(url, flags) as client:
        lease = client.status().lease
        if not (lease and lease.expired):
            raise BadInput("there is nothing to restore: no dead runner left its policy here")
        _switch(client, lease.restore, drain, when_idle, live, as_json)


def _client(url: str | None, flags: Mapping[str, Any]) -> EngineClient:
    settings = load_settings(url=url, **flags)
    return EngineClient(settings.url, settings.api_key, settings.admin_key)


def _switch(
    client: EngineClient,
    change: Mapping[str, Any],
    drain: float | None,
    when_idle: float | None,
    live: bool,
    as_json: bool,
) -> PolicyReply:
    if bool(drain) + bool(when_idle) + live > 1:
        raise BadInput("give only one of --drain, --when-idle and --live")
    status = client.status()
    if drain and not status.idle:
        note(
            f"Draining {status.running} running and {status.waiting} waiting: about "
            f"{milliseconds((status.drain_estimate_s or 0) * 1000)} if each runs to its max_tokens."
        )
    elif when_idle and not status.idle:
        note(f"Waiting up to {when_idle:g} s for an idle moment; no request is held.")
    reply = client.set_policy(change, drain, when_idle=when_idle, live=live)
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
