"""Trials on a running stepdeck engine, which is leased, switched and left as it was found."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.following import RingFollower
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.errors import Busy, StepdeckError, Unavailable
from engine_bridge.protocol.events import PolicyEvent, RequestEvent
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.protocol.status import Status
from recipes.judge.observation import Observation
from recipes.load.targets.dialect import USUAL_OPTIONS, Option, RequestFormat
from recipes.load.targets.http import run_over_http
from recipes.load.workloads.calls import OnFraction
from recipes.load.workloads.load import Load
from recipes.load.workloads.prompts import Renderer, new_salt
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import IDLE_WAIT_S, Changes, EngineLimits, OnSwitch, ServerInfo
from recipes.runner.traits import changed_traits, engine_traits, replica_pool_tokens

T = TypeVar("T")

LEASE_WAIT_S = 8.0  # long enough for a dead runner's lease to run out
RESTORE_DRAIN_S = 60.0

LEASE_RAN_OUT = "this runner's lease ran out, as it was stopped or cut off from the engine"

_RETRY_S = 0.05
_POLL_S = 1.0
_PAGE_EVENTS = 2000  # decoding a page holds up the load generator
_LAST_EVENTS_WAIT_S = 60.0
_SWITCH_LOOKBACK = 1000


def engine_dialect(client: EngineClient, status: Status, load: Load) -> RequestFormat:
    options: frozenset[Option] = USUAL_OPTIONS | {"return_token_ids"}
    return RequestFormat(
        url=client.url,
        keys=client.keys,
        tenant_header=status.capabilities.tenant_header,
        options=options | {"stop_after"} if status.capabilities.stop_after else options,
        renderer=Renderer(
            status.vocab_size, new_salt() if status.capabilities.outside_cache else 0
        ),
        tag=f"{secrets.token_hex(4)}-",
        temperature=load.cell.temperature,
        seed=load.seed,
    )


def when_free(
    attempt: Callable[[], T], limit_s: float, progress: ProgressReporter, waiting_for: str
) -> T:
    """Repeat `attempt` while it raises Busy, for up to `limit_s`."""
    deadline = time.monotonic() + limit_s
    while True:
        try:
            return attempt()
        except Busy as refusal:
            if time.monotonic() > deadline:
                raise Busy(f"waited {limit_s:g} s for {waiting_for}: {refusal}") from None
        progress.announce(f"Waiting for {waiting_for}")
        time.sleep(_RETRY_S)


class EngineTestbed:
    def __init__(
        self, client: EngineClient, status: Status, progress: ProgressReporter, on_switch: OnSwitch
    ) -> None:
        self._client = client
        self.status = status
        self._progress = progress
        self._on_switch = on_switch
        self._holder = f"runner {os.getpid()}-{secrets.token_hex(3)}"
        self.identity = ServerInfo(
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            url=client.url,
            max_model_len=status.max_model_len,
            room=EngineLimits(
                max_chunk=status.ceilings["max_chunk"],
                max_seats=status.ceilings["max_seats"],
                pool_tokens=replica_pool_tokens(status),
                replicas=len(status.replicas),
                fixed_keys=status.capabilities.fixed_keys,
            ),
            policy=status.policy,
            versions=status.versions,
            traits=engine_traits(status),
            notes=list(status.notices),
        )
        if status.capabilities.outside_cache:
            self.identity.notes.append(
                "the engine has a cache that no reset empties, so every trial's prompts are salted"
            )

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Holds the engine's lease against other runners, and restores its policy at the end."""
        with ExitStack() as stack:

            def claim() -> Lease:
                return stack.enter_context(self._client.lease(self._holder))

            lease = when_free(
                claim, LEASE_WAIT_S, self._progress, "another runner to leave the engine"
            )
            self.identity.policy = lease.restore
            if lease.inherited_from:
                self.identity.notes.append(
                    f"{lease.inherited_from} died and left its policy on the engine; this run "
                    "starts from the policy before that, and restores it"
                )
            stack.callback(self._restore, lease.restore)
            yield

    def check(self, policy: Policy, changes: Changes) -> None:
        self.status.check(policy)

    def warm_up(self, load: Load, on_fraction: OnFraction) -> None:
        warmup = load.warmup()
        dialect = engine_dialect(self._client, self.status, warmup)
        run_over_http(dialect, warmup.workload(), warmup.cell.timeout_s, on_fraction)

    def run_trial(
        self, load: Load, policy: Policy, noise_key: str, on_fraction: OnFraction
    ) -> Observation:
        client, wanted = self._client, policy.model_dump()

        def switch() -> None:
            if other := self._other_runner(self._same_boot()):
                raise Unavailable(f"{LEASE_RAN_OUT}, and {other} has taken it; --resume goes on")
            client.set_policy(wanted)

        when_free(switch, IDLE_WAIT_S, self._progress, "an idle engine")
        client.reset_prefix_cache()
        status, workload = self._after_switch(), load.workload()
        dialect = engine_dialect(client, status, load)
        observed = Observation(
            cell=load.cell,
            calls=workload.calls,
            tag=dialect.tag,
            policy=status.policy,
            policy_changed=status.policy != self.status.policy | wanted,
            boot=Boot.of(status, client.url),
            after_seq=status.last_seq,
        )
        collector = _EventCollector(client, status, observed)
        with collector.following():
            run_over_http(dialect, workload, load.cell.timeout_s, on_fraction)
        collector.finish(on_fraction)
        return observed

    def _same_boot(self) -> Status:
        """The engine's status. Raises Unavailable if the engine has restarted."""
        status = self._client.status()
        if status.boot_id != self.status.boot_id:
            changes = changed_traits(self.identity.traits, engine_traits(status))
            raise Unavailable(
                f"the engine at {self._client.url} has restarted{changes and f' ({changes})'}, so "
                "the run stops, and leaves the new one's policy alone"
            )
        return status

    def _other_runner(self, status: Status) -> str | None:
        """Who has taken over the lease, and with it the policy to restore."""
        lease = status.lease
        return (
            lease.holder if lease and not lease.expired and lease.holder != self._holder else None
        )

    def _after_switch(self) -> Status:
        """The engine's status after a switch, whose event goes to `on_switch`: it is in no
        trial."""
        status = self._same_boot()
        page = self._client.telemetry(max(0, status.last_seq - _SWITCH_LOOKBACK), status.boot_id)
        for event in page.events:
            if type(event) is PolicyEvent and event.policy_version == status.policy_version:
                self._on_switch(Boot.of(status, self._client.url), event)
        return status

    def _restore(self, policy: dict[str, Any]) -> None:
        try:
            status = self._client.status()
            is_ours = status.boot_id == self.status.boot_id and not self._other_runner(status)
            if is_ours and status.policy != policy:
                self._client.set_policy(policy, drain=RESTORE_DRAIN_S)
                with suppress(StepdeckError):
                    self._after_switch()
        except StepdeckError as error:
            raise Unavailable(
                f"{error}\nThe policy was not restored. If that engine still runs: "
                f"stepdeck policy set {spell_assignments(policy)} --url {self._client.url}"
            ) from None


class _EventCollector:
    """Gathers a trial's events into its observation, before the ring can drop them."""

    def __init__(self, client: EngineClient, status: Status, observed: Observation) -> None:
        self._follower = RingFollower(client, status, backlog=0)
        self._boot_id = status.boot_id
        self._observed = observed

    @contextmanager
    def following(self) -> Iterator[None]:
        done = threading.Event()

        def follow() -> None:
            while not done.wait(_POLL_S):
                self._catch_up()

        thread = threading.Thread(target=follow, name="telemetry", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()

    def finish(self, on_fraction: OnFraction) -> None:
        """Wait for each request's last event: a cancelled one ends a step after its client left."""
        observed, deadline = self._observed, time.monotonic() + _LAST_EVENTS_WAIT_S
        unended = {observed.tag + call.name for call in observed.calls if call.chunk_times}
        read = 0
        while (reachable := self._catch_up()) and not observed.dropped_events:
            for event in observed.events[read:]:
                if type(event) is RequestEvent and (event.client_id or "").startswith(observed.tag):
                    update = unended.discard if event.phase == "end" else unended.add
                    update(event.client_id or "")
            read = len(observed.events)
            if not unended or time.monotonic() > deadline:
                break
            on_fraction(1.0)
            time.sleep(_RETRY_S)
        observed.restarted = not reachable

    def _catch_up(self) -> bool:
        """Fetch the new events. False if this boot of the engine is gone."""
        while True:
            try:
                page = self._follower.poll(_PAGE_EVENTS)
            except StepdeckError:
                return False
            if page.boot.boot_id != self._boot_id:
                return False
            self._observed.events += page.events
            self._observed.dropped_events += page.missed
            if len(page.events) < _PAGE_EVENTS:
                return True
