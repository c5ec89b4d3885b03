"""How an engine's HTTP front door is set up."""

from pydantic import Field, SecretStr

from engine_bridge.protocol.options import DEFAULT_PORT
from engine_bridge.protocol.validation import Integer, Strict


class ServerOptions(Strict):
    host: str = "127.0.0.1"
    """The address to bind."""
    port: Integer = Field(DEFAULT_PORT, ge=0, le=65535)
    """The port to bind; 0 takes a free one."""
    api_key: SecretStr | None = None
    """Guards inference."""
    admin_key: SecretStr | None = None
    """Guards policy, cache reset and telemetry."""
    allow_open: bool = False
    """Bind beyond loopback without keys."""
    max_queue: Integer = Field(4096, ge=1)
    """Waiting requests beyond this get 429."""
