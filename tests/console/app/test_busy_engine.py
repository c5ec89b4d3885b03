"""From a stall to a tested, applied and undone remedy, on an engine that is never idle."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from engine_bridge.client import EngineClient
from engine_bridge.protocol.policy import Policy
from engine_bridge.support.display import time_of_day
from storage.history import History

COST = {"base_ms": 20, "decode_ms": 0.1, "prefill_base_ms": 1, "prefill_token_ms": 0.5}
LIMITS = "ITL max under 300 ms and TTFT max under 100 s"


@contextmanager
def users(engine, clients):
    """One chat that decodes throughout, and one long prompt after another."""
    done = threading.Event()

    def send_documents():
        for number in itertools.count():
            clients.complete(engine.url, f"doc-{number}", prompt=900, tokens=10, user="batch")
            assert not engine.status().held
            if done.is_set():
                return

    with clients.decoding(engine.url, "chat"), ThreadPoolExecutor() as pool:
        sending = pool.submit(send_documents)
        try:
            yield
        finally:
            done.set()
        sending.result()


async def test_stall_replay_switchback_apply_compare_and_undo(
    console, start_engine, clients, tmp_path, db, monkeypatch
):
    (cost := tmp_path / "cost.json").write_text(json.dumps(COST))
    engine = EngineClient(start_engine(simulate=cost, live_switch=True, prefix_caching=False))
    original = Policy(prefix_caching=False).model_dump()
    with users(engine, clients):
        async with console(engine.url, slo=LIMITS) as operator:
            await operator.sees(r"✗ ITL max .*✓ TTFT max")
            await operator.press("8", then="batch caused 100% of the stall time")
            await operator.press("9", then=r"ITL max under 300 ms: met[\s\S]*✗ ITL max over 300")
            await operator.press("enter", then=r"PAUSED[\s\S]*Step time")

            await operator.press("space", "3", then=r"▸ +\d+ ms .* doc-\d")
            await operator.press("a", then=r"change: step_ms=\d+[\s\S]*r  Replay.*\n[\s\S]*s  Sw")
            assert "this one is serving others" in " ".join(operator.text.split())
            await operator.press("e")
            await operator.answer("step_ms=80")
            await operator.press("enter", then=r"The change: step_ms=80[\s\S]*r replay")
            await operator.press("r", then="a fitted simulator")
            await operator.press("enter", then="ab step_ms=80 --replay")
            assert longest_stall(operator).change < -0.5
            assert engine.policy().policy_version == 0

            await operator.press("a", then=r"r replay  s switchback")
            await operator.press("s", then="--slo 'TTFT max under 100000 ms'")
            asked = operator.app.screen.query_one("Input").value
            await operator.answer(asked.replace("--slice 10", "--slice 1.5"))
            await operator.press("enter", then=r"Estimates so far[\s\S]*longest stall .* -\d\d")
            await operator.press("x", then="Cancelled. The policy is as it was")
            await operator.press("enter", then="Run 3: ab step_ms=80 --live")
            assert engine.policy().config == original

            await operator.press("u", then=r"off → 80[\s\S]*v  live .*holding nobody")
            await operator.sees(r"w  drain +holds every new request")
            await operator.press("v", then="Applied")
            assert engine.policy().config["step_ms"] == 80
            await operator.press("c", then=r"Before and after switch \d+ of run 1: step_ms=80")
            await operator.press("u", then=r"Undo: step_ms  80 → off")
            await operator.press("v", then=r"step_ms +off  [\s\S]*Applied")
            assert engine.policy().config == original

            await operator.press("1", then="Step time")
            await operator.press("@")
            await operator.answer("doc-0")
            await operator.press("enter", then=r"Request doc-0[\s\S]*batch")

            # After a sleep, new moments get the new time of day and old ones keep theirs.
            source, real = operator.workspace.source, time.time
            before = source.clock(earlier := source.state.earliest)
            monkeypatch.setattr(time, "time", lambda: real() + 7200)
            await operator.until(lambda: source.clock(source.state.now) == time_of_day(time.time()))
            assert source.clock(earlier) == before
            monkeypatch.setattr(time, "time", real)

    with History(db) as history:
        outcomes = "SELECT DISTINCT outcome FROM requests WHERE run_id = 1 AND outcome IS NOT NULL"
        assert history.database.rows(outcomes) == [("completed",)]
    async with console(run=1, at=before) as operator:
        await operator.sees(rf"REPLAY 1[\s\S]*‖ 1×.* {before}")
    async with console(run=1, at="doc-1") as operator:
        await operator.sees(r"REPLAY 1[\s\S]*Request doc-1")


def longest_stall(operator):
    comparisons = operator.workspace.experiment.result.comparisons
    return next(each for each in comparisons if each.metric == "stall_max_ms")
