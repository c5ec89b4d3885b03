"""Demo traffic, until interrupted: `python -m recipes.runner.demo URL`.

A few clients that chat, and now and then a long prompt. It stores nothing and switches nothing.
"""

import os
import secrets
import sys
import time
from contextlib import suppress

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import StepdeckError, Unavailable
from engine_bridge.protocol.status import Status
from recipes.load.schema import InjectCell
from recipes.load.targets.http import run_over_http
from recipes.load.workloads.load import synthetic_load
from recipes.runner.engine_testbed import engine_dialect

_STREAMS = 6
_PAUSE_S = 0.2


def demo_cell(status: Status) -> InjectCell:
    """One round of traffic, sized so that all of it fits the engine at once."""
    streams = max(1, min(_STREAMS, status.policy["max_num_seqs"] - 1))
    pool = status.kv_total_blocks * status.kv_block_tokens
    room = min(status.max_model_len, pool // 2)
    share = min(room, pool // (2 * streams))
    long_prompt = min(room - 16, 1536 if status.device == "cpu" else 8192)
    return InjectCell(
        name="demo",
        background=streams,
        background_prompt_tokens=max(1, min(64, share // 4)),
        background_output_tokens={"min": max(1, min(120, share // 4)), "max": min(400, share // 2)},
        after_tokens=48,
        prompt_tokens={"min": max(1, long_prompt // 3), "max": max(1, long_prompt)},
        output_tokens=8,
        qps=0.4,
        count=2,
        background_finish=True,
        temperature=0.8,
    )


def send_traffic(client: EngineClient) -> None:
    parent = os.getppid()

    def stop_with_parent(_: float) -> None:
        if os.getppid() != parent:
            raise KeyboardInterrupt

    while True:
        status = client.status()
        load = synthetic_load(demo_cell(status), secrets.randbits(32))
        workload = load.workload()
        run_over_http(engine_dialect(client, status, load), workload, None, stop_with_parent)
        if not any(call.ending == "completed" for call in workload.calls):
            raise Unavailable(f"the engine served no demo request: {workload.calls[0].error}")
        time.sleep(_PAUSE_S)


if __name__ == "__main__":
    try:
        with (
            suppress(KeyboardInterrupt),
            EngineClient(sys.argv[1], os.environ.get("STEPDECK_API_KEY")) as engine,
        ):
            send_traffic(engine)
    except StepdeckError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
