"""deploy/kubernetes, applied to a real API server."""

import json
import shutil
from pathlib import Path

import pytest

from engine_bridge.client import pods
from engine_bridge.protocol.errors import BadInput, Unavailable
from tests.engine_bridge.calls import eventually

MANIFESTS = Path(__file__).parents[2] / "deploy" / "kubernetes"
RECORDER = "stepdeck-recorder"


@pytest.fixture
def template(cluster, namespace):
    """The recorder's pod, once the manifests are applied."""
    cluster.kubectl(namespace, "apply", "--validate=strict", "-k", str(MANIFESTS))
    deployment = cluster.kubectl(namespace, "get", "deployment", RECORDER, "-o", "json")
    return json.loads(deployment)["spec"]["template"]


def test_the_pod_meets_the_restricted_security_standard(cluster, namespace, template):
    label = "pod-security.kubernetes.io/enforce=restricted"
    cluster.kubectl(namespace, "label", "namespace", namespace, label)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "recorder"}}
    cluster.kubectl(namespace, "create", "-f", "-", given=pod | {"spec": template["spec"]})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.add_pod(namespace, "unguarded")


def test_the_service_account_may_list_pods_and_no_more(cluster, namespace, template):
    def rights(account):
        user = f"--as=system:serviceaccount:{namespace}:{account}"
        listing = cluster.kubectl(namespace, "auth", "can-i", "--list", user)
        return {" ".join(line.split()) for line in listing.splitlines()}

    granted = rights(template["spec"]["serviceAccountName"]) - rights("anybody")
    assert granted == {"pods [] [] [list]"}


def test_those_rights_are_enough_and_needed(cluster, namespace, template, tmp_path, monkeypatch):
    token = cluster.kubectl(namespace, "create", "token", template["spec"]["serviceAccountName"])
    (tmp_path / "token").write_text(token)  # the files and variables that a kubelet gives a pod
    (tmp_path / "namespace").write_text(namespace)
    shutil.copy(cluster.certificate, tmp_path / "ca.crt")
    monkeypatch.setattr(pods, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.delenv("KUBECONFIG")
    cluster.add_pod(namespace, "a", "127.0.0.2")
    flags = dict(word.split("=", 1) for word in template["spec"]["containers"][0]["args"])
    with pytest.raises(BadInput, match="`list` `pods` in the namespace default"):
        pods.PodFleet(flags["--pods"], "default").servers()
    with pods.PodFleet(flags["--pods"]) as fleet:

        def refusal():
            try:
                fleet.servers()
            except Unavailable as error:  # not BadInput: a recorder goes on with the pods it has
                return str(error)

        assert [server.name for server in fleet.servers()] == ["a"]
        cluster.kubectl(namespace, "delete", "rolebinding", RECORDER)
        assert "grant it with a Role" in eventually(refusal)
