"""Starts a replica set's engine core processes, and kills them on exit."""

import asyncio
import secrets
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory

from engine_bridge.native.engine_core.wire import EngineCoreConfig, Ready
from engine_bridge.native.replicas.cluster import config_for, gather_ranks
from engine_bridge.native.replicas.replica import Replica
from engine_bridge.native.replicas.replica_set import ReplicaSet
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.launch import Cluster, Loading
from engine_bridge.sizing.host import free_memory
from engine_bridge.support.children import spawn

_LEAST_PROCESS_BYTES = 32 * 2**20  # the memory of an engine core with no model


@asynccontextmanager
async def running(
    replica_set: ReplicaSet, origin: float, cluster: Cluster | None
) -> AsyncIterator[Ready]:
    """Yields the first replica's Ready, once all replicas have loaded."""
    children: list[subprocess.Popen[bytes]] = []
    # Lockstep replicas on one machine meet through a private file, which needs no port.
    with TemporaryDirectory(prefix="stepdeck-") as folder:
        try:
            if cluster:
                replica_set.progress(
                    Loading(f"Waiting for {cluster.size - 1} more ranks to join", None)
                )
                links = await gather_ranks(
                    cluster, replica_set.options, replica_set.policy, replica_set.clock
                )
                local = [config_for(cluster, replica_set.options, replica_set.policy, origin)]
            else:
                links, local = {}, _local_configs(replica_set, origin, f"file://{folder}/group")
            for config in local:
                ours, theirs = socket.socketpair()
                with theirs:
                    config.fd = theirs.fileno()
                    children.append(
                        spawn("engine_bridge.native.engine_core.process", config, fds=[config.fd])
                    )
                links[config.replica] = ours, b""
            for index, (link, key) in sorted(links.items()):
                await asyncio.get_running_loop().connect_accepted_socket(
                    partial(_add_replica, replica_set, index, key), link
                )
            yield await replica_set.loaded()
        finally:
            for child in children:
                child.kill()  # an engine core has nothing to save, and may hang
            for child in children:
                child.wait()


def _add_replica(replica_set: ReplicaSet, index: int, key: bytes) -> Replica:
    replica_set.replicas.append(replica := Replica(index, replica_set, replica_set.clock, key))
    return replica


def _local_configs(
    replica_set: ReplicaSet, origin: float, rendezvous: str
) -> list[EngineCoreConfig]:
    if (count := replica_set.options.replicas) > (
        most := max(1, free_memory() // _LEAST_PROCESS_BYTES)
    ):
        raise BadInput(f"replicas: this machine has the memory for {most} at most, not {count}")
    group_key = secrets.token_bytes()
    return [
        EngineCoreConfig(
            options=replica_set.options,
            policy=replica_set.policy,
            replica=index,
            local_replica=index,
            local_replicas=count,
            origin=origin,
            rendezvous=rendezvous,
            group_key=group_key,
        )
        for index in range(count)
    ]
