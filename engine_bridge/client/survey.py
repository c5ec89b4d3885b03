"""Asks every server of a fleet for its status at once, so that a dead one holds up no other."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from engine_bridge.client.balancers import sole_status
from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.fleet import Fleet, Readiness
from engine_bridge.client.http import NoConnection
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.status import Status

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 64
_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Answering:
    """A server that has a policy, and accepts our admin key."""

    name: str
    client: EngineClient
    status: Status
    pod: str | None = None


@dataclass(frozen=True)
class Unusable:
    """A server whose policy cannot be read."""

    name: str
    error: StepdeckError


class Starting(Unavailable):
    """A pod whose server does not listen yet."""


class Leaving(Unavailable):
    """A pod that is terminating."""


@contextmanager
def survey(fleet: Fleet, keys: Keys) -> Iterator[list[Answering | Unusable]]:
    """Every server and pod, by name. The clients stay open within the block."""
    servers, unready = fleet.servers(), fleet.unready
    if not (servers or unready):
        raise Unavailable(f"there are no {fleet.description}")
    with ExitStack() as stack:
        clients = {s.name: stack.enter_context(s.client(keys, _TIMEOUT_S)) for s in servers}
        names = sorted({*clients, *unready})
        pods = {server.name: server.pod for server in servers}
        yield at_once(lambda n: _ask(n, pods.get(n), clients.get(n), unready.get(n)), names)


def at_once(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        return list(pool.map(call, items))


def _ask(
    name: str, pod: str | None, client: EngineClient | None, readiness: Readiness | None
) -> Answering | Unusable:
    if readiness is Readiness.TERMINATING:
        return Unusable(name, Leaving("the pod is terminating"))
    if client is None:
        kind = Starting if readiness is Readiness.PENDING else BadInput
        return Unusable(name, kind(f"the pod is {readiness}"))
    try:
        status = sole_status(client)
        client.policy()  # /status needs no admin key
    except NotStepdeck:
        cause = "it has no policy, being neither our engine nor vLLM with the plug-in"
        return Unusable(name, NotStepdeck(cause))
    except NoConnection:
        if readiness is Readiness.NOT_READY:
            return Unusable(name, Starting("the pod is not ready, and does not listen"))
        return Unusable(name, NoConnection(f"nothing answers at {client.url}"))
    except StepdeckError as error:
        return Unusable(name, error)
    return Answering(name, client, status, pod)
