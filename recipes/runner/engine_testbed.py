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
from engine_bridge.protocol.policy import Ceilings, spell
from engine_bridge.protocol.status import Status
from recipes.analysis.observation import Observation
from recipes.runner.testbed import (
    IDLE_WAIT_S,
    Changes,
    Identity,
    Reports,
    Say,
    TrialRecording,
    merged,
)
from recipes.targets.dialect import Dialect
from recipes.targets.http import play_http
from recipes.workloads.calls import Watch
from recipes.workloads.load import Load
from recipes.workloads.prompts import Renderer

T = TypeVar("T")

LEASE_WAIT_S = 8.0  # long enough for a dead runner's lease to run out
RESTORE_DRAIN_S = 60.0

_RETRY_S = 0.05
_POLL_S = 1.0
_PAGE_EVENTS = 2000  # decoding a page holds up the load generator
_LAST_EVENTS_WAIT_S = 60.0
_SWITCH_LOOKBACK = 1000


def engine_dialect(client: EngineClient, status: Status, load: Load) -> Dialect:
    return Dialect(
        url=client.url,
        headers=client.inference_headers,
        stops_early=True,
        renderer=Renderer(status.vocab_size),
        tag=f"{secrets.token_hex(4)}-",
        temperature=load.cell.temperature,
        seed=load.seed,
    )


def when_free(attempt: Callable[[], T], limit_s: float, say: Say, waiting_for: str) -> T:
    """Try again while the answer is Busy."""
    deadline = time.monotonic() + limit_s
    while True:
        try:
            return attempt()
        except Busy as refusal:
            if time.monotonic() > deadline:
                raise Busy(f"waited {limit_s:g} s for {waiting_for}: {refusal}") from None
        say(f"Waiting for {waiting_for}")
        time.sleep(_RETRY_S)


class EngineTestbed:
    def __init__(self, client: EngineClient, status: Status, reports: Reports) -> None:
        self._client = client
        self._status = status
        self._say = reports.say
        self._switched = reports.switched
        self.identity = Identity(
            model=status.model,
            device=status.device,
            simulated=status.simulated,
            url=client.url,
            max_model_len=status.max_model_len,
            policy=status.policy,
            versions={"engine": status.version, "kernels": status.kernels, "dtype": status.dtype},
            notes=list(status.notices),
        )

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Keeps other runners off, and puts the policy back however the run ends."""
        holder = f"runner {os.getpid()}-{secrets.token_hex(3)}"
        with ExitStack() as stack:

            def claim() -> Lease:
                return stack.enter_context(self._client.lease(holder))

            lease = when_free(claim, LEASE_WAIT_S, self._say, "another runner to leave the engine")
            self.identity.policy = lease.restore
            if lease.inherited_from:
                self.identity.notes.append(
                    f"{lease.inherited_from} died and left its policy on the engine; this run "
                    "starts from the policy before that, and restores it"
                )
            stack.callback(self._restore, lease.restore)
            yield

    def check(self, changes: Changes) -> None:
        Ceilings.parse(self._status.ceilings).check(merged(self.identity.policy, changes))

    def warm_up(self, load: Load, watch: Watch) -> None:
        warmup = load.warmup()
        dialect = engine_dialect(self._client, self._status, warmup)
        play_http(dialect, warmup.workload(), warmup.cell.timeout_s, watch)

    def play(self, load: Load, changes: Changes, noise_key: str, watch: Watch) -> TrialRecording:
        client, policy = self._client, merged(self.identity.policy, changes).model_dump()
        when_free(lambda: client.set_policy(policy), IDLE_WAIT_S, self._say, "an idle engine")
        client.reset_prefix_cache()
        status, workload = self._after_switch(), load.workload()
        dialect = engine_dialect(client, status, load)
        seen = Observation(
            cell=load.cell,
            calls=workload.calls,
            tag=dialect.tag,
            policy=status.policy,
            policy_changed=status.policy != policy,
        )
        telemetry = _Telemetry(client, status, seen)
        with telemetry.following():
            play_http(dialect, workload, load.cell.timeout_s, watch)
        telemetry.finish(watch)
        return TrialRecording(seen, Boot.of(status, client.url), status.last_seq)

    def _after_switch(self) -> Status:
        """Reports the event of the switch just made, which lies outside every trial."""
        status = self._client.status()
        page = self._client.telemetry(max(0, status.last_seq - _SWITCH_LOOKBACK), status.boot_id)
        for event in page.events:
            if type(event) is PolicyEvent and event.policy_version == status.policy_version:
                self._switched(Boot.of(status, self._client.url), event)
        return status

    def _restore(self, policy: dict[str, Any]) -> None:
        try:
            if self._client.policy().config != policy:
                self._client.set_policy(policy, drain=RESTORE_DRAIN_S)
                with suppress(StepdeckError):
                    self._after_switch()
        except StepdeckError as error:
            words = " ".join(f"{key}={spell(value)}" for key, value in policy.items())
            raise Unavailable(
                f"{error}\nThe policy was not restored. If that engine still runs: "
                f"stepdeck policy set {words} --url {self._client.url}"
            ) from None


class _Telemetry:
    """Gathers a trial's events into its observation, before the ring can drop them."""

    def __init__(self, client: EngineClient, status: Status, seen: Observation) -> None:
        self._follower = RingFollower(client, status, backlog=0)
        self._boot_id = status.boot_id
        self._seen = seen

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

    def finish(self, watch: Watch) -> None:
        """A cancelled stream ends on the engine a step after it does for its client."""
        seen, deadline = self._seen, time.monotonic() + _LAST_EVENTS_WAIT_S
        unended = {seen.tag + call.name for call in seen.calls if call.chunk_times}
        read = 0
        while (reachable := self._catch_up()) and not seen.dropped_events:
            for event in seen.events[read:]:
                if type(event) is RequestEvent and (event.client_id or "").startswith(seen.tag):
                    (unended.discard if event.phase == "end" else unended.add)(
                        event.client_id or ""
                    )
            read = len(seen.events)
            if not unended or time.monotonic() > deadline:
                break
            watch(1.0)
            time.sleep(_RETRY_S)
        seen.restarted = not reachable

    def _catch_up(self) -> bool:
        """False if this boot of the engine is gone."""
        while True:
            try:
                page = self._follower.poll(_PAGE_EVENTS)
            except StepdeckError:
                return False
            if page.boot.boot_id != self._boot_id:
                return False
            self._seen.events += page.events
            self._seen.dropped_events += page.missed
            if len(page.events) < _PAGE_EVENTS:
                return True
