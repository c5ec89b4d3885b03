import re
from collections import defaultdict

import httpx
import pytest

from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.events import StepEvent
from tests.engine_bridge.calls import (
    Caller,
    engine_cores,
    finish,
    refusal,
    stream_events,
)


@pytest.fixture(scope="module")
def pair(start_module_engine, fast_cost):
    """Some steps have drafts, so that under async scheduling one replica plans ahead while another
    waits."""
    lockstep = {"replicas": 2, "lockstep": True, "share_timings": True}
    return Caller(
        start_module_engine(simulate=fast_cost, live_switch=True, draft_tokens=2, **lockstep)
    )


def long_prompts_amid_decodes(engine, **policy):
    """Each replica's steps. One is far ahead in its own count when the other starts."""
    engine.until(idle=True)
    engine.client.set_policy({"chunk": 64, "prefix_caching": False} | policy)
    engine.complete(max_tokens=11)
    with engine.open(), engine.open():
        start = engine.until(running=2).last_seq
        # One request, so that both prompts arrive within a step or two of each other.
        assert engine.complete([[7] * 1024, [8] * 1024], max_tokens=1).status_code == 200
    steps = defaultdict(dict)
    for step in engine.events(StepEvent, start):
        steps[step.replica][step.step] = step
    return steps[0], steps[1]


@pytest.mark.parametrize("overlap", [False, True])
def test_all_replicas_prefill_on_the_same_steps(pair, overlap):
    both = long_prompts_amid_decodes(pair, prefill_schedule_interval=8, overlap=overlap)
    first, second = ([n for n, step in steps.items() if step.prefill_tokens] for steps in both)
    assert len(first) == len(second) == 16
    assert {number % 8 for number in first + second} == {0}
    assert len(set(first) & set(second)) >= 12
    # The same number is the same moment: neither starts a step before the other's last has ended.
    for number in set(first) & set(second):
        assert both[0][number].time > both[1][number - 1].time


def test_a_stream_and_the_metrics_count_accepted_drafts(pair):
    pair.until(idle=True)
    assert len(stream_events(pair.complete(max_tokens=60, stream=True).text)) == 60
    pair.until(idle=True)
    steps, scrape = pair.events(StepEvent), httpx.get(f"{pair.url}/metrics", trust_env=False).text
    series = {
        "drafts": "draft_reqs",
        "draft_tokens": "draft_tokens",
        "accepted_tokens": "accepted_tokens",
    }
    for name, field in series.items():
        values = re.findall(rf"^vllm:spec_decode_num_{name}_total{{.*}} (.*)", scrape, re.MULTILINE)
        assert sum(map(float, values)) == sum(getattr(step, field) for step in steps) > 0


def test_shared_timings_are_the_same_on_every_replica(pair):
    first, second = long_prompts_amid_decodes(pair, prefill_compute_share=0.5, overlap=False)
    together = first.keys() & second.keys()
    assert len({first[number].execute_ms for number in together}) > 1
    assert all(first[number].execute_ms == second[number].execute_ms for number in together)


def test_replicas_stay_in_step_through_live_switches(pair):
    pair.until(idle=True)
    pair.client.set_policy({"chunk": 64, "prefix_caching": False, "overlap": True})
    with pair.open(), pair.open():
        pair.until(running=2)
        for change in ({"prefill_compute_share": 0.5}, {"prefill_schedule_interval": 8}) * 3:
            version = pair.client.set_policy(change, live=True).policy_version
        start = pair.status().last_seq
        assert pair.complete([[7] * 512, [8] * 512], max_tokens=1).status_code == 200
    steps = [step for step in pair.events(StepEvent, start) if step.prefill_tokens]
    assert {(s.replica, s.step % 8, s.policy_version) for s in steps} == {
        (replica, 0, version) for replica in (0, 1)
    }


def test_replicas_rest_and_wake_together_again_and_again(pair):
    for tokens in range(1, 40):
        assert len(pair.tokens([tokens], max_tokens=tokens % 3 + 1)) == tokens % 3 + 1


def test_a_share_needs_shared_timings_and_a_death_stops_all(launch_engine, fast_cost):
    local = launch_engine(simulate=fast_cost, replicas=2, lockstep=True)
    engine = Caller(local.url)
    reply = engine.post("/prefill_fairness", json={"prefill_compute_share": "auto"})
    assert "--share-timings" in refusal(reply, 422)["message"]
    assert "--live-switch" in refusal(engine.post("/policy?live=true", json={}), 409)["message"]
    claim = {"holder": "runner", "ttl_s": 1, "restores": True}
    assert "--live-switch" in refusal(engine.post("/lease", json=claim), 409)["message"]
    streams = engine.open(), engine.open()
    engine.until(running=2)
    engine_cores(local)[1].kill()
    for stream in streams:
        assert "is down" in stream_events(finish(stream)[1])[-1]["error"]["message"]
    with pytest.raises(Unavailable, match=r"lockstep has stopped because replica \d is down"):
        local.wait()
    assert "lockstep has stopped" in refusal(engine.get("/health"), 503)["message"]


def test_a_share_without_shared_timings_is_refused_at_the_start(launch_engine):
    with pytest.raises(BadInput, match="--share-timings"):
        launch_engine(replicas=2, lockstep=True, prefill_compute_share=0.5)
