import psutil
import pytest

from engine_bridge.protocol.errors import Unavailable
from tests.engine_bridge import faulty
from tests.engine_bridge.calls import (
    Caller,
    engine_cores,
    eventually,
    finish,
    is_gone,
    refusal,
    stream_events,
)


def test_a_fault_fails_its_requests_and_a_hang_fails_health(start_engine, monkeypatch, tmp_path):
    scheduler = faulty.install(monkeypatch, tmp_path)
    engine = Caller(start_engine(scheduler_cls=scheduler, step_timeout=0.5))
    error = refusal(engine.complete(max_tokens=faulty.RAISES), 500)
    assert (error["code"], "a planted fault" in error["message"]) == ("failed", True)
    *tokens, last = stream_events(engine.complete(max_tokens=faulty.RAISES, stream=True).text)
    assert (len(tokens), last["error"]) == (1, error)

    hung = engine.open(max_tokens=faulty.HANGS)
    eventually(lambda: engine.get("/health").status_code != 200)
    assert "replica 0's step has taken" in refusal(engine.get("/health"), 503)["message"]
    assert "step has taken" in engine.status().notices[0]
    (tmp_path / "go-on").touch()
    assert len(stream_events(finish(hung)[1])) == faulty.HANGS
    assert engine.get("/health").json() == {"status": "ok"}


def test_sigterm_finishes_open_requests_and_refuses_new_ones(launch_engine, fast_cost):
    local = launch_engine(simulate=fast_cost, max_num_seqs=1, shutdown_timeout=600)
    engine = Caller(local.url)
    with engine.open():
        engine.until(running=1)
        waiter = engine.open(max_tokens=50)
        engine.until(waiting=1)
        for process in (psutil.Process(local.pid), *engine_cores(local)):
            process.terminate()  # as a service manager does
        eventually(lambda: engine.get("/health").status_code == 503)
        local.drain()  # as `serve` does on its own signal
        assert "shutting down" in refusal(engine.complete(), 503)["message"]
    assert len(stream_events(finish(waiter)[1])) == 50
    local.wait()
    assert [end.outcome for end in engine.endings()] == ["rejected", "cancelled", "length"]


@pytest.mark.parametrize(("timeout", "signals"), [(0.1, 1), (600, 2)])
def test_requests_that_outlast_the_drain_fail_on_record(launch_engine, timeout, signals):
    local = launch_engine(shutdown_timeout=timeout)
    engine = Caller(local.url)
    stream = engine.open()
    engine.until(running=1)
    local.drain()
    if signals > 1:
        local.cut_short()
    *tokens, last = stream_events(finish(stream)[1])
    assert last["error"]["message"] == "the engine is shutting down"
    assert [(end.outcome, end.output_tokens) for end in engine.endings()] == [
        ("failed", len(tokens))
    ]


def test_a_stopped_api_server_is_woken_to_drain_and_killed_if_it_hangs(launch_engine, monkeypatch):
    monkeypatch.setattr("engine_bridge.client.launch._OVERDUE_SECONDS", 0.1)
    local = launch_engine(shutdown_timeout=600)
    engine, api_server = Caller(local.url), psutil.Process(local.pid)
    family = [api_server, *engine_cores(local)]
    with engine.open():
        engine.until(running=1)
        api_server.suspend()
        local.drain()
        eventually(lambda: engine.get("/health").status_code == 503)
        api_server.suspend()
        monkeypatch.setattr(local._child, "signal", lambda number: None)
        local.cut_short()
        with pytest.raises(Unavailable, match="did not end when its drain was over"):
            local.wait()
    eventually(lambda: all(map(is_gone, family)))


def test_the_only_replicas_death_ends_the_engine_with_the_cause(launch_engine):
    local = launch_engine()
    engine = Caller(local.url)
    whole = engine.open(stream=False)
    engine.until(running=1)
    engine_cores(local)[0].kill()
    code, body = finish(whole)
    assert (code, "replica 0 is down: its process died" in body) == (503, True)
    with pytest.raises(Unavailable, match="the engine has stopped because replica 0 is down"):
        local.wait()
    assert not engine.status().replicas[0].up
    assert "stepdeck:replica_up" in engine.get("/metrics").text
    refusal(engine.post("/policy", json={}), 503)


def test_engine_cores_do_not_outlive_the_api_server(launch_engine):
    local = launch_engine()
    [stepper] = engine_cores(local)
    psutil.Process(local.pid).kill()
    with pytest.raises(Unavailable, match="killed by signal 9"):
        local.wait()
    eventually(lambda: is_gone(stepper))
