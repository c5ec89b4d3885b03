"""Reports a long step while it runs.

An engine core takes commands only between two steps, so the API server sends one beforehand, and a
thread answers it.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from engine_bridge.protocol.status import StepInProgress
from engine_bridge.vllm_plugin.wire import LongStep, as_text

LONG_STEP_MS = 200
_POLL_S = 0.1


def next_long_step(step_in_progress: Callable[[], StepInProgress | None]) -> Future[str]:
    """A future of the next long step. vLLM sends a utility's reply when its future is done."""
    reply: Future[str] = Future()

    def watch() -> None:
        step = None
        while not (step and step.elapsed_ms >= LONG_STEP_MS):
            time.sleep(_POLL_S)
            step = step_in_progress()
        reply.set_result(as_text(LongStep(step)))

    threading.Thread(target=watch, name="stepdeck-watchdog", daemon=True).start()
    return reply
