"""How stepdeck's processes start one another.

A child reads its orders from standard input, so keys never show in a process list, and it ends
when that pipe closes, so it never outlives its parent.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from pydantic import SecretStr

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions

T = TypeVar("T")

Progress = Callable[[str, float | None], None]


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


class EdgeConfig(msgspec.Struct):
    """The edge's orders."""

    options: dict[str, Any]
    policy: dict[str, Any]
    server: dict[str, Any]
    cluster: Cluster | None

    @classmethod
    def of(
        cls, options: EngineOptions, policy: Policy, server: ServerOptions, cluster: Cluster | None
    ) -> Self:
        revealed = {
            key: value.get_secret_value() if isinstance(value, SecretStr) else value
            for key, value in server.model_dump(exclude_unset=True).items()
        }
        given = options.model_dump(mode="json", exclude_unset=True)
        return cls(given, policy.model_dump(), revealed, cluster)


class Loading(msgspec.Struct, tag=True):
    text: str
    fraction: float | None


class Serving(msgspec.Struct, tag=True):
    url: str


class Ended(msgspec.Struct, tag=True):
    error: str | None = None
    bad_input: bool = False


Notice = Loading | Serving | Ended


def spawn(
    module: str, orders: msgspec.Struct, *, capture: bool = False, fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run `module`. Unless its output is captured, all of it goes to our standard error."""
    # -P keeps the working folder off the child's path, and with it a checkout run in place.
    root = str(Path(__file__).parents[2])
    start = (
        "import runpy, sys; sys.path.append(sys.argv[2]); "
        "runpy.run_module(sys.argv[1], run_name='__main__')"
    )
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", start, module, root],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if capture else 2,
        stderr=subprocess.PIPE if capture else None,
        pass_fds=fds,
        process_group=0,
    )
    assert child.stdin
    child.stdin.write(msgspec.json.encode(orders) + b"\n")
    child.stdin.flush()
    return child


def read_config(kind: type[T]) -> T:
    if not (line := sys.stdin.buffer.readline()):
        sys.exit(1)
    return msgspec.json.decode(line, type=kind)


def when_parent_leaves(act: Callable[[], object]) -> None:
    """Call `act`, in a thread, once the parent closes our standard input or dies."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        act()

    threading.Thread(target=watch, name="parent", daemon=True).start()
