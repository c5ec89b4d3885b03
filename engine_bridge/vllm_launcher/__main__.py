"""The process that runs one vLLM for LocalEngine: load, serve, drain, end."""

import math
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

from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.http import NoAnswer, TlsFailure, trust_own_server
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.launch import ApiServerConfig, Ended, Loading, Notice, Serving
from engine_bridge.support.children import LINGER_SECONDS, notifier, read_config, when_parent_leaves
from engine_bridge.support.sockets import bind, local_url
from engine_bridge.vllm_launcher.command import (
    DEVICE_TIMING,
    check_setup,
    command,
    environment,
    should_add_device_timing,
)
from engine_bridge.vllm_launcher.flags import read_flags
from engine_bridge.vllm_plugin import CLOSING_VARIABLE, QUIET_VARIABLE, REFUSAL

_POLL_S = 0.2
_EXIT_S = 8.0  # less than LocalEngine waits for this process
_REMIND_S = 30.0  # between two notices that a stage of the start is still going on
_ANSWER_S = 60.0  # for /status to answer, once vLLM's API server is up
_API_SERVER_UP = "Application startup complete"
# The console and the recorder ask several times a second.
_OUR_POLLS = re.compile(r'"(GET \S*/(status|telemetry)|POST \S*/lease)\b')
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


class _NoDeviceTiming(BadInput):
    """This vLLM does not know the flag for device timing."""


class _Vllm:
    """vLLM's processes, and what their log says."""

    def __init__(
        self, words: list[str], variables: dict[str, str], notify: Callable[[Notice], None]
    ) -> None:
        self.serving = False
        self._notify = notify
        self._stage = "Starting vLLM"
        self._stage_began = self._reminded = time.monotonic()
        self._api_server_up_at = math.inf
        self._errors: deque[str] = deque(maxlen=2)  # the last distinct ones
        self._refusal: str | None = None
        notify(Loading(self._stage, None))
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
            kind: type[StepdeckError] = Unavailable if self.serving else BadInput
            if any("unrecognized arguments" in each and DEVICE_TIMING in each for each in causes):
                kind = _NoDeviceTiming
            raise kind(self._refusal or "\n".join([f"vLLM ended with code {code}", *causes]))

    def answers(self, client: EngineClient) -> bool:
        """Whether the plug-in serves yet. Raises BadInput once it is clear that it never will."""
        try:
            client.status()
        except (NotStepdeck, TlsFailure) as error:
            raise BadInput(f"vLLM has started, but stepdeck cannot use it: {error}") from None
        except Unavailable as error:
            if "cannot record" in str(error):
                raise BadInput(str(error)) from None
            self._keep_waiting(error)
            return False
        return True

    def _keep_waiting(self, error: Unavailable) -> None:
        """Loading may take any time, so only the wait for a server that is up has a limit."""
        now = time.monotonic()
        if not isinstance(error, NoAnswer):
            self._api_server_up_at = min(self._api_server_up_at, now)
        if now - self._api_server_up_at > _ANSWER_S:
            raise BadInput(f"vLLM has started, but its /status failed for {_ANSWER_S:g} s: {error}")
        if now - self._reminded > _REMIND_S:
            self._reminded = now
            self._notify(Loading(f"{self._stage} ({now - self._stage_began:.0f} s so far)", None))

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
            if _OUR_POLLS.search(line):
                continue
            with suppress(OSError):
                print(line, file=sys.stderr, flush=True)
            if REFUSAL in line:
                self._refusal = line.partition(REFUSAL)[2]
            elif _API_SERVER_UP in line:
                self._api_server_up_at = time.monotonic()
            elif (error := _ERROR.search(line)) and "WARNING" not in line:
                if error[0] not in self._errors:
                    self._errors.append(error[0])
            elif not self.serving and (
                stage := next((s for k, s in _STAGES.items() if k in line), None)
            ):
                if stage != self._stage:
                    self._stage, self._stage_began = stage, time.monotonic()
                self._reminded, percent = time.monotonic(), _PERCENT.search(line)
                self._notify(Loading(stage, int(percent[1]) / 100 if percent else None))


def _serve(config: ApiServerConfig, notify: Callable[[Notice], None], folder: Path) -> None:
    server, flags = config.server, read_flags(config.options.vllm_args)
    check_setup(config, flags)
    with bind(server.host, server.port, server.client_timeout, "--host or --port") as probe:
        host, port = probe.getsockname()[:2]
    url = local_url(host, port)
    if certificate := flags.get("--ssl-certfile"):
        url, certificate = url.replace("http", "https", 1), str(Path(certificate).absolute())
        trust_own_server(url, certificate)
    variables = environment(folder, config.policy, server)
    variables[CLOSING_VARIABLE] = str(closing := folder / "closing")
    draining, ending, orphaned = threading.Event(), threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: draining.set())
    signal.signal(signal.SIGINT, lambda *_: ending.set())
    when_parent_leaves(lambda: (orphaned.set(), ending.set()))  # type: ignore[func-returns-value]

    def wait_until(vllm: _Vllm, condition: Callable[[], object]) -> None:
        while not (condition() or ending.wait(_POLL_S)):
            vllm.check_alive()

    def run(*, device_timing: bool) -> None:
        client = EngineClient(url, variables.get("VLLM_API_KEY"), timeout=5)
        words = command(config, flags, port, device_timing=device_timing)
        quiet = {QUIET_VARIABLE: "1"} if device_timing else {}
        vllm = _Vllm(words, variables | quiet, notify)
        try:
            wait_until(vllm, lambda: draining.is_set() or vllm.answers(client))
            if not (draining.is_set() or ending.is_set()):
                vllm.serving = True
                notify(Serving(client.url, certificate))
                wait_until(vllm, draining.is_set)
                closing.touch()
                deadline = time.monotonic() + server.shutdown_timeout
                wait_until(vllm, lambda: time.monotonic() > deadline or client.status().idle)
            notify(Ended())
            if vllm.serving:
                orphaned.wait(LINGER_SECONDS)
        finally:
            client.close()  # vLLM would wait for an open TLS connection
            vllm.stop()

    # Asking vLLM for its flags would import it once more at every start. Trying costs nothing.
    if should_add_device_timing(flags):
        with suppress(_NoDeviceTiming):
            run(device_timing=True)
            return
    run(device_timing=False)


def main() -> None:
    notify = notifier()
    try:
        with TemporaryDirectory(prefix="stepdeck-") as folder:
            _serve(read_config(ApiServerConfig), notify, Path(folder))
    except StepdeckError as error:
        notify(Ended(str(error), bad_input=isinstance(error, BadInput)))


if __name__ == "__main__":
    main()
