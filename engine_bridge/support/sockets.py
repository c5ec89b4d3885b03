"""TCP sockets that notice when the other end has stopped reading or is gone."""

import socket

from engine_bridge.protocol.errors import BadInput


def drop_when_silent(connection: socket.socket, seconds: float) -> None:
    """Have the kernel drop a peer that takes no data for `seconds`. Accepted sockets inherit it."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probe_every = min(max(1, int(seconds / 4)), 3600)
    options = {
        "TCP_NODELAY": 1,
        "TCP_USER_TIMEOUT": int(seconds * 1000),
        "TCP_KEEPIDLE": probe_every,
        "TCP_KEEPINTVL": probe_every,
        "TCP_KEEPCNT": 3,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def bind(host: str, port: int, silence_s: float, flag: str) -> socket.socket:
    """A socket that holds the port and does not listen yet."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot find the host {host}: {error}") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    drop_when_silent(listener, silence_s)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise cannot_listen(host, port, error, flag) from None
    return listener


def cannot_listen(host: str, port: int, error: OSError, flag: str) -> BadInput:
    return BadInput(f"cannot listen on {host}:{port}: {error.strerror}; choose another with {flag}")


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that is bound to `host`."""
    loopback_of = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return f"http://{address(loopback_of.get(host, host), port)}"
