"""The tests of `make test-cluster`, which see no cluster but the one that they start."""

import uuid

import pytest

from tests.cluster.kubernetes import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def namespace(cluster, monkeypatch):
    """A new one. KUBECONFIG names the administrator's file."""
    monkeypatch.setenv("KUBECONFIG", str(cluster.admin))
    cluster.kubectl("default", "create", "namespace", name := f"test-{uuid.uuid4().hex[:8]}")
    return name
