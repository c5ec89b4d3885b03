"""A fleet of every address of a DNS name, such as a headless Kubernetes service's."""

import socket
from collections.abc import Iterable
from contextlib import suppress

import httpx

from engine_bridge.client.fleet import Fleet, Server, in_order
from engine_bridge.client.http import base_url
from engine_bridge.client.keys import Keys
from engine_bridge.client.survey import at_once
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable

_TIMEOUT_S = 2.0


class DnsFleet(Fleet):
    """Each name is HOST:PORT, or a URL for servers that speak TLS or lie under a path."""

    def __init__(self, names: Iterable[str], keys: Keys) -> None:
        self._keys = keys
        self._is_distinct: dict[Server, bool] = {}  # of IPv6 addresses that stand beside IPv4 ones
        self._urls = sorted({_checked(name) for name in names})
        shown = (without_secrets(url).removeprefix("http://") for url in self._urls)
        self.description = f"addresses of {', '.join(shown)}"

    def servers(self) -> list[Server]:
        by_name = [_resolved(httpx.URL(url)) for url in self._urls]
        listed = {server for servers in by_name for server in servers}
        self._is_distinct = {s: known for s, known in self._is_distinct.items() if s in listed}
        return in_order(server for servers in by_name for server in self._each_once(servers))

    def _each_once(self, servers: list[Server]) -> list[Server]:
        """A dual-stack server has an address of each family, and must not count twice.

        So beside IPv4 addresses, an IPv6 one counts once it answers as a boot that none of them is.
        """
        ipv6 = [server for server in servers if server.name.startswith("[")]
        ipv4 = [server for server in servers if server not in ipv6]
        if not (ipv4 and ipv6):
            return servers
        new = [server for server in ipv6 if server not in self._is_distinct]
        boots = dict(zip(new, at_once(self._boot_id, new), strict=True))
        if any(boots.values()):
            known = set(at_once(self._boot_id, ipv4))
            self._is_distinct |= {s: boot not in known for s, boot in boots.items() if boot}
        return [*ipv4, *filter(self._is_distinct.get, ipv6)]

    def _boot_id(self, server: Server) -> str | None:
        with suppress(StepdeckError), server.client(self._keys, _TIMEOUT_S) as client:
            return client.status().boot_id
        return None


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
    return [Server(str(url.copy_with(host=address)), hostname=host) for address in addresses]
