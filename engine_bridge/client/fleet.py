"""A fleet: the servers that a command works on. One server is a fleet of one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import StrEnum
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple, Self

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.http import base_url
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.boot import host_and_port, without_secrets
from engine_bridge.protocol.errors import BadInput


class Server(NamedTuple):
    """What one URL reaches. It keeps its name across restarts."""

    url: str
    pod: str | None = None
    hostname: str | None = None  # the DNS name that led to the address in `url`

    @property
    def name(self) -> str:
        return self.pod or host_and_port(self.url)

    def client(self, keys: Keys, timeout_s: float = 30.0) -> EngineClient:
        """A client that knows the server's certificate by its DNS name. The caller closes it."""
        return EngineClient(self.url, keys.api, keys.admin, timeout_s, hostname=self.hostname)


class Readiness(StrEnum):
    """Why a pod gets no traffic."""

    PENDING = "pending"
    NOT_READY = "not ready"
    TERMINATING = "terminating"
    NO_PORT = "without the port that --pod-port names"


class Fleet(ABC):
    """Servers come and go, so a command that goes on asks again from time to time."""

    # Says how the servers are found, such as "pods app=llama in prod". Recorders whose fleets have
    # the same description watch the same fleet.
    description: str
    # The pods of the last listing that get no traffic, by name. Those that run are servers too.
    unready: Mapping[str, Readiness] = MappingProxyType({})

    @abstractmethod
    def servers(self) -> list[Server]:
        """The present ones, by name. Raises Unavailable if they cannot be listed just now."""

    def close(self) -> None:  # noqa: B027 - most fleets hold nothing open
        """Let go of any connection that listing needed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class UrlFleet(Fleet):
    def __init__(self, urls: Iterable[str]) -> None:
        self._servers = in_order(Server(base_url(url)) for url in urls)
        self.description = ", ".join(without_secrets(server.url) for server in self._servers)

    def servers(self) -> list[Server]:
        return list(self._servers)


def in_order(servers: Iterable[Server]) -> list[Server]:
    """Each server once, by name. Two that differ under one name would be mixed up in a history."""
    ordered = sorted({(s.name, s.url): s for s in servers}.values(), key=lambda s: (s.name, s.url))
    for one, other in pairwise(ordered):
        if one.name == other.name:
            raise BadInput(
                f"{one.url} and {other.url} would both be the server {one.name}; give each "
                "server's own host and port"
            )
    return ordered
