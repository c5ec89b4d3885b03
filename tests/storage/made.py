"""Small events and runs, so that each test states only what matters to it."""

import time

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import PrefillSpan, RequestEvent, StepEvent
from engine_bridge.telemetry.metrics import METRICS, metrics_of
from engine_bridge.telemetry.window import Coverage, Window
from storage.inspect.query import run_query
from storage.inspect.windows import StoredWindows


def boot(boot_id="b1", **fields):
    return Boot(**{"boot_id": boot_id, "started_unix": 1e9, "url": "http://127.0.0.1:1"} | fields)


def step(seq=0, *, start=None, ms=10.0, decodes=1, prompts=None, **fields):
    """`prompts` maps request ids to their tokens in this step."""
    start = (seq - 1) / 100 if start is None else start
    prefills = [PrefillSpan(name, 0, tokens) for name, tokens in (prompts or {}).items()]
    usual = {
        "seq": seq,
        "time": start + ms / 1000,
        "step": seq,
        "started_at": start,
        "duration_ms": ms,
        "schedule_ms": 0.05,
        "execute_ms": ms,
        "decode_reqs": decodes,
        "decode_tokens": fields.get("decode_reqs", decodes),
        "decode_context_tokens": 100 * decodes,
        "prefill_reqs": len(prefills),
        "prefill_tokens": sum(span.tokens for span in prefills),
        "output_tokens": decodes,
        "cached_tokens": 0,
        "recomputed_tokens": 0,
        "waiting": 0,
        "running": decodes + len(prefills),
        "kv_used_blocks": 7,
        "kv_group_blocks": [3, 4],
        "retracted": 0,
        "contended": bool(decodes and prefills),
        "prefill_budget": 1024,
        "reason": "unpaced",
        "policy_version": 0,
        "prefills": prefills,
    }
    return StepEvent(**usual | fields)


def steps(first, last):
    return [step(seq) for seq in range(first, last + 1)]


def request(phase, request_id, time, **fields):
    usual = {"step": 0, "prompt_tokens": 20, "max_tokens": 8}
    return RequestEvent(phase=phase, request_id=request_id, time=time, **usual | fields)


def record(history, events, kind="recording", source=None, **fields):
    """A finished run of these events, which are numbered in place. Gives its id and range."""
    run_id = history.runs.create(kind, "test", **fields)
    writer = history.events.writer(run_id, source or boot(f"boot-of-{run_id}"))
    writer.add(events)
    span = writer.flush()
    history.runs.finish(run_id)
    return run_id, span


def rows(history, sql):
    return run_query(history, sql).rows


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def stored_metrics(history, run_id):
    return metrics_of(StoredWindows(history, run_id).whole)


def step_metrics(steps):
    window = Window(covered=(Coverage(0, 1, replicas=len({each.replica for each in steps})),))
    window.add_steps(steps)
    found = metrics_of(window)
    of_steps = [name for name, metric in METRICS.items() if metric.source == "steps"]
    return {name: found[name] for name in (*of_steps, "output_tokens", "retractions")}
