"""A fleet of every address of a DNS name, such as a headless Kubernetes service's."""

import socket
from collections.abc import Iterable

import httpx

from engine_bridge.client.fleet import Fleet, Server, in_order
from engine_bridge.client.http import base_url
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput, Unavailable


class DnsFleet(Fleet):
    """Each name is HOST:PORT, or a URL for servers that speak TLS or lie under a path."""

    def __init__(self, names: Iterable[str]) -> None:
        self._urls = sorted({_checked(name) for name in names})
        shown = (without_secrets(url).removeprefix("http://") for url in self._urls)
        self.description = f"addresses of {', '.join(shown)}"

    def servers(self) -> list[Server]:
        return in_order(server for url in self._urls for server in _resolved(httpx.URL(url)))


def _checked(name: str) -> str:
    url = base_url(name)
    if "://" not in name and not name.partition("/")[0].rpartition(":")[2].strip().isdigit():
        raise BadInput(f"--dns needs HOST:PORT, such as llama.prod.svc:8000, not {name!r}")
    return url


def _resolved(url: httpx.URL) -> list[Server]:
    host = url.raw_host.decode()
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot find the addresses of {host}: {error}") from None
    addresses = {str(address[0]) for *_, address in found}
    # A dual-stack server has an address of each family, and must not count twice.
    ipv4 = {address for address in addresses if ":" not in address}
    return [
        Server(str(url.copy_with(host=address)), hostname=host) for address in ipv4 or addresses
    ]
