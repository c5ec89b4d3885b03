"""What the history holds, as plain data. The events themselves are in the protocol."""

from typing import Any, Literal

from msgspec import Struct

RunKind = Literal["recipe", "switchback", "replay", "tune", "capacity", "recording", "import"]
RunState = Literal["running", "finished", "interrupted", "failed"]
# A duplicate is a second name of a server that is recorded. One that has left is no longer listed.
ServerCondition = Literal["connecting", "recording", "failing", "duplicate", "left"]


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
    context: dict[str, Any]  # what a recipe's runner keeps in order to resume and report


class StoredTrial(Struct, kw_only=True):
    cell: str
    arm: str
    repeat: int
    valid: bool
    problems: list[Any] = []
    output_hash: str | None = None
    metrics: dict[str, Any] = {}
    seed: int | None = None
    policy: dict[str, Any] | None = None  # as the server reported it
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


class Alert(Struct, kw_only=True):
    """A time in which a limit was broken or a finding held. `_at` times are on the boot's clock."""

    kind: Literal["limit", "finding", "recorder"]  # the last is about no boot
    title: str  # a boot has one alert of a title at a time
    severity: str
    evidence: str
    cause: str
    remedy: dict[str, Any] = {}  # a change of policy that might mend it
    metric: str | None = None  # these three are a limit's
    threshold: float | None = None
    worst: float | None = None
    server: str | None = None
    boot_id: str = ""
    unix_time: float = 0.0  # when it began
    first_seq: int = 0
    last_seq: int = 0
    started_at: float = 0.0
    seen_at: float = 0.0  # when it last held
    ended_at: float | None = None
    ended_by: Literal["recovery", "restart", "stop"] | None = None  # "stop" is the recorder's

    @property
    def ended_unix(self) -> float | None:
        return None if self.ended_at is None else self.unix_time + self.ended_at - self.started_at


class ServerState(Struct, frozen=True):
    """How the recording of one server goes."""

    url: str
    condition: ServerCondition = "connecting"
    problem: str | None = None
    boot_id: str | None = None


class RecorderState(Struct, frozen=True):
    run_id: int | None = None  # None until a server has answered
    # What is wrong with the file, with the list of servers, or with a server that was named alone.
    problem: str | None = None
    warning: str | None = None  # the latest fault that it got over
    servers: dict[str, ServerState] = {}
