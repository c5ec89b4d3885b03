"""Runs one vLLM for LocalEngine, as the edge process runs our engine: load, serve, drain, end."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.launch import EdgeConfig, Ended, Loading, Notice, Serving
from engine_bridge.support.children import LINGER_SECONDS, notifier, read_config, when_parent_leaves
from engine_bridge.support.sockets import bind, local_url
from engine_bridge.vllm_launcher.command import command, environment
from engine_bridge.vllm_plugin import CLOSING_VARIABLE, REFUSAL

_POLL_S = 0.2
_EXIT_S = 8.0  # less than LocalEngine waits for this process
# Words of vLLM's log, and the stage that they begin.
_STAGES = {
    "non-default args": "vLLM is reading the model's configuration",
    "Initializing a V1 LLM engine": "vLLM is starting its engine",
    "Starting to load model": "vLLM is loading the weights",
    "Loading safetensors": "vLLM is loading the weights",
    "Dynamo bytecode transform": "vLLM is compiling the model",
    "KV cache size": "vLLM is making its KV pool",
    "Capturing CUDA graphs": "vLLM is capturing CUDA graphs",
    "Starting vLLM server": "vLLM is starting its API server",
}
_PERCENT = re.compile(r"\b(\d{1,3})%")
# An exception's last line, or argparse's complaint.
_ERROR = re.compile(r"\b(?:[\w.]*(?:Error|Exception)|error): .*|Value error, .*")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Vllm:
    """vLLM's processes, and what their log says."""

    def __init__(
        self, words: list[str], variables: dict[str, str], notify: Callable[[Notice], None]
    ) -> None:
        self.serving = False
        self._notify = notify
        self._errors: deque[str] = deque(maxlen=2)  # the last distinct ones
        self._refusal: str | None = None
        try:
            self._process = subprocess.Popen(
                words,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise BadInput(f"cannot run {words[0]}: {error.strerror}") from None
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def check_alive(self) -> None:
        if self._refusal:
            raise BadInput(self._refusal)
        if (code := self._process.poll()) is not None:
            self._reader.join(1)
            points_above = self._errors and "root cause" in self._errors[-1]
            causes = list(self._errors)[-2 if points_above else -1 :]
            kind = Unavailable if self.serving else BadInput
            raise kind(self._refusal or "\n".join([f"vLLM ended with code {code}", *causes]))

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _read_log(self) -> None:
        assert self._process.stdout
        for raw in self._process.stdout:
            line = _COLOUR.sub("", raw).rstrip()
            if any(route in line for route in ('"GET /status', '"GET /telemetry', '"POST /lease')):
                continue  # the console and the recorder ask several times a second
            with suppress(OSError):
                print(line, file=sys.stderr, flush=True)
            if REFUSAL in line:
                self._refusal = line.partition(REFUSAL)[2]
            elif (error := _ERROR.search(line)) and "WARNING" not in line:
                if error[0] not in self._errors:
                    self._errors.append(error[0])
            elif not self.serving and (
                stage := next((s for k, s in _STAGES.items() if k in line), None)
            ):
                percent = _PERCENT.search(line)
                self._notify(Loading(stage, int(percent[1]) / 100 if percent else None))


def _serve(config: EdgeConfig, notify: Callable[[Notice], None], folder: Path) -> None:
    server = config.server
    with bind(server.host, server.port, server.client_timeout, "--host or --port") as probe:
        host, port = probe.getsockname()[:2]
    words = command(config.options, config.policy, server, port)
    variables = environment(folder, config.policy, server)
    variables[CLOSING_VARIABLE] = str(closing := folder / "closing")
    draining, ending, orphaned = threading.Event(), threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: draining.set())
    signal.signal(signal.SIGINT, lambda *_: ending.set())
    when_parent_leaves(lambda: (orphaned.set(), ending.set()))  # type: ignore[func-returns-value]
    key = variables.get("VLLM_API_KEY")
    client = EngineClient(local_url(host, port), key, timeout=5)

    def wait_until(condition: Callable[[], object]) -> None:
        while not (condition() or ending.wait(_POLL_S)):
            vllm.check_alive()

    notify(Loading("Starting vLLM", None))
    vllm = _Vllm(words, variables, notify)
    try:
        wait_until(lambda: draining.is_set() or _answers(client))
        if not (draining.is_set() or ending.is_set()):
            vllm.serving = True
            notify(Serving(client.url))
            wait_until(draining.is_set)
            closing.touch()
            deadline = time.monotonic() + server.shutdown_timeout
            wait_until(lambda: time.monotonic() > deadline or client.status().idle)
        notify(Ended())
        orphaned.wait(LINGER_SECONDS * vllm.serving)
    finally:
        vllm.stop()


def _answers(client: EngineClient) -> bool:
    try:
        client.status()
    except Unavailable as error:
        if "cannot record" in str(error):
            raise BadInput(str(error)) from None
        return False
    return True


def main() -> None:
    notify = notifier()
    try:
        with TemporaryDirectory(prefix="stepdeck-") as folder:
            _serve(read_config(EdgeConfig), notify, Path(folder))
    except StepdeckError as error:
        notify(Ended(str(error), bad_input=isinstance(error, BadInput)))


if __name__ == "__main__":
    main()
