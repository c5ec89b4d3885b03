"""How an engine's HTTP server is set up."""

import re
from collections.abc import Collection
from ipaddress import ip_address

from pydantic import ByteSize, Field, SecretStr, field_validator

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import DEFAULT_PORT
from engine_bridge.protocol.validation import MAX_SECONDS, Integer, Number, Size, Strict

_SHORTEST_HASH_KEY = 16
_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie", "x-api-key", "api-key")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_usable_key(key: object) -> bool:
    """Whether an HTTP header can carry the key unchanged."""
    return isinstance(key, str) and re.fullmatch("[!-~]+", key) is not None


class ServerOptions(Strict):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to bind."""
    port: Integer = Field(DEFAULT_PORT, ge=0, le=65535)
    """The port to bind; 0 takes a free one."""
    api_key: SecretStr | None = None
    """The bearer key for inference requests."""
    admin_key: SecretStr | None = None
    """The key for policy, cache reset and telemetry. A server with only an API key makes one."""
    hash_key: SecretStr | None = None
    """The secret in recorded prompt hashes. Give servers the same one to compare their hashes."""
    allow_open: bool = False
    """Allow a host other than loopback with no API key: anyone who reaches it can use it."""
    allow_hosts: str = ""
    """Host names, with commas, by which a proxy reaches a loopback engine."""
    live_switch: bool = False
    """Let the policy be switched while requests run, as `policy set --live` and `ab --live` do."""
    tenant_header: str | None = None
    """The header in which a gateway names each request's tenant. The body's `user` then cannot."""
    max_queue: Integer = Field(4096, ge=0)
    """Requests beyond the batch slots and this many more get 429."""
    max_queued_tokens: Integer = Field(2**25, ge=1)
    """Requests get 429 once the open ones and their unsent replies hold this many tokens."""
    max_body_bytes: Size = Field(ByteSize(16 * 2**20), ge=1024)
    """The largest request body, such as 16MiB."""
    client_timeout: Number = Field(60, ge=1, le=86_400)
    """Seconds before a client that stops sending or reading is dropped."""
    step_timeout: Number = Field(30, gt=0, le=MAX_SECONDS)
    """Seconds that one step may take before /health turns unhealthy."""
    shutdown_timeout: Number = Field(30, ge=0, le=MAX_SECONDS)
    """Seconds that open requests get to finish after SIGTERM or SIGHUP."""
    cluster_key: SecretStr | None = None
    """Under torchrun, the secret by which the replicas know each other."""
    link_port: Integer | None = Field(None, ge=1, le=65535)
    """Under torchrun, where replicas join rank 0; by default the port after torchrun's."""

    @field_validator("api_key", "admin_key", "hash_key", "cluster_key", mode="before")
    @classmethod
    def _usable(cls, key: object) -> object:
        # Before pydantic's own check, whose complaint would quote the key.
        if not (key is None or isinstance(key, SecretStr) or is_usable_key(key)):
            raise ValueError("must be text of printable ASCII, not empty and with no spaces")
        return key

    @field_validator("hash_key")
    @classmethod
    def _beyond_guessing(cls, key: SecretStr | None) -> SecretStr | None:
        if key and len(key) < _SHORTEST_HASH_KEY:
            raise ValueError(f"must have {_SHORTEST_HASH_KEY} characters or more")
        return key

    @field_validator("tenant_header")
    @classmethod
    def _a_header(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch("[-_.0-9A-Za-z]+", name):
            raise ValueError(f"must be a header's name, such as X-Tenant, not {name!r:.40}")
        if name and name.lower() in _SECRET_HEADERS:
            raise ValueError(f"{name} holds secrets, and tenants' names are recorded")
        return name

    def check_exposure(self, more_api_keys: Collection[str] = ()) -> None:
        """Not a validator: the host and the key may come from different layers of settings."""
        if not (is_loopback(self.host) or self.api_key or more_api_keys or self.allow_open):
            raise BadInput(
                f"host {self.host} can be reached from other machines; set --api-key "
                "(STEPDECK_API_KEY), or serve anyone with --allow-open (STEPDECK_ALLOW_OPEN=1)"
            )
        if self.admin_key and self.admin_key in (self.api_key, *map(SecretStr, more_api_keys)):
            raise BadInput("the admin key is the API key, which every client has; give another")
