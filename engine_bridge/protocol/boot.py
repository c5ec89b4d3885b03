"""A boot: one run of a server from its start to its exit, to which its events belong."""

from typing import Any, Self
from urllib.parse import urlsplit

from msgspec import Struct

from engine_bridge.protocol.events import Event
from engine_bridge.protocol.samples import Sample
from engine_bridge.protocol.status import Status

AnyEvent = Event | Sample


class Boot(Struct, kw_only=True):
    """The events of a boot count their time from `started_unix`."""

    boot_id: str
    started_unix: float
    server: str = "stepdeck"  # or "vllm", "sglang", "llama.cpp", "tgi"
    url: str | None = None  # None where nothing listened: a simulation or an imported log
    model: str | None = None
    device: str | None = None
    simulated: bool = False
    kv_total_blocks: int | None = None
    policy: dict[str, Any] | None = None  # this and the status as they were when first seen
    status: Status | None = None
    # Step fields that this server does not give: NULL in SQL, and a placeholder in a StepEvent.
    missing: list[str] = []

    @property
    def how_to_get_steps(self) -> str:
        """Advice for a server that gives only /metrics; empty where there is none to give."""
        if self.server != "vllm" or self.status:
            return ""
        return "For its steps, start vLLM with the plug-in: `stepdeck serve --vllm PATH`."

    @classmethod
    def of(cls, status: Status, url: str) -> Self:
        return cls(
            boot_id=status.boot_id,
            started_unix=status.started_unix,
            server=status.engine,
            url=without_secrets(url),
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            kv_total_blocks=status.kv_total_blocks,
            policy=status.policy,
            status=status,
        )


def without_secrets(url: str) -> str:
    """The address less its user name, password and query."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
