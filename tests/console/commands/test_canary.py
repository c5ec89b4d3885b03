"""`ab --live` over a fleet of running engines, each of which is never idle."""

import json
import shlex
import threading
import time
from contextlib import ExitStack

import psutil
import pytest

from console.session.settings import load_settings
from engine_bridge.protocol.boot import host_and_port
from storage.history import History
from tests.console.test_cli import stepdeck  # noqa: F401
from tests.console.test_run_commands import spawn  # noqa: F401
from tests.engine_bridge.calls import Caller, eventually, free_port
from tests.storage.made import rows

# ruff: noqa: F811


@pytest.fixture(scope="module")
def engines(start_module_engine):
    """Two servers, of which the second has a policy of its own."""
    found = [Caller(start_module_engine(live_switch=True)) for _ in range(2)]
    found[1].client.set_policy({"max_num_seqs": 9})
    with ExitStack() as streams:
        for engine in found:
            streams.enter_context(engine.open())
        yield found


def urls(engines):
    return [f"--url={engine.url}" for engine in engines]


def policies(engines):
    return [engine.status().policy for engine in engines]


def test_one_run_compares_each_server_with_itself_one_at_a_time(engines, stepdeck):
    found = policies(engines)
    words = "ab chunk=100 --live --canary 1 --minutes 0.05 --slice 0.5 --json"
    code, out, err = stepdeck(*words.split(), *urls(engines))
    assert (code, policies(engines)) == (0, found), err
    result = json.loads(out)
    names = sorted(host_and_port(engine.url) for engine in engines)
    assert [(row["server"], row["pairs"]) for row in result["servers"]] == [(n, 3) for n in names]
    assert {each["pairs"] for each in result["comparisons"]} == {3}
    for engine, own in zip(engines, found, strict=True):
        slices = [t for t in result["trials"] if t["server"] == host_and_port(engine.url)]
        assert {t["policy"]["max_num_seqs"] for t in slices} == {own["max_num_seqs"]}
    assert "policies differ in max_num_seqs" in " ".join(result["notes"])
    with History(load_settings().db) as history:
        assert rows(history, "SELECT DISTINCT server FROM trials ORDER BY 1") == [
            (n,) for n in names
        ]
        rollout = history.runs.get(1).context["switchback"]["rollout"]
    assert stepdeck(*shlex.split(rollout)[1:])[0] == 0
    assert [policy["chunk"] for policy in policies(engines)] == [100, 100]
    stepdeck("policy", "set", f"chunk={found[0]['chunk']}", "--live", *urls(engines))


def test_no_server_is_touched_if_one_is_unfit(engines, stepdeck):
    versions, dead = [each.status().policy_version for each in engines], f"127.0.0.1:{free_port()}"
    code, _, err = stepdeck("ab", "chunk=100", "--live", *urls(engines), "--url", dead)
    assert (code, f"{dead}: nothing answers" in err) == (4, True), err
    assert [each.status().policy_version for each in engines] == versions


def test_the_test_goes_on_without_a_server_that_dies(engines, launch_engine, stepdeck):
    doomed = launch_engine(live_switch=True)
    caller, processes = Caller(doomed.url), [psutil.Process(doomed.pid)]
    processes += processes[0].children()

    def kill():
        eventually(lambda: caller.status().lease)
        eventually(lambda: caller.status().policy["chunk"] == 100)
        for process in processes:
            process.kill()

    threading.Thread(target=kill).start()
    words = "ab chunk=100 --live --together --minutes 0.05 --slice 0.5 --json"
    code, out, err = stepdeck(*words.split(), *urls([*engines, doomed]))
    assert code == 0, err
    result = json.loads(out)
    pairs = {row["server"]: (row["pairs"], row["left_out"]) for row in result["servers"]}
    assert pairs.pop(host_and_port(doomed.url))[0] == 0
    assert list(pairs.values()) == [(3, 0), (3, 0)]
    assert "dropped out" in " ".join(result["notes"])


def test_every_server_returns_by_itself_if_the_runner_is_killed(engines, spawn):
    found = policies(engines)
    runner = spawn("ab", "chunk=100", "--live", "--together", "--slice", "60", *urls(engines))
    eventually(lambda: [policy["chunk"] for policy in policies(engines)] == [100, 100])
    runner.kill()
    runner.communicate()
    eventually(lambda: time.sleep(0.25) or not any(each.status().lease for each in engines))
    assert policies(engines) == found
