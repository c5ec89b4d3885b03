"""Finding servers through a real Kubernetes API server."""

import json
import os

import pytest

from engine_bridge.client.fleet import Server
from engine_bridge.client.pods import PodFleet
from engine_bridge.protocol.errors import BadInput, Unavailable
from tests.console.test_cli import stepdeck  # noqa: F401
from tests.engine_bridge.calls import free_port


def test_pods_in_each_state(cluster, namespace):
    cluster.add_pod(namespace, "ready", "127.0.0.2")
    cluster.add_pod(namespace, "overloaded", "::1", ready=False)
    cluster.add_pod(namespace, "leaving", "127.0.0.4")
    cluster.kubectl(namespace, "delete", "pod", "leaving", "--wait=false")
    cluster.add_pod(namespace, "unplaced")
    cluster.add_pod(namespace, "pulling", "127.0.0.5", phase="Pending")
    cluster.add_pod(namespace, "evicted", "127.0.0.2", phase="Failed")
    cluster.add_pod(namespace, "other", "127.0.0.6", app="qwen")
    with PodFleet("app=llama", namespace) as fleet:
        assert fleet.servers() == [
            Server("http://127.0.0.4:8000", "leaving"),
            Server("http://[::1]:8000", "overloaded"),
            Server("http://127.0.0.2:8000", "ready"),
        ]
        assert fleet.unready == {
            "leaving": "terminating",
            "overloaded": "not ready",
            "unplaced": "pending",
            "pulling": "pending",
        }
        cluster.set_status(namespace, "ready", "127.0.0.9")
        assert fleet.servers()[-1] == Server("http://127.0.0.9:8000", "ready")
    with PodFleet("app in (qwen, gemma),!canary", namespace) as fleet:
        assert [server.name for server in fleet.servers()] == ["other"]


def test_the_port_is_given_named_or_declared(cluster, namespace):
    cluster.add_pod(namespace, "a", "127.0.0.2", ports={"http": 15090, "api": 8470})
    cluster.add_pod(namespace, "b", "127.0.0.3", ports={"http": 8080})
    for port, expected in ((None, [8470, 8080]), (8200, [8200, 8200]), ("api", [8470])):
        with PodFleet("app", namespace, port) as fleet:
            assert [int(server.url.rpartition(":")[2]) for server in fleet.servers()] == expected
    assert "--pod-port" in fleet.unready["b"]


def test_refusals_name_their_cause(cluster, namespace, monkeypatch):
    with pytest.raises(BadInput, match="is not a label selector"):
        PodFleet("app in llama", namespace).servers()
    cluster.kubectl(namespace, "create", "serviceaccount", "nobody")
    powerless = cluster.kubectl(namespace, "create", "token", "nobody").strip()
    for token, message in ((powerless, "grant it with a Role"), ("wrong", r"credentials \(401\)")):
        monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig("nobody", {"token": token})))
        with pytest.raises(BadInput, match=message) as refusal:
            PodFleet("app", namespace).servers()
        assert f"`list` `pods` in the namespace {namespace}" in str(refusal.value)


def test_several_kubeconfigs_and_a_credential_plug_in(cluster, namespace, monkeypatch):
    cluster.add_pod(namespace, "a", "127.0.0.2")
    reply = json.dumps({"status": json.loads(cluster.admin.read_text())["users"][0]["user"]})
    plug_in = {"apiVersion": "client.authentication.k8s.io/v1", "command": "echo", "args": [reply]}
    first = cluster.kubeconfig("cloud", {"exec": plug_in}, namespace)
    paths = [cluster.folder / "absent", first, cluster.admin]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    with PodFleet("app") as fleet:
        assert (fleet.description, len(fleet.servers())) == (f"pods app in {namespace}", 1)


def test_listing_resumes_after_an_outage(cluster, namespace):
    cluster.add_pod(namespace, "a", "127.0.0.2")
    with PodFleet("app", namespace) as fleet:
        found = fleet.servers()
        cluster.stop("kube-apiserver")
        try:
            with pytest.raises(Unavailable, match="cannot list pods"):
                fleet.servers()
        finally:
            cluster.start_api_server()
        assert fleet.servers() == found


def test_a_rollout_over_pods(cluster, namespace, start_engine, stepdeck):  # noqa: F811
    port = free_port()
    pods = ["--pods", "app=llama", "--namespace", namespace, "--pod-port", str(port)]
    pods += ["--admin-key", key := "the-fleets-admin-key"]
    code, _, err = stepdeck("policy", "set", "chunk=64", *pods)
    assert (code, f"there are no pods app=llama in {namespace}" in err) == (4, True)
    for name, address in (("a", "127.0.0.2"), ("b", "127.0.0.3")):
        start_engine(host=address, port=port, admin_key=key)
        cluster.add_pod(namespace, name, address)
    cluster.add_pod(namespace, "loading", "127.0.0.4", ready=False)

    def roll():
        code, out, _ = stepdeck("policy", "set", "chunk=64", "--json", *pods)
        return code, {one["server"]: one["outcome"] for one in json.loads(out)}

    assert roll() == (4, {"a": "switched", "b": "switched", "loading": "starting"})
    cluster.kubectl(namespace, "delete", "pod", "loading", "--wait=false")
    assert roll() == (0, {"a": "unchanged", "b": "unchanged", "loading": "leaving"})


def test_a_recording_names_each_server_by_its_pod(cluster, namespace, start_engine, stepdeck):  # noqa: F811
    port, key = free_port(), "the-fleets-admin-key"
    for name, address in (("a", "127.0.0.2"), ("b", "127.0.0.3")):
        start_engine(host=address, port=port, admin_key=key)
        cluster.add_pod(namespace, name, address, ports={"http": port})
    cluster.add_pod(namespace, "unplaced")
    record = f"record --pods app=llama --namespace {namespace} --admin-key {key} --duration 0"
    code, _, err = stepdeck(*record.split(), "--db", "history.db")
    assert code == 0, err
    query = "SELECT server FROM servers ORDER BY server"
    _, out, _ = stepdeck("query", query, "--db", "history.db", "--json")
    assert json.loads(out) == [{"server": "a"}, {"server": "b"}]
