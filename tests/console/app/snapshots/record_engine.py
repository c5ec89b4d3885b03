"""How engine.json.xz was made: `python -m tests.console.app.snapshots.record_engine`.

It holds a real engine's /status before and during some traffic, and its events. Running this again
changes every live snapshot.
"""

import json
import lzma
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.storage.released.write_history import complete, decoding, running

FLAGS = ("--port", "0", "--simulate", "rtx5090-qwen35", "--kv-tokens", "32768")


def record(url, pool, streams):
    fresh = httpx.get(f"{url}/status").json()
    complete(url, "hello", [3] * 200, 60)
    httpx.post(f"{url}/policy?drain=9", json={"chunk": 2048, "max_num_seqs": 4}).raise_for_status()
    with decoding(url, "impatient", [4] * 300, 500):
        complete(url, "too-long", [4] * 8, 10**6)
    for n in (1, 2, 3):
        streams.enter_context(decoding(url, f"chat-{n}", [10 + n] * 400 * n, 3000))
    for n in range(1, 6):
        time.sleep(1)
        complete(url, f"document-{n}", [20] * 1024 + [20 + n] * 2200 * n, 12)
    streams.enter_context(decoding(url, "chat-4", [14] * 100, 3000))
    pool.submit(complete, url, "latecomer", [15] * 900, 10)
    time.sleep(1)
    busy = httpx.get(f"{url}/status").json()
    page = httpx.get(f"{url}/telemetry", params={"limit": busy["last_seq"]}).json()
    return {"fresh": fresh, "busy": busy, "events": page["events"]}


if __name__ == "__main__":
    with running("serve", *FLAGS) as (_, url), ThreadPoolExecutor() as pool, ExitStack() as streams:
        text = json.dumps(record(url, pool, streams))
    Path(__file__).with_name("engine.json.xz").write_bytes(lzma.compress(text.encode()))
