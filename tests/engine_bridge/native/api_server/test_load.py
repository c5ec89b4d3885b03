import resource
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from engine_bridge.native.replicas.queue_shares import QueueShares
from engine_bridge.protocol.events import StepEvent
from tests.engine_bridge.calls import (
    Caller,
    engine_cores,
    eventually,
    finish,
    refusal,
    stream_events,
)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot_and_pages_by_the_next_step(engine, stream):
    engine.client.set_policy({"max_num_seqs": 1})
    start = engine.status().last_seq
    with engine.open("leaves", stream=stream):
        assert engine.until(running=1).kv_used_blocks > 6000
        waiter = engine.open("waits", [40 + stream], max_tokens=2)
        engine.until(waiting=1)
    assert finish(waiter)[0] == 200
    left, waited = engine.endings(start)
    assert (left.client_id, left.outcome) == ("leaves", "cancelled")
    next_step = engine.events(StepEvent, after=left.seq)[0]
    assert (next_step.prefills[0].request_id, next_step.kv_used_blocks) == (waited.request_id, 1)
    assert engine.until(idle=True).kv_used_blocks == 0


def test_a_full_queue_answers_429_and_records_it(start_engine, fast_cost):
    engine = Caller(start_engine(simulate=fast_cost, max_num_seqs=1, max_queue=1))
    with engine.open(), engine.open():
        engine.until(running=1, waiting=1)
        reply = engine.complete(stream=True)
        assert refusal(reply, 429)["code"] == "queue_full"
        assert reply.headers["retry-after"] == "1"
        assert [end.outcome for end in engine.endings()] == ["rejected"]
    engine.until(idle=True)
    assert engine.complete().status_code == 200


@pytest.mark.parametrize("limit", [{"max_queue": 3}, {"max_queued_tokens": 4000}])
def test_a_flood_does_not_shut_out_a_tenant_under_its_share(start_engine, fast_cost, limit):
    engine = Caller(start_engine(simulate=fast_cost, max_num_seqs=1, live_switch=True, **limit))
    prompt = [1] * 900
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(engine.open(prompt=prompt, user="flood"))
        engine.until(running=1, waiting=3)
        assert engine.complete(prompt, user="small").status_code == 429
        engine.client.set_policy({"fair_share": True}, live=True)
        assert engine.complete(prompt, user="flood").status_code == 429
        stack.enter_context(engine.open(prompt=prompt, user="small"))
        engine.until(waiting=4)


def test_ever_new_tenants_fill_no_more_than_twice_the_queue():
    shares, admitted = QueueShares(), Counter({"flood": 64})
    shares.add("flood", 64)
    for tenant in (name for name in map(str, range(100)) for _ in range(100)):
        if shares.has_room(tenant, 1, admitted.total(), 64, {}):
            shares.add(tenant, 1)
            admitted[tenant] += 1
    assert list(admitted.values()) == [64, 32, 16, 8, 4, 2, 1, 1]


def test_a_thousand_open_streams_work_by_default(engine):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    engine.client.set_policy({"max_num_seqs": 1})
    with engine.open():
        engine.until(running=1)
        streams = [engine.open(max_tokens=1) for _ in range(1000)]
        engine.until(waiting=1000)
    assert all(len(stream_events(finish(stream)[1])) == 1 for stream in streams)


def test_the_step_loop_goes_on_while_the_api_server_is_frozen(launch_engine, fast_cost):
    local = launch_engine(simulate=fast_cost)
    engine, api_server = Caller(local.url), psutil.Process(local.pid)
    [stepper] = engine_cores(local)
    stream = engine.open(max_tokens=1500)  # more reports than a socket's buffer holds
    engine.until(running=1)
    api_server.suspend()
    try:
        start = stepper.num_ctx_switches().voluntary  # it sleeps once in each simulated step
        eventually(lambda: stepper.num_ctx_switches().voluntary > start + 800)
    finally:
        api_server.resume()
    assert len(stream_events(finish(stream)[1])) == 1500


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_clients_that_stop_reading_or_sending_are_dropped(start_engine, fast_cost):
    engine = Caller(start_engine(simulate=fast_cost, client_timeout=1))
    deaf = socket.socket()
    deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    with engine.connect() as mute, engine.connect() as slow:
        deaf.connect(mute.getpeername())
        with engine.open("deaf", connection=deaf):
            mute.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: local")
            slow.sendall(
                b"POST /policy HTTP/1.1\r\nContent-Type: application/json\r\n"
                b"Content-Length: 9\r\n\r\n{"
            )
            assert engine.complete().status_code == 200
            eventually(lambda: ("deaf", "cancelled") in _outcomes(engine))
            assert engine.until(idle=True).kv_used_blocks == 0
        assert finish(slow)[0] == 408
        assert mute.recv(1) == b""


def _outcomes(engine):
    return [(end.client_id, end.outcome) for end in engine.endings()]


SWITCHES = (
    {"admission": "estimate", "overlap": True, "prefill_schedule_interval": 4},
    {"admission": "reserve", "overlap": False, "prefill_compute_share": "auto", "chunk": 128},
    {"admission": "estimate", "overlap": False, "decode_priority": "paced"},
    {"admission": "reserve", "overlap": True, "decode_priority": "off", "chunk": 1024},
)


def test_hang_ups_amid_switches_lose_no_request_token_or_page(start_engine, fast_cost):
    engine = Caller(start_engine(simulate=fast_cost, replicas=2, kv_tokens=8192, max_num_seqs=64))
    # None stands for a client that hangs up on an output of 4,000 tokens.
    lengths = [None if number % 10 == 0 else 1 + number % 15 for number in range(800)]

    def tokens_received(number):
        prompt = [number % 7] * (1 + number % 39) + [number] * 20
        with engine.open(str(number), prompt, max_tokens=lengths[number] or 4000) as connection:
            if lengths[number]:
                return len(stream_events(finish(connection)[1]))
            assert connection.recv(1)
            return None

    with ThreadPoolExecutor(48) as clients:
        replies = [clients.submit(tokens_received, number) for number in range(len(lengths))]
        for turn, reply in enumerate(replies[::100]):
            reply.result()
            engine.client.set_policy(SWITCHES[turn % len(SWITCHES)], drain=60)

    assert [reply.result() for reply in replies] == lengths
    assert engine.until(idle=True).kv_used_blocks == 0
    endings, steps = engine.endings(), engine.events(StepEvent)
    assert sorted((int(end.client_id), end.outcome) for end in endings) == [
        (number, "length" if length else "cancelled") for number, length in enumerate(lengths)
    ]
    assert sum(step.output_tokens for step in steps) == sum(end.output_tokens for end in endings)
    assert len({step.policy_version for step in steps}) > 2
    assert {step.replica for step in steps} == {0, 1}
