"""`ab` and `policy set` on an engine that is never idle."""

import json
import os
import signal
import threading
import time

import pytest

from console.cli import main
from recipes.kinds.tuning.traffic import load_traffic
from recipes.runner import engine_testbed
from storage.history import History
from tests.console.test_run_commands import spawn  # noqa: F401
from tests.engine_bridge.calls import Caller, eventually
from tests.storage.made import rows


@pytest.fixture(scope="module")
def _shared(start_module_engine):
    engine, done, replies = Caller(start_module_engine(live_switch=True)), threading.Event(), []

    def chat():
        while not done.is_set():
            replies.append(engine.complete([len(replies)] * 300, max_tokens=2).status_code)

    with engine.open():
        engine.until(running=1)
        (client := threading.Thread(target=chat)).start()
        yield engine
        done.set()
        client.join()
    assert set(replies) == {200}


@pytest.fixture
def engine(_shared):
    found = _shared.status().policy
    yield _shared
    _shared.client.set_policy(found, live=True)


@pytest.fixture
def stepdeck(engine, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STEPDECK_DB", str(tmp_path / "history.db"))
    monkeypatch.setenv("STEPDECK_URL", engine.url)

    def call(command, code=0):
        with pytest.raises(SystemExit) as exited:
            main(command.split() if isinstance(command, str) else command)
        out, err = capsys.readouterr()
        assert (exited.value.code or 0) == code, err
        return json.loads(out) if "--json" in command else " ".join((out + err).split())

    return call


def test_a_switchback_is_a_run_of_slices_that_can_be_shown_and_replayed(engine, stepdeck, tmp_path):
    found = engine.status().policy
    result = stepdeck("ab chunk=100 --live --duration 2.4s --slice 0.6 --json")
    assert (engine.status().policy, engine.status().lease) == (found, None)
    slices = [(t["arm"], t["repeat"], t["policy"]["chunk"]) for t in result["trials"]]
    assert slices == [(a, n, c) for a, c in (("current", 1024), ("chunk=100", 100)) for n in (0, 1)]
    assert stepdeck("show last --json")["comparisons"] == result["comparisons"]
    with History(tmp_path / "history.db") as history:
        sql = "SELECT arm, max(prefill_budget) FROM steps WHERE arm NOT NULL GROUP BY 1"
        assert rows(history, sql) == [("chunk=100", 100), ("current", 1024)]
    assert "cannot be resumed" in stepdeck("run --resume last", code=2)
    before = engine.client.policy()
    assert "Nothing was sent" in stepdeck("ab short_first=3 --replay 1")
    assert engine.client.policy() == before


def test_a_switchback_runs_on_while_it_is_unsettled(engine, stepdeck):
    found = engine.status().policy
    flags = "--minutes 0.01 --slice 0.3 --until-settled --decide-by itl_p99_ms --together"
    result = stepdeck(f"ab chunk=32 --live {flags} --json")
    assert [each["metric"] for each in result["advice"]["chunk=32"]["evidence"]] == ["itl_p99_ms"]
    # One pair was planned. The round that settles it depends on the machine's noise.
    assert len(result["trials"]) // 2 in (8, 12, 20, 32, 48) and engine.status().policy == found
    assert stepdeck("compare last last -f markdown").startswith("## run 1 again against run 1")


def test_a_broken_limit_ends_it_on_the_original_policy(engine, stepdeck):
    found = engine.status().policy
    report = stepdeck(["ab", "chunk=100", "--live", "--slo", "ITL p99 under 1 ms"], code=1)
    assert "stopped because chunk=100 broke a limit" in report
    assert engine.status().policy == found


def test_another_switch_ends_it_and_is_kept(engine, stepdeck):
    found = engine.status().policy

    def interfere():
        eventually(lambda: engine.status().policy["chunk"] == 100)
        engine.client.set_policy({"max_num_seqs": 9}, live=True)

    threading.Thread(target=interfere).start()
    assert "switched from elsewhere" in stepdeck("ab chunk=100 --live --slice 60", code=3)
    assert engine.status().policy == found | {"max_num_seqs": 9}


def test_the_engine_restores_the_policy_of_a_runner_that_is_killed(engine, spawn):  # noqa: F811
    found = engine.status().policy
    runner = spawn("ab", "chunk=100", "--live", "--slice", "60", "--url", engine.url)
    engine.until(policy=found | {"chunk": 100})
    runner.kill()
    runner.communicate()
    eventually(lambda: time.sleep(0.25) or engine.status().lease is None)  # it lasts up to 6 s
    assert engine.status().policy == found


def test_a_runner_that_was_stopped_is_told_that_its_lease_ran_out(engine, spawn):  # noqa: F811
    found = engine.status().policy
    runner = spawn("ab", "chunk=100", "--live", "--slice", "60", "--url", engine.url)
    engine.until(policy=found | {"chunk": 100})
    runner.send_signal(signal.SIGSTOP)
    eventually(lambda: time.sleep(0.25) or engine.status().lease is None)
    runner.send_signal(signal.SIGCONT)
    told = " ".join("".join(map(str, runner.communicate())).split())
    assert ("lease ran out" in told, "elsewhere" in told, runner.returncode) == (True, False, 3)
    assert (engine.status().policy, engine.status().lease) == (found, None)


def test_last_is_the_recording_after_a_simulated_test_of_it(stepdeck):
    stepdeck("record --duration 0.5")
    stepdeck("ab short_first=3 --replay last")
    for command in ("stalls", "findings", "clients", "calibrate"):
        assert stepdeck(f"{command} last") == stepdeck(f"{command} 1")
    assert stepdeck("show last --json")["run_id"] == 2
    assert stepdeck("show last@1h.. --json")["run_id"] == 1
    with History(os.environ["STEPDECK_DB"]) as history:
        assert load_traffic("last", history).run.run_id == 1


@pytest.mark.parametrize("command", ["tune mixed --no-prove", "capacity mixed"])
def test_an_engine_flag_that_the_running_engine_lacks_is_refused(stepdeck, command):
    assert "is fixed when an engine starts" in stepdeck(f"{command} --kv-tokens 999", code=2)


def test_each_way_to_switch_a_busy_engine(engine, stepdeck):
    assert "the engine is busy" in stepdeck("policy set chunk=64", code=4)
    assert "no idle moment in 0.1 s" in stepdeck("policy set chunk=64 --when-idle 0.1", code=4)
    assert "only one of" in stepdeck("policy set chunk=64 --live --drain 5", code=2)
    assert "overlap can change only" in stepdeck("policy set overlap=on --live", code=4)
    assert stepdeck("policy set chunk=64 --live --json")["config"]["chunk"] == 64


def test_a_recipe_that_finds_the_engine_busy_names_the_other_ways(stepdeck, monkeypatch):
    monkeypatch.setattr(engine_testbed, "IDLE_WAIT_S", 0)
    assert "--live, or on a recording of it with --replay" in stepdeck("ab chunk=64", code=4)


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("chunk=8 --slice 5", 2, "--slice applies only with --live"),
        ("chunk=8 --canary 1", 2, "--canary applies only with --live"),
        ("chunk=8 --pods app=a", 2, "--pods applies only with --live"),
        ("chunk=8 --url a:1 --url b:2", 2, "--url may be given several times only with --live"),
        ("chunk=8 --live --canary 0", 2, "--canary must be at least 1"),
        ("chunk=8 --live --canary 1 --together", 2, "which --canary forbids"),
        ("chunk=8 --live --repeats 3", 2, "--repeats does not apply with --live"),
        ("chunk=8 --live --replay 1", 2, "--replay does not apply with --live"),
        ("chunk=8 --replay 1 --simulate a100", 2, "--simulate does not apply with --replay"),
        ("chunk=8 --replay 1 --until-settled", 2, "--until-settled does not apply with --replay"),
        ("chunk=8 --live --decide-by duration_s", 2, "cannot decide by duration_s"),
        ("chunk=8 --decide-by ttft_p50", 2, "did you mean 'ttft_p50_ms'"),
        ("overlap=on --live", 4, "overlap can change only on an idle engine"),
    ],
)
def test_mistakes_are_named(stepdeck, words, code, cause):
    assert cause in stepdeck(f"ab {words}", code=code)
