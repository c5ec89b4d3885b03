"""Start an engine as a child process, and stop it."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

import msgspec

from engine_bridge.client.http import trust_own_server
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.launch import (
    ApiServerConfig,
    Cluster,
    Ended,
    Loading,
    Notice,
    OnLoading,
    Serving,
)
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.sizing.probe import require_torch
from engine_bridge.support.children import Child

STOP_SECONDS = 15
_OVERDUE_SECONDS = 3  # after a drain's time is up, before the engine is taken to hang
_SIGNAL_POLL_S = 0.2
_NOTICES = msgspec.json.Decoder(Notice)


class LocalEngine:
    """An engine that lives as long as the `with` block, and never longer than this process.

    Entering returns once it serves at `url`: a free loopback port, unless `server` says otherwise.
    `progress` is told how loading goes. `log` gets, in a thread, each line that the engine prints.
    """

    url: str

    def __init__(
        self,
        options: EngineOptions,
        policy: Policy,
        progress: OnLoading | None = None,
        server: ServerOptions | None = None,
        log: Callable[[str], None] | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        server = server or ServerOptions(port=0)
        server.check_exposure()
        if options.vllm_args and not options.vllm:
            raise BadInput(f"{options.vllm_args[0]} is a flag for vLLM; name one with --vllm PATH")
        if options.vllm and cluster:
            raise BadInput("vLLM starts its own ranks, so --vllm does not run under torchrun")
        if not (options.vllm or options.simulate):
            require_torch("use a running server, vLLM (--vllm PATH) or the simulator (--simulate)")
        self._config = ApiServerConfig(options, policy, server, cluster)
        self._progress = progress
        self._log = log
        self._ended = False
        self._certificate: str | None = None
        self._notices: SimpleQueue[Notice] = SimpleQueue()

    @property
    def pid(self) -> int:
        return self._child.pid

    def __enter__(self) -> Self:
        module = (
            f"engine_bridge.{'vllm_launcher' if self._config.options.vllm else 'native.api_server'}"
        )
        self._child = Child(module, self._config, self._on_line, self._log, self._exited)
        try:
            while isinstance(notice := self._next_notice(), Loading):
                if self._progress:
                    self._progress(notice.text, notice.fraction)
            if not isinstance(notice, Serving):
                kind = BadInput if notice.bad_input else Unavailable
                raise kind(notice.error or "the engine was stopped while it loaded")
        except BaseException:
            self.stop()
            raise
        self.url, self._certificate = notice.url, notice.certificate
        if self._certificate:
            trust_own_server(self.url, self._certificate)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def drain(self) -> None:
        """Refuse new requests and finish the open ones. Calling it again changes nothing."""
        self._end_by(signal.SIGTERM, self._config.server.shutdown_timeout)

    def cut_short(self) -> None:
        """Fail the open requests now. The last events can still be read."""
        self._end_by(signal.SIGINT, 0)

    def _end_by(self, number: int, allowed_s: float) -> None:
        self._child.signal(number)
        watchdog = threading.Timer(allowed_s + _OVERDUE_SECONDS, self._kill_if_hung)
        watchdog.daemon = True
        watchdog.start()

    def wait(self) -> None:
        """Block until the engine has drained, or raise Unavailable when it fails.

        Its last events can still be read for some seconds, or until `stop`.
        """
        notice = self._next_notice()
        if isinstance(notice, Ended) and notice.error:
            raise Unavailable(notice.error)

    def stop(self) -> None:
        """End the engine now, failing any open request."""
        self._child.stop(STOP_SECONDS)
        if self._certificate:
            trust_own_server(self.url, None)

    def _next_notice(self) -> Notice:
        # Python runs signal handlers in the main thread, which a signal to another does not wake.
        while True:
            with suppress(Empty):
                return self._notices.get(timeout=_SIGNAL_POLL_S)

    def _on_line(self, line: bytes) -> None:
        self._tell(_NOTICES.decode(line))

    def _tell(self, notice: Notice) -> None:
        self._ended |= isinstance(notice, Ended)
        self._notices.put(notice)

    def _kill_if_hung(self) -> None:
        if not self._ended:
            self._tell(Ended("the engine did not end when its drain was over, so it was killed"))
            self._child.kill()

    def _exited(self, child: Child) -> None:
        self._tell(Ended("\n".join([f"the engine {child.how_it_ended}", *child.last_lines])))
