"""`stepdeck policy` over a fleet, and the settings that name one."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from console.session.settings import load_settings
from engine_bridge.client.engine import EngineClient
from tests.console.test_cli import stepdeck  # noqa: F401
from tests.engine_bridge.calls import eventually, free_port
from tests.engine_bridge.client.balancer import balancer

# ruff: noqa: F811


@pytest.fixture(scope="module")
def _shared(start_module_engine):
    return sorted(start_module_engine(live_switch=True) for _ in range(2))


@pytest.fixture
def clients(_shared):
    with EngineClient(_shared[0]) as one, EngineClient(_shared[1]) as other:
        found = one.policy().config
        yield one, other
        for client in (one, other):
            client.set_policy(found)


@pytest.fixture
def urls(clients):
    return [f"--url={client.url}" for client in clients]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("doctor --url a:1 --url b:2", "works on one server, not on a:1, b:2"),
        ("policy show --url a:1 --pods app=a", "--url and --pods are different ways"),
        ("policy show --namespace prod", "--namespace goes with --pods"),
        ("policy set chunk=9 --pods=", "--pods is empty"),
        ("policy show --pods a --pods b", "give one selector"),
        ("policy show --pods a --pod-port 70000", "from 1 to 65535"),
        ("policy show --pods a --namespace ../b", "the name of one namespace"),
        ("policy show --pods a", "name one in KUBECONFIG"),
    ],
)
def test_a_mistake_in_naming_servers(stepdeck, monkeypatch, arguments, message):
    monkeypatch.setenv("KUBECONFIG", "absent")
    code, _, err = stepdeck(*arguments.split())
    assert (code, message in err) == (2, True), err


def test_a_flag_displaces_the_fleet_of_a_weaker_source(stepdeck, monkeypatch):
    monkeypatch.setenv("STEPDECK_URL", "a:1, b:2")
    assert load_settings().fleet().description == "http://a:1, http://b:2"
    code, _, err = stepdeck("run", "quickstart")
    assert (code, "works on one server" in err) == (2, True)
    assert load_settings(dns=["c:3"]).fleet().description == "addresses of c:3"
    assert load_settings(url="a:1?models=x,y").url == "a:1?models=x,y"


def test_a_fleet_is_shown_switched_and_saved(stepdeck, clients, urls, tmp_path):
    (saved := tmp_path / "stepdeck.toml").write_text("step_ms = 20\nstretch = 2\n")
    clients[1].set_policy({"chunk": 300})
    code, out, _ = stepdeck("policy", "show", *urls)
    assert (code, "chunk=300" in out.splitlines()[-1]) == (0, True)
    code, out, err = stepdeck("policy", "set", "decode_priority=paced", "--save", "--json", *urls)
    assert (code, "In force on 2 servers" in err) == (0, True)
    assert [(f"http://{one['server']}", one["outcome"]) for one in json.loads(out)] == [
        (client.url, "switched") for client in clients
    ]
    assert [client.policy().config["decode_priority"] for client in clients] == ["paced"] * 2
    policy = {"decode_priority": "paced", "stretch": 2, "step_ms": "off"}
    assert tomllib.loads(saved.read_text()) == {"policy": policy}


def test_a_dead_server_fails_the_command_and_nothing_is_saved(stepdeck, urls, tmp_path):
    code, out, _ = stepdeck("policy", "show", "--json", *urls, "--url", "127.0.0.1:1")
    assert (code, [one["config"] is None for one in json.loads(out)]) == (4, [True, False, False])
    code, _, err = stepdeck("policy", "set", "chunk=9", "--save", *urls, "--url", "127.0.0.1:1")
    assert (code, "No server was switched: 1 of 3" in err) == (4, True)
    assert (tmp_path / "stepdeck.toml").read_text() == ""


@pytest.mark.parametrize("command", ["policy set chunk=9", "record --duration 0"])
def test_nothing_goes_through_a_balancer(stepdeck, clients, command):
    with balancer([client.url for client in clients]) as url:
        code, _, err = stepdeck(*command.split(), "--url", url)
    assert (code, "--pods" in err) == (4, True)
    assert 9 not in [client.policy().config["chunk"] for client in clients]


def test_a_runners_keys_are_neither_saved_nor_printed(stepdeck, clients, urls, tmp_path):
    with clients[0].lease("switchback", restores=True):
        clients[0].set_policy({"step_ms": 50}, live=True, holder="switchback")
        assert stepdeck("policy", "set", "short_first=3", "--live", "--save", urls[0])[0] == 0
        variables = json.loads(stepdeck("policy", "show", "--env", "--json", urls[0])[1])
    assert tomllib.loads((tmp_path / "stepdeck.toml").read_text()) == {"policy": {"short_first": 3}}
    assert (variables["STEPDECK_STEP_MS"], variables["STEPDECK_SHORT_FIRST"]) == ("off", "3")


def test_a_dead_runners_policy_is_restored_wherever_it_was_left(stepdeck, clients, urls):
    found = clients[1].policy().config
    assert stepdeck("policy", "restore", *urls)[0] == 2
    clients[1]._call(object, "POST", "/lease", body={"holder": "runner", "ttl_s": 1})
    clients[1].set_policy({"chunk": 8})
    eventually(lambda: clients[1].status().lease.expired)
    code, out, _ = stepdeck("policy", "restore", "--json", *urls)
    assert (code, [one["outcome"] for one in json.loads(out)]) == (0, ["unchanged", "switched"])
    assert clients[1].policy().config == found


def test_the_variables_give_a_new_server_the_policy(stepdeck, clients, urls):
    change = {"chunk": 96, "prefill_compute_share": 0.3, "overlap": True, "prefix_caching": False}
    policy = clients[0].set_policy(change).config
    code, out, err = stepdeck("policy", "show", "--env", *urls)
    assert (code, out, "differ in chunk" in err) == (2, "", True)
    clients[1].set_policy(change)
    lines = stepdeck("policy", "show", "--env", *urls)[1].split()
    serve = f"-m console serve --simulate rtx5090-qwen35 --port {(port := free_port())}"
    command = [sys.executable, *serve.split()]
    variables = os.environ | dict(line.split("=") for line in lines)
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Serving" in line for line in server.stderr)
            assert EngineClient(f"127.0.0.1:{port}").status().policy == policy
        finally:
            server.terminate()
