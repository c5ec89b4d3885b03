"""Start a fleet's step processes, and see them end."""

import asyncio
import secrets
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory

from engine_bridge.native.replicas.cluster import config_for, gather_ranks
from engine_bridge.native.replicas.fleet import Fleet
from engine_bridge.native.replicas.replica import Replica
from engine_bridge.native.worker.wire import Ready, WorkerConfig
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.launch import Cluster, Loading
from engine_bridge.sizing.host import free_memory
from engine_bridge.support.children import spawn

_LEAST_PROCESS_BYTES = 32 * 2**20  # of a step process with no model


@asynccontextmanager
async def running(fleet: Fleet, origin: float, cluster: Cluster | None) -> AsyncIterator[Ready]:
    """Yields the first replica's Ready, once all replicas have loaded."""
    children: list[subprocess.Popen[bytes]] = []
    # Lockstep replicas on one machine meet through a private file, which needs no port.
    with TemporaryDirectory(prefix="stepdeck-") as folder:
        try:
            if cluster:
                fleet.progress(Loading(f"Waiting for {cluster.size - 1} more ranks to join", None))
                links = await gather_ranks(cluster, fleet.options, fleet.policy, fleet.clock)
                local = [config_for(cluster, fleet.options, fleet.policy, origin)]
            else:
                links, local = {}, _local_configs(fleet, origin, f"file://{folder}/group")
            for config in local:
                ours, theirs = socket.socketpair()
                with theirs:
                    config.fd = theirs.fileno()
                    children.append(
                        spawn("engine_bridge.native.worker.process", config, fds=[config.fd])
                    )
                links[config.replica] = ours, b""
            for index, (link, key) in sorted(links.items()):
                await asyncio.get_running_loop().connect_accepted_socket(
                    partial(_add_replica, fleet, index, key), link
                )
            yield await fleet.loaded()
        finally:
            for child in children:
                child.kill()  # a step process has nothing to save, and may hang
            for child in children:
                child.wait()


def _add_replica(fleet: Fleet, index: int, key: bytes) -> Replica:
    fleet.replicas.append(replica := Replica(index, fleet, fleet.clock, key))
    return replica


def _local_configs(fleet: Fleet, origin: float, rendezvous: str) -> list[WorkerConfig]:
    if (count := fleet.options.replicas) > (most := max(1, free_memory() // _LEAST_PROCESS_BYTES)):
        raise BadInput(f"replicas: this machine has the memory for {most} at most, not {count}")
    group_key = secrets.token_bytes()
    return [
        WorkerConfig(
            options=fleet.options,
            policy=fleet.policy,
            replica=index,
            local_replica=index,
            local_replicas=count,
            origin=origin,
            rendezvous=rendezvous,
            group_key=group_key,
        )
        for index in range(count)
    ]
