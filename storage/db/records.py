"""What the history holds, as plain data. The events themselves are in the protocol."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from msgspec import Struct

from engine_bridge.protocol.events import Event
from engine_bridge.protocol.samples import Sample
from engine_bridge.protocol.status import Status

RunKind = Literal["recipe", "recording", "import"]
RunState = Literal["running", "finished", "interrupted", "failed"]
AnyEvent = Event | Sample


class Boot(Struct, kw_only=True):
    """One life of an engine. Its events count their time from `started_unix`."""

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

    @classmethod
    def of(cls, status: Status, url: str) -> Self:
        return cls(
            boot_id=status.boot_id,
            started_unix=status.started_unix,
            url=without_secrets(url),
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            kv_total_blocks=status.kv_total_blocks,
            policy=status.policy,
            status=status,
        )


class Range(Struct, frozen=True):
    """A boot's events from `first_seq` to `last_seq`, both included. It may be empty."""

    boot_id: str
    first_seq: int
    last_seq: int


class EventGap(Struct, frozen=True):
    """Events that were never stored. With no `last_seq`, nobody knows how many followed."""

    boot_id: str
    first_seq: int
    last_seq: int | None


class Run(Struct, kw_only=True):
    run_id: int
    kind: RunKind
    name: str
    label: str | None
    state: RunState
    note: str | None  # why it was interrupted or failed, or what an import left out
    verdict: str | None
    started_unix: float
    ended_unix: float | None
    model: str | None
    device: str | None
    simulated: bool
    url: str | None
    seed: int | None
    recipe: dict[str, Any] | None
    policy: dict[str, Any] | None
    versions: dict[str, str]
    context: dict[str, Any]  # its owner's own notes, such as a policy to restore


class StoredTrial(Struct, kw_only=True):
    cell: str
    arm: str
    repeat: int
    valid: bool
    problems: list[Any] = []
    output_hash: str | None = None
    metrics: dict[str, Any] = {}
    seed: int | None = None
    policy: dict[str, Any] | None = None  # as read back
    detail: dict[str, Any] = {}  # whatever else its runner needs to resume and explain
    ranges: list[Range] = []
    trial_id: int = 0  # given when it is stored


class ClientRequest(Struct, kw_only=True, gc=False):
    """A request as its sender saw it. Latencies count from when it was due."""

    client_id: str  # the X-Request-Id, which joins it to the engine's events; unique in a trial
    role: str | None = None  # such as "background" or "injected"
    due_s: float  # since the trial began
    send_delay_ms: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    itl_max_ms: float | None = None
    e2e_ms: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    max_tokens: int | None = None
    outcome: str  # completed, cancelled, rejected, failed, timeout, oom, unsupported, zero_output
    error: str | None = None
    prompt_hash: str | None = None
    output_hash: str | None = None


class RecorderState(Struct, frozen=True):
    run_id: int | None = None  # None until the engine has answered
    boot_id: str | None = None
    stored_seq: int = 0
    problem: str | None = None  # what keeps it from recording just now


def without_secrets(url: str) -> str:
    """The address less its user name, password and query."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
