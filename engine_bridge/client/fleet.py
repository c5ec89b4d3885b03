"""A fleet: the servers that a command works on. One server is a fleet of one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from engine_bridge.client.http import base_url
from engine_bridge.protocol.boot import host_and_port, without_secrets


class Server(NamedTuple):
    """What one URL reaches. It keeps its name across restarts."""

    url: str
    pod: str | None = None

    @property
    def name(self) -> str:
        return self.pod or host_and_port(self.url)


class Fleet(ABC):
    """Servers come and go, so a command that goes on asks again from time to time."""

    # Says how the servers are found, such as "pods app=llama in prod". Recorders whose fleets have
    # the same description watch the same fleet.
    description: str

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
        self._servers = sorted({Server(base_url(url)) for url in urls}, key=lambda s: s.name)
        self.description = ", ".join(without_secrets(server.url) for server in self._servers)

    def servers(self) -> list[Server]:
        return list(self._servers)
