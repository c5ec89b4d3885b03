"""The config with which a server process starts, and the notices that it sends its parent."""

from collections.abc import Callable

import msgspec

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions

SHUTTING_DOWN = "the engine is shutting down"

# Called with what is being loaded and, where that is known, the fraction of it that is done.
OnLoading = Callable[[str, float | None], None]


class Cluster(msgspec.Struct, frozen=True):
    """This process's place in a torchrun job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str  # rank 0's
    store_port: int  # torchrun's own
    link_port: int
    key: bytes


class ApiServerConfig(msgspec.Struct):
    options: EngineOptions
    policy: Policy
    server: ServerOptions
    cluster: Cluster | None


class Loading(msgspec.Struct, tag=True):
    text: str
    fraction: float | None


class Serving(msgspec.Struct, tag=True):
    url: str
    certificate: str | None = None  # for an https URL, the path of the server's certificate


class Ended(msgspec.Struct, tag=True):
    error: str | None = None
    bad_input: bool = False


Notice = Loading | Serving | Ended
