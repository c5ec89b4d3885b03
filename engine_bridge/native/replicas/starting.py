"""Start a fleet's step processes, and see them end."""

import asyncio
import secrets
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory

from engine_bridge.native.replicas.cluster import gather_ranks, orders_for
from engine_bridge.native.replicas.fleet import Fleet
from engine_bridge.native.replicas.replica import Replica
from engine_bridge.native.worker.wire import Ready, WorkerConfig
from engine_bridge.support.children import Cluster, Loading, spawn


@asynccontextmanager
async def running(fleet: Fleet, origin: float, cluster: Cluster | None) -> AsyncIterator[Ready]:
    """Enters, with the first replica's news, once all have loaded."""
    children: list[subprocess.Popen[bytes]] = []
    # Lockstep replicas on one machine meet through a private file, which needs no port.
    with TemporaryDirectory(prefix="stepdeck-") as folder:
        try:
            if cluster:
                fleet.progress(Loading(f"Waiting for {cluster.size - 1} more ranks to join", None))
                links = await gather_ranks(cluster, fleet.options, fleet.policy, fleet.clock)
                local = [orders_for(cluster, fleet.options, fleet.policy, origin)]
            else:
                links, local = {}, _local_orders(fleet, origin, f"file://{folder}/group")
            for orders in local:
                ours, theirs = socket.socketpair()
                with theirs:
                    orders.fd = theirs.fileno()
                    children.append(
                        spawn("engine_bridge.native.worker.process", orders, fds=[orders.fd])
                    )
                links[orders.replica] = ours, b""
            for index, (link, key) in sorted(links.items()):
                await asyncio.get_running_loop().connect_accepted_socket(
                    partial(_enlist, fleet, index, key), link
                )
            yield await fleet.loaded()
        finally:
            for child in children:
                child.kill()  # it has nothing to save, and may hang
            for child in children:
                child.wait()


def _enlist(fleet: Fleet, index: int, key: bytes) -> Replica:
    fleet.replicas.append(replica := Replica(index, fleet, fleet.clock, key))
    return replica


def _local_orders(fleet: Fleet, origin: float, rendezvous: str) -> list[WorkerConfig]:
    group_key = secrets.token_bytes()
    return [
        WorkerConfig(
            options=fleet.options.model_dump(mode="json", exclude_unset=True),
            policy=fleet.policy.model_dump(),
            replica=index,
            local_replica=index,
            local_replicas=fleet.options.replicas,
            origin=origin,
            rendezvous=rendezvous,
            group_key=group_key,
        )
        for index in range(fleet.options.replicas)
    ]
