"""Start an engine as a child process, and stop it."""

import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

import msgspec

from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.children import (
    Cluster,
    EdgeConfig,
    Ended,
    Loading,
    Notice,
    Progress,
    Serving,
    spawn,
)

STOP_SECONDS = 15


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
        progress: Progress | None = None,
        server: ServerOptions | None = None,
        log: Callable[[str], None] | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        server = server or ServerOptions(port=0)
        server.check_exposure()
        self._launch = EdgeConfig.of(options, policy, server, cluster)
        self._progress = progress
        self._log = log
        self._draining = False
        self._last_lines: deque[str] = deque(maxlen=5)
        self._notices: SimpleQueue[Notice] = SimpleQueue()

    @property
    def pid(self) -> int:
        return self._process.pid

    def __enter__(self) -> Self:
        self._process = spawn("engine_bridge.native.edge", self._launch, capture=True)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        threading.Thread(target=self._read_notices, daemon=True).start()
        try:
            while isinstance(notice := self._notices.get(), Loading):
                if self._progress:
                    self._progress(notice.text, notice.fraction)
            if not isinstance(notice, Serving):
                kind = BadInput if notice.bad_input else Unavailable
                raise kind(notice.error or "the engine was stopped while it loaded")
        except BaseException:
            self.stop()
            raise
        self.url = notice.url
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def drain(self) -> None:
        """Refuse new requests and finish the open ones; a second call cuts those short."""
        self._process.send_signal(signal.SIGINT if self._draining else signal.SIGTERM)
        self._draining = True

    def wait(self) -> None:
        """Block until the engine has drained, or raise Unavailable when it fails.

        Its last events can still be read for some seconds, or until `stop`.
        """
        notice = self._notices.get()
        if isinstance(notice, Ended) and notice.error:
            raise Unavailable(notice.error)

    def stop(self) -> None:
        """End the engine now, failing any open request."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _read_notices(self) -> None:
        assert self._process.stdout
        decoder = msgspec.json.Decoder(Notice)
        with self._process.stdout as lines:
            for line in lines:
                self._notices.put(decoder.decode(line))
        code = self._process.wait()
        self._log_reader.join(1)
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        self._notices.put(Ended(error="\n".join([f"the engine {how}", *self._last_lines])))

    def _read_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for raw in lines:
                line = raw.decode(errors="replace").rstrip()
                self._last_lines.append(line)
                if self._log:
                    # A closed terminal must not stop the reading: a full pipe blocks the engine.
                    with suppress(OSError):
                        self._log(line)
