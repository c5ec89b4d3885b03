"""The API server process: load, serve, drain, end. LocalEngine starts it and reads its notices."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

import uvloop

from engine_bridge.control.access import Guard
from engine_bridge.control.app import make_app
from engine_bridge.control.routes import Control
from engine_bridge.native.api_server.http import serving
from engine_bridge.native.api_server.inference import Inference
from engine_bridge.native.api_server.service import Service
from engine_bridge.native.replicas.replica_set import ReplicaSet
from engine_bridge.native.replicas.starting import running
from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.protocol.launch import SHUTTING_DOWN, ApiServerConfig, Ended, Notice, Serving
from engine_bridge.support.children import LINGER_SECONDS, notifier, read_config, when_parent_leaves
from engine_bridge.support.sockets import bind, local_url


class _Shutdown:
    """Shutdown signal handlers. SIGTERM starts a drain, and may come twice: from the parent and
    from a service manager.
    """

    def __init__(self, replica_set: ReplicaSet, main: asyncio.Task[None]) -> None:
        self.serving = False
        self.orphaned = asyncio.Event()
        self._replica_set = replica_set
        self._main = main

    def drain(self) -> None:
        if not self.serving:
            self.now()
        elif not self._replica_set.closing:
            self._replica_set.close(SHUTTING_DOWN)
            if count := self._replica_set.open_requests:
                logging.warning("Draining (%d open); signal again to stop now", count)

    def parent_left(self) -> None:
        self.orphaned.set()
        self.now()

    def now(self) -> None:
        if self.serving:
            self._replica_set.stop(SHUTTING_DOWN)
        else:
            self._main.cancel()


async def _run(config: ApiServerConfig, notify: Callable[[Notice], None]) -> None:
    server = config.server
    listener = bind(server.host, server.port, server.client_timeout, "--host or --port")
    service = Service(config.options, config.policy, server, notify)
    replica_set, loop, task = (
        service.replica_set,
        asyncio.get_running_loop(),
        asyncio.current_task(),
    )
    assert task
    shutdown = _Shutdown(replica_set, task)
    when_parent_leaves(lambda: loop.call_soon_threadsafe(shutdown.parent_left))
    loop.add_signal_handler(signal.SIGTERM, shutdown.drain)
    loop.add_signal_handler(signal.SIGINT, shutdown.now)
    async with running(replica_set, service.clock.origin, config.cluster) as ready:
        tokenizer = load_tokenizer(ready.folder, ready.info.vocab_size)
        parts = Inference(service, tokenizer), Control(service, service.ring, server), service
        guard = Guard(server, listener.getsockname()[1])
        app = make_app([each for part in parts for each in part.endpoints()], guard)
        async with serving(app, listener, server):
            gc.freeze()
            shutdown.serving = True
            host, port = listener.getsockname()[:2]
            notify(Serving(local_url(host, port)))
            await replica_set.until(lambda: replica_set.closing)
            await replica_set.until(lambda: not replica_set.queued_tokens, server.shutdown_timeout)
            replica_set.stop(SHUTTING_DOWN)
            service.ring.close()
            notify(Ended(replica_set.failure))
            with suppress(TimeoutError):
                await asyncio.wait_for(shutdown.orphaned.wait(), LINGER_SECONDS)


def main() -> None:
    notify = notifier()
    logging.basicConfig(format="%(message)s")
    # Each open stream is a file, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10_240, most))
    loop = uvloop.new_event_loop()
    try:
        loop.run_until_complete(_run(read_config(ApiServerConfig), notify))
    except StepdeckError as error:
        notify(Ended(str(error), bad_input=isinstance(error, BadInput)))
    except asyncio.CancelledError:
        notify(Ended())
    sys.stderr.flush()
    os._exit(0)  # a tokenizer thread may still be at work for a client that has left


if __name__ == "__main__":
    main()
