"""How history.db.xz was made: run by the Python of release 0.1.0 (commit 48a2275).

It uses only commands and HTTP. Ids and wall times differ each time, so the file is kept as it is.
"""

import json
import lzma
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import httpx

STEPDECK = [sys.executable, "-P", "-m", "console"]
TARGET = Path(__file__).resolve().with_name("history.db.xz")

COST = {"base_ms": 8, "decode_ms": 0.271, "prefill_base_ms": 2, "prefill_token_ms": 0.0613}
RECIPE = """
name = "pressure"
repeats = 2
seed = 7
policy = { chunk = 256, admission = "estimate" }
arms = { off = {}, paced = { decode_priority = "paced" } }

[[cells]]
name = "crowded"
kind = "closed"
prompt_tokens = { p10 = 80, p90 = 300 }
shared_prefix_tokens = 64
output_tokens = { p10 = 4, p30 = 90, p90 = 98 }
max_tokens = 100
concurrency = 8
count = 8
slo = { ttft_ms = 400 }

[[cells]]
name = "landing"
kind = "inject"
background = 2
background_prompt_tokens = 32
background_output_tokens = 60
prompt_tokens = 600
output_tokens = 2

[[criteria]]
metric = "stall_max_ms"
expect = "no_worse"
"""
WORKLOAD = """
name = "chat"
[[cells]]
kind = "rate"
prompt_tokens = { p10 = 64, p90 = 1500 }
output_tokens = 16
qps = 10
count = 8
"""


def stepdeck(*arguments):
    assert subprocess.run([*STEPDECK, *arguments], stdout=subprocess.DEVNULL).returncode in (
        0,
        1,
        3,
    )


@contextmanager
def running(*arguments):
    """A command, and the first URL that it prints."""
    with subprocess.Popen([*STEPDECK, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://127\S+", line) for line in process.stderr)
            yield process, next(filter(None, found))[0]
        finally:
            process.terminate()


@contextmanager
def serving(answer):
    """A server that gives `answer(path)`, or 404 for None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = answer(self.path)
            self.send_response(404 if text is None else 200)
            self.end_headers()
            self.wfile.write((text or "").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cost_file(name, **terms):
    Path(name).write_text(json.dumps(COST | terms))
    return name


@contextmanager
def decoding(url, name, prompt, tokens):
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    options = {"json": body, "headers": {"X-Request-Id": name}, "timeout": 600}
    with httpx.stream("POST", f"{url}/v1/completions", **options) as response:
        lines = response.iter_lines()
        next(lines)
        yield lines


def complete(url, name, prompt, tokens):
    with decoding(url, name, prompt, tokens) as lines:
        list(lines)


def recipes():
    Path("recipe.toml").write_text(RECIPE)
    for base_ms in (8, 10):
        terms = {"base_ms": base_ms, "noise": 0.01, "kv_tokens": 960, "transit_ms": 0.5}
        stepdeck("run", "recipe.toml", "--simulate", cost_file(f"base-{base_ms}.json", **terms))


def live_recording():
    with running("serve", "--port", "0", "--simulate", cost_file("live.json")) as (_, url):
        with decoding(url, "reader", [5] * 40, 1000):
            complete(url, "long-prompt", [6] * 3000, 4)
        stepdeck("policy", "set", "decode_priority=paced", "--drain", "30", "--url", url)
        with decoding(url, "writer", [7] * 24, 120) as lines:
            complete(url, "same-prefix", [6] * 2000 + [8] * 900, 6)
            list(lines)
        complete(url, "=too-long", [9] * 8, 10**6)
        last_seq = httpx.get(f"{url}/status").json()["last_seq"]
        lost = range(last_seq - 30, last_seq - 10)

        def lossy(path):
            """The engine's answers, as if `lost` had left the ring before anyone asked."""
            reply = httpx.get(url + path).json()
            if events := reply.get("events"):
                before = [event for event in events if event["seq"] < lost.start]
                kept = before or [event for event in events if event["seq"] >= lost.stop]
                dropped = kept[0]["seq"] - events[0]["seq"]
                reply |= {"events": kept, "next": kept[-1]["seq"], "dropped": dropped}
            return json.dumps(reply)

        with serving(lossy) as relay:
            stepdeck("record", "--url", relay, "--duration", "2", "--label", "before the fix")


def imported_log():
    lines, clock_ms = ["INFO 03-01 10:00:00 engine with config: model='acme/tiny-7b'"], 0
    for step in range(200):
        tokens = 128 * (1 + step // 20) if step % 20 in (0, 1) else 0
        decodes = min(step, 1 + step // 30)
        elapsed_ms = 20 + 0.5 * decodes + 0.05 * tokens + step % 3 * 0.1
        clock_ms += elapsed_ms
        lines.append(
            f"INFO 03-01 10:00:{int(clock_ms / 1000):02} [core.py:349] Iteration({step}): "
            f"{int(tokens > 0)} context requests, {tokens} context tokens, {decodes} generation "
            f"requests, {decodes} generation tokens, iteration elapsed time: {elapsed_ms:.2f} ms"
        )
    Path("vllm.log").write_text("\n".join(lines))
    stepdeck("import", "vllm.log")


def samples():
    scrapes = count(1)

    def vllm(path):
        if path != "/metrics":
            return '{"data": [{"id": "acme/tiny-7b"}]}' if path == "/v1/models" else None
        n = next(scrapes)
        series = {
            "num_requests_running": 2 + n,
            "num_requests_waiting": n % 2,
            "kv_cache_usage_perc": "NaN" if n == 2 else n / 10,
            "prompt_tokens_total": 900 * n,
            "generation_tokens_total": 70 * n * n,
            "request_success_total": 10 * n,
            "num_preemptions_total": n // 3,
            "prefix_cache_queries_total": 900 * n,
            "prefix_cache_hits_total": 225 * n,
        }
        for name, bounds in (
            ("time_to_first_token", (0.1, 1)),
            ("inter_token_latency", (0.01, 0.05)),
        ):
            for bound, seen in zip((*bounds, "+Inf"), (4, 9, 10), strict=True):
                series[f'{name}_seconds_bucket{{le="{bound}"}}'] = seen * n
        return "".join(f"vllm:{name} {value}\n" for name, value in series.items())

    with serving(vllm) as url:
        stepdeck("record", "--url", url, "--duration", "5")


def tuning():
    Path("chat.toml").write_text(WORKLOAD)
    goal = "lowest ITL max with TTFT p99 under 2 s"
    stepdeck("tune", "chat.toml", "--simulate", "live.json", "--goal", goal, "--candidates", "1")


def long_recording():
    """Two replicas, and more events than one block of totals. Its recorder is killed."""
    terms = {"base_ms": 0.5, "decode_ms": 0.125, "prefill_base_ms": 0.5, "prefill_token_ms": 0.004}
    flags = ("--port", "0", "--replicas", "2", "--simulate", cost_file("quick.json", **terms))
    with running("serve", *flags) as (_, url), ThreadPoolExecutor(2) as pool:
        streams = [pool.submit(complete, url, f"stream-{n}", [n] * 16, 8250) for n in (1, 2)]
        for n in range(1, 9):
            time.sleep(0.3)
            complete(url, f"visitor-{n}", [10 + n] * 300 * n, 20)
        for stream in streams:
            stream.result()
        with running("record", "--url", url) as (recorder, _):
            time.sleep(8)
            recorder.kill()
    stepdeck("runs")  # which notices the death


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"STEPDECK_DB": "history.db", "XDG_CONFIG_HOME": folder, "COLUMNS": "500"}
        for write in (recipes, live_recording, imported_log, samples, tuning, long_recording):
            write()
        with closing(sqlite3.connect("history.db")) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        TARGET.write_bytes(lzma.compress(Path("history.db").read_bytes(), preset=9))
