"""A real kube-apiserver and etcd on loopback. No kubelet runs, so the tests make pods by hand."""

import json
import secrets
import shutil
import subprocess
import time

import httpx
import pytest

from tests.engine_bridge.calls import eventually, free_port


def program(name):
    return shutil.which(name) or pytest.fail(f"no {name} on PATH; see `make test-cluster`")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.certificate = folder / "certs" / "apiserver.crt"
        self._etcd_url = f"http://127.0.0.1:{free_port()}"
        self._token = secrets.token_hex()
        self._processes = {}
        self.admin = self.kubeconfig("admin", {"token": self._token})

    def start(self):
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", "sa.key", "2048"], cwd=self.folder, check=True)
        peer = f"http://127.0.0.1:{free_port()}"
        self._spawn(
            "etcd",
            f"--data-dir etcd --unsafe-no-fsync --listen-client-urls {self._etcd_url} "
            f"--advertise-client-urls {self._etcd_url} --listen-peer-urls {peer} "
            f"--initial-advertise-peer-urls {peer} --initial-cluster default={peer}",
        )
        self.start_api_server()

    def start_api_server(self):
        process = self._spawn(
            "kube-apiserver",
            f"--etcd-servers {self._etcd_url} --bind-address 127.0.0.1 --secure-port {self.port} "
            "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certs "
            "--token-auth-file tokens.csv --authorization-mode RBAC "
            "--service-account-key-file sa.key --service-account-signing-key-file sa.key "
            "--service-account-issuer https://127.0.0.1 --disable-admission-plugins ServiceAccount",
        )

        def is_ready():
            assert process.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
            time.sleep(0.3)
            url = f"https://127.0.0.1:{self.port}/readyz"
            try:
                return httpx.get(url, verify=False, trust_env=False).is_success
            except httpx.TransportError:
                return False

        eventually(is_ready)

    def stop(self, *names):
        for name in names or list(self._processes):
            process = self._processes.pop(name)
            process.kill()
            process.wait()

    def kubeconfig(self, name, user, namespace="default"):
        server = f"https://127.0.0.1:{self.port}"
        cluster = {"server": server, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": name, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": context}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return path

    def kubectl(self, namespace, *words, given=None):
        own = [f"--kubeconfig={self.admin}", f"--cache-dir={self.folder / 'cache'}"]
        command = [program("kubectl"), *own, "-n", namespace, *words]
        text = json.dumps(given) if given else ""
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def add_pod(self, namespace, name, address=None, *, app="llama", ports=None, **status):
        """`ports` are by name. With no address the pod stays pending."""
        declared = [{"name": key, "containerPort": port} for key, port in (ports or {}).items()]
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            # The finalizer keeps a deleted pod terminating, as a kubelet would for a while.
            "metadata": {"name": name, "labels": {"app": app}, "finalizers": ["test.io/hold"]},
            "spec": {"containers": [{"name": "server", "image": "none", "ports": declared}]},
        }
        self.kubectl(namespace, "create", "-f", "-", given=pod)
        if address:
            self.set_status(namespace, name, address, **status)

    def set_status(self, namespace, name, address, phase="Running", ready=True):
        status = {"phase": phase, "podIP": address, "podIPs": [{"ip": address}]}
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
        self.kubectl(namespace, "patch", "pod", name, *patch)

    def _spawn(self, name, flags):
        with (self.folder / f"{name}.log").open("a") as log:
            command = [program(name), *flags.split()]
            self._processes[name] = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log
            )
        return self._processes[name]
