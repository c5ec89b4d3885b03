"""Methods of switching a policy and of A/B testing, each with its cost or why it is refused."""

import shlex
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.policy import Policy, live_refusal
from engine_bridge.support.display import milliseconds, rough_time
from engine_bridge.telemetry.metrics import METRICS
from recipes.monitor.state import State

if TYPE_CHECKING:
    from console.session.workspace import Workspace
    from engine_bridge.client import EngineClient

NOW, LIVE, WHEN_IDLE, DRAIN = "now", "live", "when idle", "drain"
REPLAY, SWITCHBACK, RECIPE = "replay", "switchback", "recipe"

DRAIN_S = 120.0
SWITCHBACK_MINUTES, SLICE_S = 10, 10
_IDLE_WAIT_S = 1.0  # of one call, so that the operator can give up between two
_QUIET_S = 5.0  # with no step, before an engine is taken to have no users


class Method(NamedTuple):
    name: str
    cost: str
    refusal: str | None = None


def switch_methods(state: State, wanted: Policy) -> list[Method]:
    status = state.status
    assert status
    if status.idle:
        now, drain = "no cost: the engine is idle", "would hold nobody: the engine is idle"
        when_idle = "holds nobody, and the engine is idle"
    else:
        now = f"only if idle; {status.running} running and {status.waiting} waiting"
        wait_ms = min(status.drain_estimate_s or DRAIN_S, DRAIN_S) * 1000
        drain = f"holds every new request, for up to {milliseconds(wait_ms)}"
        when_idle = f"holds nobody, but may never come: {_last_idle(state)}"
    live = "at the next step, holding nobody; open requests go on under it"
    return [
        Method(NOW, now),
        Method(LIVE, live, _live_refusal(state, wanted)),
        Method(WHEN_IDLE, when_idle),
        Method(DRAIN, drain),
    ]


def switch(
    client: "EngineClient",
    policy: dict[str, Any],
    method: str,
    version: int,
    give_up: threading.Event,
) -> PolicyReply | None:
    """Switch the policy by that method. None if the wait for an idle moment was given up."""
    if method != WHEN_IDLE:
        drain_s = DRAIN_S if method == DRAIN else None
        return client.set_policy(policy, drain_s, version, live=method == LIVE)
    while not give_up.is_set():
        asked = time.monotonic()
        try:
            return client.set_policy(policy, if_version=version, when_idle=_IDLE_WAIT_S)
        except Busy:
            if client.policy().policy_version != version or time.monotonic() - asked < _IDLE_WAIT_S:
                raise  # it was refused for more than being busy
    return None


def ab_methods(
    workspace: "Workspace", change: Mapping[str, Any], traffic: str, no_traffic: str | None
) -> list[Method]:
    """The A/B methods. `traffic` describes what a replay would use; `no_traffic`, why it cannot."""
    replay = (
        f"Takes seconds and touches nothing. It simulates {traffic} under the policy of that time "
        "and under the change, so its figures are predictions."
    )
    switchback = (
        f"Takes {SWITCHBACK_MINUTES} min and holds nobody. The change and the current policy take "
        f"turns of {SLICE_S} s on live traffic, so users get the change for half of the time."
    )
    recipe = (
        "Takes minutes, and the engine to itself. It sends a stock load, not your traffic, and "
        "repeats it under each policy."
    )
    if workspace.live is None:
        recipe += " With no engine attached, it starts one from your settings."
    return [
        Method(REPLAY, replay, no_traffic),
        Method(SWITCHBACK, switchback, _switchback_refusal(workspace, change)),
        Method(RECIPE, recipe, _recipe_refusal(workspace, change)),
    ]


def switchback_flags(workspace: "Workspace") -> str:
    """The flags of `ab --live` that the console offers."""
    flags = f"--duration {SWITCHBACK_MINUTES}m --slice {SLICE_S}"
    if limits := _limits_to_keep(workspace):
        flags += f" --slo {shlex.quote(limits)}"
    return flags


def _limits_to_keep(workspace: "Workspace") -> str:
    """The latency SLOs that are met now, as --slo text. A broken one would stop a test at once."""
    return " and ".join(
        f"{METRICS[each.metric].label} under {each.threshold:.12g} ms"
        for each in workspace.attainment
        if each.met and METRICS[each.metric].family in ("ttft", "itl")
    )


def changed_policy(state: State, change: Mapping[str, Any]) -> Policy:
    """The current policy with the change applied. BadInput if this engine cannot take it."""
    current = Policy.reported(state.policy)
    changed = current.merged(change)
    if change and not changed.changes_from(current):
        raise BadInput("that is the policy in force")
    if state.status:
        state.status.check(changed)
    return changed


def _engine_refusal(workspace: "Workspace", change: Mapping[str, Any]) -> str | None:
    assert workspace.live
    if workspace.read_only:
        return "this console is read-only"
    if (status := workspace.live.status) is None:
        return "this server has no policy to switch"
    if status.lease and not status.lease.expired and not workspace.experimenting:
        return f"another runner is using the engine: {status.lease.holder}"
    try:
        changed_policy(workspace.live, change)
    except BadInput as refusal:
        return str(refusal)
    return None


def _switchback_refusal(workspace: "Workspace", change: Mapping[str, Any]) -> str | None:
    if (state := workspace.live) is None:
        return "no engine is attached; `stepdeck attach` opens one"
    return _engine_refusal(workspace, change) or _live_refusal(state, changed_policy(state, change))


def _recipe_refusal(workspace: "Workspace", change: Mapping[str, Any]) -> str | None:
    if (state := workspace.live) is None:
        return None
    if refusal := _engine_refusal(workspace, change):
        return refusal
    busy = (state.status and not state.status.idle) or state.total.window(
        state.now, _QUIET_S
    ).class_ms
    if busy and not (workspace.demo_running or workspace.experimenting):
        return f"it needs an idle engine, and this one is serving others: {_last_idle(state)}"
    return None


def _live_refusal(state: State, wanted: Policy) -> str | None:
    allowed = bool(state.status and state.status.capabilities.live_switch)
    return live_refusal(Policy.reported(state.policy), wanted, allowed=allowed)


def _last_idle(state: State) -> str:
    if state.idle_at is not None:
        return f"last idle {rough_time(max(state.now - state.idle_at, 1))} ago"
    return f"not idle in {rough_time(max(state.now - (state.earliest or state.now), 1))}"
