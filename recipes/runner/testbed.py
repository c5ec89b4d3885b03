"""A testbed is a place where trials run: a simulator, an engine or another kind of server."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.judge.observation import Observation
from recipes.load.workloads.calls import OnFraction
from recipes.load.workloads.load import Load
from recipes.runner.traits import Traits

IDLE_WAIT_S = 30.0

Changes = list[dict[str, Any]]
OnSwitch = Callable[[Boot, PolicyEvent], None]  # gets each switch that a testbed makes


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Where a run happens: at `url`, in virtual time, or else on engines that it starts."""

    url: str | None = None
    simulate: str | None = None
    cost: CostModel | None = None  # where `simulate` is only a label, as for a fit
    engine: EngineOptions = field(default_factory=EngineOptions)  # a recipe's [engine] wins
    flags: dict[str, Any] = field(default_factory=dict)  # engine flags that win over both
    policy: Policy = field(default_factory=Policy)  # of the engines that the run starts
    until_settled: bool = False  # add rounds of repeats while noise leaves the answer open
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    named_urls: tuple[str, ...] = ()  # the user's servers, which get the keys as `url` does


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    """An engine's size limits, for one replica."""

    max_chunk: int
    max_seats: int
    pool_tokens: int
    replicas: int
    fixed_keys: Collection[str] = ()


@dataclass(kw_only=True)
class ServerInfo:
    """What a testbed knows of its server."""

    model: str | None
    device: str | None = None
    simulated: bool = False
    deterministic: bool = False
    url: str | None = None
    max_model_len: int | None = None
    room: EngineLimits | None = None  # other servers do not say
    policy: dict[str, Any] | None = None  # before the run; other servers have only a part
    versions: dict[str, str] = field(default_factory=dict)
    traits: Traits = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Testbed(Protocol):
    identity: ServerInfo

    def check(self, policy: Policy, changes: Changes) -> None:
        """Raise BadInput unless a trial could run under `policy`, which `changes` made."""

    def warm_up(self, load: Load, on_fraction: OnFraction) -> None: ...

    def run_trial(
        self, load: Load, policy: Policy, noise_key: str, on_fraction: OnFraction
    ) -> Observation:
        """Switch, clear the prefix cache and send the load. `noise_key` seeds a simulation."""
