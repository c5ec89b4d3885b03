"""Replicas across machines: torchrun starts `stepdeck serve` for each, and they join rank 0."""

import asyncio
import hmac
import logging
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable
from typing import Any

import msgspec

from engine_bridge.native.engine_core.wire import BrokenLink, Codec, EngineCoreConfig
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.launch import Cluster
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.children import spawn
from engine_bridge.support.sockets import address, bind, cannot_listen, drop_when_silent

log = logging.getLogger(__name__)

JOIN_SECONDS = 300
SILENCE_SECONDS = 20
MIN_KEY_CHARACTERS = 16
_HANDSHAKE_SECONDS = 30
_NONCE_BYTES = 32
_MAX_GREETING_BYTES = 2**16
# The options that may differ between machines.
_LOCAL_OPTIONS = {"model", "simulate", "device", "threads", "kernels"}
_LOCAL_OPTIONS |= {"kv_cache_memory_bytes", "kv_tokens"}


class Hello(msgspec.Struct):
    rank: int
    settings: dict[str, Any]


class Welcome(msgspec.Struct):
    now: float  # the engine's clock
    refusal: str | None = None


def from_environment(options: EngineOptions, server: ServerOptions) -> Cluster | None:
    """This process's place in a torchrun job of several, if it is in one."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env or int(env["WORLD_SIZE"]) == 1:
        if server.link_port:
            raise BadInput("link_port applies only under torchrun, with several processes")
        return None
    size, store_port = int(env["WORLD_SIZE"]), int(env["MASTER_PORT"])
    if "replicas" in options.model_fields_set and options.replicas != size:
        raise BadInput(f"--replicas is {options.replicas}, but torchrun started {size}; drop it")
    key = server.cluster_key.get_secret_value() if server.cluster_key else ""
    if len(key) < MIN_KEY_CHARACTERS:
        raise BadInput(
            f"replicas under torchrun need a shared secret of {MIN_KEY_CHARACTERS} characters or "
            f"more: set STEPDECK_CLUSTER_KEY alike on every node"
        )
    return Cluster(
        rank=int(env["RANK"]),
        size=size,
        local_rank=int(env["LOCAL_RANK"]),
        local_size=int(env["LOCAL_WORLD_SIZE"]),
        host=env["MASTER_ADDR"],
        store_port=store_port,
        link_port=server.link_port or store_port + 1,
        key=key.encode(),
    )


def config_for(
    cluster: Cluster, options: EngineOptions, policy: Policy, origin: float
) -> EngineCoreConfig:
    return EngineCoreConfig(
        options=options,
        policy=policy,
        replica=cluster.rank,
        local_replica=cluster.local_rank,
        local_replicas=cluster.local_size,
        origin=origin,
        rendezvous=f"tcp://{address(cluster.host, cluster.store_port)}",
        group_key=_derive(cluster.key, b"group"),
    )


def _derive(key: bytes, purpose: bytes) -> bytes:
    return hmac.digest(key, purpose, "sha256")


def _shared_settings(options: EngineOptions, policy: Policy) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude=_LOCAL_OPTIONS) | policy.model_dump()


class _Handshake:
    """Mutual authentication of a link between two ranks.

    Each end sends a fresh nonce, and all that follows is signed with keys made from the secret and
    both nonces. So the secret never travels, and an old conversation cannot be played back.
    """

    def __init__(self, link: socket.socket, *, at_api_server: bool) -> None:
        self._link = link
        self._at_api_server = at_api_server

    async def start(self, secret: bytes, expected: type) -> bytes:
        """Exchange nonces. Returns the key that signs messages after Hello and Welcome."""
        loop = asyncio.get_running_loop()
        ours, theirs = secrets.token_bytes(_NONCE_BYTES), b""
        await loop.sock_sendall(self._link, ours)
        while len(theirs) < _NONCE_BYTES:
            theirs += await self._read(_NONCE_BYTES - len(theirs))
        nonces = ours + theirs if self._at_api_server else theirs + ours
        greeting_key = _derive(secret, b"greeting" + nonces)
        self._codec = Codec[Any](expected, greeting_key, at_api_server=self._at_api_server)
        return _derive(secret, b"link" + nonces)

    async def send(self, message: msgspec.Struct) -> None:
        await asyncio.get_running_loop().sock_sendall(self._link, self._codec.encode(message))

    async def receive(self) -> Any:
        # Byte by byte, so as to take nothing of what follows the greeting.
        for _ in range(_MAX_GREETING_BYTES):
            for message in self._codec.decode(await self._read(1)):
                return message
        raise BrokenLink("its greeting is too long")

    async def _read(self, most: int) -> bytes:
        if data := await asyncio.get_running_loop().sock_recv(self._link, most):
            return data
        raise BrokenLink("it closed the link")


async def gather_ranks(
    cluster: Cluster, options: EngineOptions, policy: Policy, clock: Callable[[], float]
) -> dict[int, tuple[socket.socket, bytes]]:
    """At rank 0: every other rank's link, with its key. Then the port closes."""
    loop = asyncio.get_running_loop()
    links: dict[int, tuple[socket.socket, bytes]] = {}
    settings = _shared_settings(options, policy)
    complete: asyncio.Future[None] = loop.create_future()

    def refusal_of(hello: Hello) -> str | None:
        if hello.rank in links or not 0 < hello.rank < cluster.size:
            return f"rank {hello.rank} is taken or beyond this job's {cluster.size}"
        keys = [key for key in settings if hello.settings.get(key) != settings[key]]
        if keys:
            return f"rank {hello.rank} and rank 0 differ in {', '.join(keys)}; start them alike"
        return None

    async def greet(link: socket.socket, peer: str) -> None:
        handshake = _Handshake(link, at_api_server=True)
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                key = await handshake.start(cluster.key, Hello)
                hello = await handshake.receive()
                refusal = refusal_of(hello)
                await handshake.send(Welcome(clock(), refusal))
        except (BrokenLink, OSError) as error:
            log.warning("refused a replica at %s: %s", peer, error or "it said nothing")
            link.close()
            return
        links[hello.rank] = link, key
        if refusal:
            complete.set_exception(BadInput(refusal))
        elif len(links) == cluster.size - 1:
            complete.set_result(None)

    async def accept(listener: socket.socket) -> None:
        while True:
            link, peer = await loop.sock_accept(listener)
            tasks.append(asyncio.create_task(greet(link, peer[0])))

    with bind(cluster.host, cluster.link_port, SILENCE_SECONDS, "--link-port") as listener:
        try:
            listener.listen()
        except OSError as error:
            raise cannot_listen(cluster.host, cluster.link_port, error, "--link-port") from None
        listener.setblocking(False)
        tasks = [asyncio.create_task(accept(listener))]
        try:
            await asyncio.wait_for(complete, JOIN_SECONDS)
        except TimeoutError:
            missing = sorted(set(range(1, cluster.size)) - links.keys())
            raise Unavailable(
                f"ranks {missing} did not join at {address(cluster.host, cluster.link_port)} "
                f"within {JOIN_SECONDS} s"
            ) from None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    return links


def join(cluster: Cluster, options: EngineOptions, policy: Policy) -> subprocess.Popen[bytes]:
    """At any other rank: start an engine core that is linked to rank 0."""
    with _connect(cluster) as link:
        drop_when_silent(link, SILENCE_SECONDS)
        link.setblocking(False)
        hello = Hello(cluster.rank, _shared_settings(options, policy))
        key, origin = asyncio.run(_introduce(link, cluster.key, hello))
        config = config_for(cluster, options, policy, origin)
        config.fd, config.link_key = link.fileno(), key
        return spawn("engine_bridge.native.engine_core.process", config, fds=[link.fileno()])


def _connect(cluster: Cluster) -> socket.socket:
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            return socket.create_connection((cluster.host, cluster.link_port), _HANDSHAKE_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                where = address(cluster.host, cluster.link_port)
                raise Unavailable(f"rank 0 does not answer at {where}: {error}") from None
            time.sleep(0.2)


async def _introduce(link: socket.socket, secret: bytes, hello: Hello) -> tuple[bytes, float]:
    """The link's key, and our monotonic time when the engine's clock read zero."""
    handshake = _Handshake(link, at_api_server=False)
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            key = await handshake.start(secret, Welcome)
            await handshake.send(hello)
            welcome = await handshake.receive()
    except (BrokenLink, OSError) as error:
        raise BadInput(
            f"rank 0 did not accept this replica ({error}); is STEPDECK_CLUSTER_KEY the same on "
            f"every node?"
        ) from None
    if welcome.refusal:
        raise BadInput(welcome.refusal)
    return key, time.monotonic() - welcome.now
