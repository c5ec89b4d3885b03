"""A fleet of the Kubernetes pods that match a label selector. It needs only to list pods."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SERVICE_ACCOUNT, SingleConfig
from lightkube.models.core_v1 import Container, PodStatus
from lightkube.resources.core_v1 import Pod

from engine_bridge.client.fleet import Fleet, Readiness, Server, in_order
from engine_bridge.client.http import error_message
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.options import DEFAULT_PORT

_VLLM_PORT = 8000
_USUAL_PORTS = (DEFAULT_PORT, _VLLM_PORT)
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_PAGE_PODS = 500
# What lightkube lets through from a kubeconfig, or a credential plug-in, that is not as it expects.
_BAD_CONFIG = (ConfigError, OSError, ValueError, LookupError, TypeError, AttributeError)


class PodFleet(Fleet):
    """`port` is a number, or the name of a container's port; with None each pod's is guessed.

    A pod that is not ready, or is terminating, is a server as long as it runs: an overloaded one
    fails its probe, and one that drains still serves.
    """

    def __init__(
        self, selector: str, namespace: str | None = None, port: int | str | None = None
    ) -> None:
        if namespace is not None and not _NAMESPACE.fullmatch(namespace):
            raise BadInput(f"--namespace needs the name of one namespace, not {namespace!r}")
        self._selector = selector.strip()
        self._port = port
        self._has_listed = False
        self._client = _connect(namespace)
        self._namespace = str(self._client.namespace).strip()
        self._api = f"the Kubernetes API at {self._client.config.cluster.server}"
        self.description = f"pods {self._selector} in {self._namespace}"

    def servers(self) -> list[Server]:
        servers, unready = [], {}
        for pod in self._list():
            if not (pod.metadata and pod.metadata.name and pod.spec and pod.status):
                continue
            name, address = pod.metadata.name, pod.status.podIP
            if pod.status.phase in ("Succeeded", "Failed"):  # its address may be another's by now
                continue
            port = self._port_of(pod.spec.containers)
            has_started = bool(address) and pod.status.phase != "Pending"
            if address and has_started and port:
                host = f"[{address}]" if ":" in address else address
                servers.append(Server(f"http://{host}:{port}", pod=name))
            if pod.metadata.deletionTimestamp:
                unready[name] = Readiness.TERMINATING
            elif not has_started:
                unready[name] = Readiness.PENDING
            elif not port:
                unready[name] = Readiness.NO_PORT
            elif not _is_ready(pod.status):
                unready[name] = Readiness.NOT_READY
        self.unready = unready
        return in_order(servers)

    def close(self) -> None:
        self._client.close()

    def _list(self) -> list[Pod]:
        try:
            # A key with no value goes to the API as it is, so any selector of kubectl's works.
            labels: dict[str, Any] = {self._selector: None}
            listing = self._client.list(
                Pod, namespace=self._namespace, labels=labels, chunk_size=_PAGE_PODS
            )
            pods = list(listing)
        except ApiError as error:
            raise self._refusal(error.response) from None
        except (httpx2.HTTPError, *_BAD_CONFIG) as error:
            raise Unavailable(f"cannot list pods through {self._api}: {error}") from None
        self._has_listed = True
        return pods

    def _refusal(self, response: httpx2.Response) -> StepdeckError:
        code, said = response.status_code, error_message(response.content)
        right = f"the right to `list` `pods` in the namespace {self._namespace}"
        messages = {
            400: f"--pods {self._selector!r} is not a label selector: {said}",
            401: f"{self._api} does not accept the credentials (401); renew those of the "
            f"kubeconfig or the service account, which needs {right}",
            403: f"--pods needs {right}; grant it with a Role and a RoleBinding ({said})",
        }
        message = messages.get(code, f"{self._api} answered {code}: {said}")
        # What worked once may work again, as when a token is renewed or a Role is applied anew.
        is_lasting = code in messages and not self._has_listed
        return BadInput(message) if is_lasting else Unavailable(message)

    def _port_of(self, containers: Sequence[Container]) -> int | None:
        if isinstance(self._port, int):
            return self._port
        declared = [port for container in containers for port in container.ports or ()]
        by_name = {port.name: port.containerPort for port in declared}
        if self._port:
            return by_name.get(self._port)
        usual = [port.containerPort for port in declared if port.containerPort in _USUAL_PORTS]
        return usual[0] if usual else by_name.get("http", _VLLM_PORT)


def _is_ready(status: PodStatus) -> bool:
    return not any(one.type == "Ready" and one.status != "True" for one in status.conditions or ())


def _connect(namespace: str | None) -> Client:
    try:
        config = _config()
        # lightkube refuses this version of credential plug-in, whose reply has the same shape.
        if config.user and config.user.exec and config.user.exec.apiVersion.endswith("/v1"):
            config.user.exec.apiVersion += "beta1"
        if config.user is None:
            raise ConfigError(f"the context {config.context_name} has no user")
        return Client(config, namespace=namespace)
    except yaml.YAMLError:  # its message would quote the file, which holds credentials
        raise BadInput("--pods cannot read the kubeconfig: it is not valid YAML") from None
    except _BAD_CONFIG as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadInput(f"--pods cannot use the kubeconfig or service account: {cause}") from None


def _config() -> SingleConfig:
    """In kubectl's order: the files in KUBECONFIG, or ~/.kube/config, then the service account."""
    named = os.environ.get("KUBECONFIG")
    paths = [Path(path).expanduser() for path in (named or DEFAULT_KUBECONFIG).split(os.pathsep)]
    files = [KubeConfig.from_file(path) for path in paths if path.is_file()]
    if not files:
        if named or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise ConfigError(f"there is no {named or DEFAULT_KUBECONFIG}; name one in KUBECONFIG")
        files = [KubeConfig.from_service_account(SERVICE_ACCOUNT)]
    current = next((file.current_context for file in files if file.current_context), None)
    home = next((file for file in files if current in file.contexts), files[0])
    if (config := home.get(current)) is None:
        raise ConfigError("it has no current context")
    return config
