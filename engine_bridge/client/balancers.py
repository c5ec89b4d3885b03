"""Notices a load balancer, behind whose one address several servers answer in turn."""

import time

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.status import Status

_AGREEING_REPLIES = 8  # a balancer that picks one of two at random passes 1 time in 128
_FEWEST_REPLIES, _PATIENCE_S = 3, 2.0  # for a server that is far away or slow


class SeveralServers(Unavailable):
    """What comes through a balancer belongs to no one server, and a switch would reach only one."""

    @classmethod
    def at(cls, url: str) -> "SeveralServers":
        return cls(
            f"several servers answer {without_secrets(url)} in turn, as behind a load balancer; "
            "name the servers themselves, with a --url for each, with --dns HOST:PORT of a name "
            "that lists them all (a headless service), or with --pods SELECTOR"
        )


def sole_status(client: EngineClient) -> Status:
    """The status of the one server at the client's address, or SeveralServers.

    It asks several times, each on a new connection, since a Kubernetes service balances
    connections. A restart changes the boot once; only a balancer changes it twice in a moment.
    """
    status, began = client.status(reconnect=True), time.monotonic()
    agreeing, has_changed = 1, False
    while agreeing < _AGREEING_REPLIES:
        is_slow = time.monotonic() - began > _PATIENCE_S
        if is_slow and agreeing >= _FEWEST_REPLIES and not has_changed:
            break
        before, status = status, client.status(reconnect=True)
        if status.boot_id == before.boot_id:
            agreeing += 1
        elif has_changed:
            raise SeveralServers.at(client.url)
        else:
            agreeing, has_changed = 1, True
    return status
