"""A rollout: check every server, switch one after another, and roll all back if one fails."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import Fleet
from engine_bridge.client.keys import Keys
from engine_bridge.client.survey import Answering, Leaving, Starting, Unusable, at_once, survey
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy, check_live, spell_assignments
from engine_bridge.protocol.status import Status

ROLLBACK_WAIT_S = 30.0  # for an idle moment, on a server that was idle when it was switched


@dataclass(frozen=True)
class SwitchMethod:
    """How a busy server is switched. By default it is not."""

    drain: float | None = None
    when_idle: float | None = None
    live: bool = False

    def __post_init__(self) -> None:
        if bool(self.drain) + bool(self.when_idle) + self.live > 1:
            raise BadInput("give only one of --drain, --when-idle and --live")

    @property
    def needs_idle(self) -> bool:
        return not (self.drain or self.when_idle or self.live)

    def switch(
        self, client: EngineClient, change: Mapping[str, Any], if_version: int | None = None
    ) -> PolicyReply:
        return client.set_policy(
            change, self.drain, if_version, when_idle=self.when_idle, live=self.live
        )


class SwitchOutcome(StrEnum):
    SWITCHED = "switched"
    UNCHANGED = "unchanged"  # it had the policy already
    LEAVING = "leaving"  # a terminating pod, which is left alone
    STARTING = "starting"  # a pod that does not listen yet; it will have its own policy
    REFUSED = "refused"  # it failed the check, so no server was switched
    NOT_TRIED = "not tried"
    FAILED = "failed"  # its switch did not happen
    ROLLED_BACK = "rolled back"
    NOT_ROLLED_BACK = "not rolled back"
    UNKNOWN = "unknown"  # it stopped answering, and may have either policy


@dataclass
class ServerSwitch:
    """What a rollout did on one server. `config` is its policy as last seen."""

    server: str
    outcome: SwitchOutcome
    detail: str = ""
    before: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    policy_version: int | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def undoing(self) -> dict[str, Any]:
        """The change that leads back from `config` to `before`."""
        now = self.config or {}
        return {key: value for key, value in (self.before or {}).items() if now.get(key) != value}

    def saw(self, config: dict[str, Any], version: int, notices: Sequence[str] = ()) -> None:
        self.config, self.policy_version, self.notices = config, version, list(notices)


@dataclass(frozen=True)
class Rollout:
    servers: list[ServerSwitch]
    error: StepdeckError | None  # what stopped it
    needs_method: bool = False  # a server failed the check only because it is busy

    @property
    def is_done(self) -> bool:
        """Whether every server that stays has the change."""
        done = (SwitchOutcome.SWITCHED, SwitchOutcome.UNCHANGED, SwitchOutcome.LEAVING)
        return self.error is None and all(server.outcome in done for server in self.servers)


class InUse(Busy):
    """A server has requests, and no method for that was given. Each front end names its own."""


class GivenUp(Unavailable):
    """The operator stopped the rollout."""


def roll_out(
    fleet: Fleet,
    keys: Keys,
    change: Mapping[str, Any],
    method: SwitchMethod,
    *,
    on_switch: Callable[[str], None] = lambda server: None,
    give_up: threading.Event | None = None,
) -> Rollout:
    """Merge `change` into each server's policy. Raises only if the fleet cannot be listed.

    `on_switch` gets each server's name before its turn. KeyboardInterrupt rolls back at once, and
    `give_up` before the next turn. A switch that another operator makes meanwhile is never undone.
    """
    with survey(fleet, keys) as found:
        results, errors = _check_all(found, change, method)
        if errors:
            needs_method = any(isinstance(each, InUse) for each in errors)
            return Rollout(list(results.values()), errors[0], needs_method)
        answering = [server for server in found if isinstance(server, Answering)]
        due = [s for s in answering if results[s.name].outcome is SwitchOutcome.NOT_TRIED]
        error: StepdeckError | None = None
        if not answering:
            error = Unavailable(f"none of the {fleet.description} is serving")
        try:
            for server in due:
                if give_up and give_up.is_set():
                    raise GivenUp("the rollout was stopped")
                on_switch(server.name)
                _switch(server, results[server.name], change, method)
        except (StepdeckError, KeyboardInterrupt) as stop:
            error = stop if isinstance(stop, StepdeckError) else GivenUp("the rollout was stopped")
            _roll_back_all(due, results, change, method)
        return Rollout(list(results.values()), error)


def check_switch(status: Status, change: Mapping[str, Any], method: SwitchMethod) -> bool:
    """Whether the change would alter this server's policy. Raises why it cannot be made now."""
    status.require_keys(change)
    if lease := status.lease:  # a runner's policy is not the server's own, even if it matches
        if lease.expired:
            raise Busy(f"{lease.holder} died in a run; use `stepdeck policy restore` first")
        raise Busy(f"a runner is using it: {lease.holder}")
    before = Policy.reported(status.policy)
    status.check(after := before.merged(change))
    if not after.changes_from(before):
        return False
    if method.live:
        check_live(before, after, allowed=status.capabilities.live_switch)
    if method.needs_idle and not status.idle:
        raise InUse(f"it is busy ({status.running} running, {status.waiting} waiting)")
    return True


def _check_all(
    found: Sequence[Answering | Unusable], change: Mapping[str, Any], method: SwitchMethod
) -> tuple[dict[str, ServerSwitch], list[StepdeckError]]:
    results, errors = {}, []
    name_of_boot: dict[str, str] = {}
    for server in found:
        result = results[server.name] = ServerSwitch(server.name, SwitchOutcome.NOT_TRIED)
        try:
            if isinstance(server, Unusable):
                raise server.error
            status = server.status
            result.before = status.policy
            result.saw(status.policy, status.policy_version)
            if (first := name_of_boot.setdefault(status.boot_id, server.name)) != server.name:
                raise BadInput(f"it is the same server as {first}; name each only once")
            if not check_switch(status, change, method):
                result.outcome = SwitchOutcome.UNCHANGED
        except Leaving as error:
            result.outcome, result.detail = SwitchOutcome.LEAVING, str(error)
        except Starting as error:
            result.outcome, result.detail = SwitchOutcome.STARTING, str(error)
        except StepdeckError as error:
            result.outcome, result.detail = SwitchOutcome.REFUSED, str(error)
            errors.append(error)
    return results, errors


def _switch(
    server: Answering, result: ServerSwitch, change: Mapping[str, Any], method: SwitchMethod
) -> None:
    result.outcome = SwitchOutcome.UNKNOWN  # until the reply, which may be lost or interrupted
    try:
        reply = method.switch(server.client, change, server.status.policy_version)
    except StepdeckError as error:
        result.detail = str(error)
        if isinstance(error, Busy | BadInput):  # the server's own refusals
            result.outcome = SwitchOutcome.FAILED
        raise
    result.saw(reply.config, reply.policy_version, reply.notices)
    result.outcome = SwitchOutcome.SWITCHED


def _roll_back_all(
    servers: Sequence[Answering],
    results: Mapping[str, ServerSwitch],
    change: Mapping[str, Any],
    method: SwitchMethod,
) -> None:
    back = SwitchMethod(when_idle=ROLLBACK_WAIT_S) if method.needs_idle else method
    touched = (SwitchOutcome.SWITCHED, SwitchOutcome.UNKNOWN)
    servers = [server for server in reversed(servers) if results[server.name].outcome in touched]
    if method.drain:  # to drain them all at once would hold every request of the fleet
        for server in servers:
            _roll_back(server, results[server.name], change, back)
    else:
        at_once(lambda server: _roll_back(server, results[server.name], change, back), servers)


def _roll_back(
    server: Answering, result: ServerSwitch, change: Mapping[str, Any], method: SwitchMethod
) -> None:
    checked, was_switched = server.status, result.outcome is SwitchOutcome.SWITCHED
    try:
        now = server.client.status()
    except StepdeckError as error:
        result.outcome, result.detail = SwitchOutcome.UNKNOWN, result.detail or str(error)
        return
    result.saw(now.policy, now.policy_version)
    if not result.undoing:
        result.outcome = SwitchOutcome.ROLLED_BACK if was_switched else SwitchOutcome.FAILED
        return
    result.outcome = SwitchOutcome.NOT_ROLLED_BACK
    ours = Policy.reported(checked.policy).merged(change)
    if now.boot_id != checked.boot_id:
        result.detail = "it has restarted, with a policy of its own"
    elif Policy.reported(now.policy).changes_from(ours):
        result.detail = "somebody else has switched it since"
    else:
        try:
            reply = method.switch(server.client, result.undoing, now.policy_version)
        except StepdeckError as error:
            if not isinstance(error, Busy | BadInput):
                result.outcome = SwitchOutcome.UNKNOWN
            result.detail = f"{error}; it had {spell_assignments(result.undoing)}"
        else:
            result.saw(reply.config, reply.policy_version)
            result.outcome = SwitchOutcome.ROLLED_BACK
