"""Whose a request is, on a server whose gateway names the tenant in a header."""

from starlette.datastructures import Headers

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import recorded_user


def read_tenant(headers: Headers, name: str) -> str | None:
    values = headers.getlist(name)
    if len(values) > 1:  # one may be the client's own
        raise BadInput(f"the header {name} is given twice; the gateway must replace a client's")
    return recorded_user(values[0].encode("latin-1").decode(errors="replace")) if values else None


def check_priority(priority: float) -> None:
    """Priority comes before fair shares, so a client that cannot name its tenant may only yield."""
    if priority < 0:
        raise BadInput(
            "priority: must be 0 or more on this server, whose gateway names the tenants "
            "(--tenant-header); a lower one would pass them all"
        )
