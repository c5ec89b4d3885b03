"""An operator's whole story on three servers that are never idle, one of them vLLM."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from engine_bridge.protocol.boot import host_and_port
from tests.console.app.conftest import PATIENCE_S, clients, console, db  # noqa: F401
from tests.console.app.test_fleet import choose, policy_of, row
from tests.console.test_cli import stepdeck  # noqa: F401

COST = {"base_ms": 20, "decode_ms": 0.1, "prefill_base_ms": 1, "prefill_token_ms": 0.3}
SLOWED = 2  # the slow server's every cost, as on a throttled GPU
FIX = "step_ms=100"
LIMIT = "ITL p99 under 160 ms"
TICK_S = 0.25


@contextmanager
def traffic(urls):
    """Gives each server's outcomes. The rate is fixed: clients that wait for their replies would
    send less to a canary's slower arm."""
    outcomes, done = defaultdict(list), threading.Event()

    def complete(url, number, user, prompt, tokens):
        body = {"prompt": [2000 + number] * prompt, "max_tokens": tokens, "ignore_eos": True}
        try:
            reply = client.post(f"{url}/v1/completions", json=body | {"user": user})
            outcomes[url].append(reply.json()["usage"]["completion_tokens"] == tokens)
        except (httpx.HTTPError, KeyError, ValueError):
            outcomes[url].append(False)

    def send():
        began = time.monotonic()
        for tick in itertools.count():
            if done.wait(began + tick * TICK_S - time.monotonic()):
                return
            for url in urls:
                if tick % 4 == 0:
                    pool.submit(complete, url, tick, "chat", 16, 14)
                elif tick % 4 == 1:
                    pool.submit(complete, url, tick, "batch", 600, 2)

    fresh_connections = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        httpx.Client(timeout=PATIENCE_S, limits=fresh_connections) as client,
        ThreadPoolExecutor(128) as pool,
    ):
        sending = pool.submit(send)
        try:
            yield outcomes
        finally:
            done.set()
            sending.result()


@contextmanager
def enforcing(urls, history, log):
    flags = [word for url in urls for word in ("--url", url)]
    command = [sys.executable, "-m", "console", "record", *flags, "--enforce", "--live"]
    command += ["--db", history]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as recorder:
        try:
            yield
        finally:
            recorder.terminate()
    assert recorder.returncode == 0, log.read_text()


@pytest.fixture
def third(start_vllm, tmp_path):
    (cost := tmp_path / "vllm.json").write_text(json.dumps(COST))
    with start_vllm(cost=str(cost), live_switch=True) as vllm:
        yield vllm.url


async def test_find_canary_roll_out_restart_and_compare(
    third,
    console,  # noqa: F811
    clients,  # noqa: F811
    launch_engine,
    stepdeck,  # noqa: F811
    tmp_path,
    db,  # noqa: F811
):
    def launch(slowed, **settings):
        cost = tmp_path / f"slowed-{slowed}.json"
        cost.write_text(json.dumps({name: slowed * ms for name, ms in COST.items()}))
        return launch_engine(simulate=cost, live_switch=True, **settings)

    doomed, slow = launch(1), launch(SLOWED).url
    urls = [doomed.url, slow, third]
    log = tmp_path / "record.log"
    with traffic(urls) as outcomes, ExitStack() as never_idle:
        for url in urls:
            never_idle.enter_context(clients.decoding(url, "long", 8000))
        async with console(urls, size=(120, 30), slo=LIMIT) as operator:
            await operator.sees(row(slow, "slow"))
            await operator.sees(row(doomed.url, "up"))
            await operator.sees(row(third, "up"))
            await operator.press("8", then=r"every server[\s\S]*batch caused \d+% of the stall")
            await operator.press("1")
            await choose(operator, slow)
            await operator.sees(f"Slower than its work .*{host_and_port(doomed.url)}")

            await operator.press("r", then="The change: step_ms=")
            await operator.press("c")
            await operator.answer(f"{FIX} --canary 1 --duration 24s --slice 2")
            await operator.press("enter", then=f"Canary: {FIX}")
            # Whether so short a canary is sure depends on the machine, but its estimate does not.
            await operator.sees(rf"Run \d+: ab {FIX}[\s\S]*ITL max .* ms +-\d+")
            assert [policy_of(url)["step_ms"] for url in urls] == [None] * 3

            await operator.press("u", then=f"The change: {FIX}")
            await operator.press("a", then="3 of 3 failed the check")
            await operator.press("v", then="In force on 3 servers")
            await operator.press("s", then="Saved to")
            await operator.press("1", "escape")
            with enforcing(urls, db, log):
                await operator.until(lambda: log.read_text().count("has the policy already") == 3)
                assert all(outcomes[doomed.url])
                os.kill(doomed.pid, signal.SIGKILL)
                await operator.sees(row(doomed.url, "dead"))
                await operator.until(lambda: not all(outcomes[doomed.url]))
                launch(1, port=int(doomed.url.rpartition(":")[2]))
                await operator.sees(row(doomed.url, "up .*step ms 100"))
            assert f"Put the policy on {host_and_port(doomed.url)}: {FIX}" in log.read_text()
            assert [policy_of(url)["step_ms"] for url in urls] == [100] * 3
            run = str(operator.workspace.recording.run_id)
            served = len(outcomes[doomed.url])
            await operator.until(lambda: sum(outcomes[doomed.url][served:]) >= 4)
    assert all(outcomes[slow]) and all(outcomes[third])

    code, out, err = stepdeck("compare", run, "--switch", "last", "--db", str(db), "--json")
    assert code == 0, err
    compared, _ = json.JSONDecoder().raw_decode(out, out.index("{\n"))  # among vLLM's log
    assert {each["tenant"] for each in compared["by_tenant"]} >= {"chat", "batch"}
    assert {each["server"] for each in compared["by_server"]} == set(map(host_and_port, urls))
    (limit,) = compared["limits"]
    before, after = (limit[side]["misses"] / limit[side]["samples"] for side in ("before", "after"))
    assert after < before / 2
    assert stepdeck("compare", run, "--switch", "last", "--db", str(db), "-o", "page.html")[0] == 0
    assert re.search(rf"(?s){FIX}.*By tenant.*By server", (tmp_path / "page.html").read_text())
