"""A bench is a place where trials run: a simulator, an engine or another kind of server."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from recipes.analysis.observation import Observation
from recipes.workloads.calls import Watch
from recipes.workloads.load import Load

IDLE_WAIT_S = 30.0

Changes = list[dict[str, Any]]

# Told what is being waited for. It raises when the run is cancelled.
Say = Callable[[str], None]


@dataclass(frozen=True)
class Reports:
    """What a bench tells its run of, between trials."""

    say: Say
    switched: Callable[[Boot, PolicyEvent], None]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Where a run happens: at `url`, in virtual time, or else on engines that it starts."""

    url: str | None = None
    simulate: str | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)  # under a recipe's [engine]
    flags: dict[str, Any] = field(default_factory=dict)  # engine flags, over a recipe's [engine]
    policy: Policy = field(default_factory=Policy)  # "as found", where no engine is running
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class Identity:
    model: str | None
    device: str | None = None
    simulated: bool = False
    deterministic: bool = False
    url: str | None = None
    max_model_len: int | None = None
    policy: dict[str, Any] | None = None  # as found; trials' changes merge into it
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TrialRecording:
    seen: Observation
    boot: Boot | None = None  # whose events those are
    after: int = 0  # the seq before the trial


class Testbed(Protocol):
    identity: Identity

    def check(self, changes: Changes) -> None:
        """Raise BadInput unless a trial could run under these policy changes."""

    def warm_up(self, load: Load, watch: Watch) -> None: ...

    def play(self, load: Load, changes: Changes, noise_key: str, watch: Watch) -> TrialRecording:
        """Switch, clear the cache and run one trial. A simulation seeds its noise by the key."""


def merged(found: dict[str, Any] | None, changes: Changes) -> Policy:
    policy = Policy.parse(found or {})
    for change in changes:
        policy = policy.merged(change)
    return policy
