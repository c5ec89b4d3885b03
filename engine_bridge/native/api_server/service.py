"""The running engine as the control routes, /health and /metrics see it."""

import time
import uuid
from collections.abc import Callable, Sequence

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from engine_bridge.control.access import Level
from engine_bridge.control.app import Endpoint
from engine_bridge.control.errors import json_response
from engine_bridge.control.ring import Ring
from engine_bridge.control.totals import largest, longest_step, oldest_wait_priority, total_groups
from engine_bridge.native.api_server.metrics import PrometheusMetrics
from engine_bridge.native.replicas.replica import drain_estimate, status_at_api_server
from engine_bridge.native.replicas.replica_set import ReplicaSet
from engine_bridge.native.replicas.switching import Switcher
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.events import Event
from engine_bridge.protocol.launch import Loading
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.protocol.status import Capabilities, Status
from engine_bridge.support.clocks import RealClock
from engine_bridge.support.hash_key import HashKey
from engine_bridge.support.version import VERSION


class Service:
    def __init__(
        self,
        options: EngineOptions,
        policy: Policy,
        server: ServerOptions,
        progress: Callable[[Loading], None],
    ) -> None:
        self.clock, self.started_unix = RealClock(), time.time()
        self.server = server
        self.ring = Ring(uuid.uuid4().hex, HashKey(server.hash_key))
        self.metrics = PrometheusMetrics(options.replicas)
        self.replica_set = ReplicaSet(options, policy, server, self.clock, self._record, progress)
        switcher = Switcher(self.replica_set)
        self.switch, self.until_idle = switcher.switch, switcher.until_idle
        self.reset_prefix_cache = self.replica_set.reset_prefix_cache

    @property
    def policy(self) -> Policy:
        return self.replica_set.policy

    @property
    def model(self) -> str:
        """The name that clients know the model by."""
        return self.replica_set.options.served_model_name or self.replica_set.infos[0].model

    def endpoints(self) -> list[Endpoint]:
        return [
            ("GET", "/health", Level.OPEN, self._health),
            ("GET", "/metrics", Level.OPEN, self._scrape),
        ]

    async def _health(self, request: Request) -> Response:
        replica_set, faults = self.replica_set, self.faults()
        if replica_set.closing or any(map(replica_set.hung, replica_set.live)):
            raise Unavailable(replica_set.closing or "; ".join(faults))
        return json_response({"status": "degraded" if faults else "ok"})

    async def _scrape(self, request: Request) -> Response:
        return Response(
            self.metrics.scrape(await self.status()), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    def faults(self) -> list[str]:
        """A message for each replica that is down or hangs."""
        replica_set = self.replica_set
        return [
            f"replica {each.index}'s step has taken {each.silent_s:.0f} s so far"
            if each.up
            else f"replica {each.index} is down: {each.error}"
            for each in replica_set.replicas
            if replica_set.hung(each) or not each.up
        ]

    async def status(self) -> Status:
        replica_set, info = self.replica_set, self.replica_set.infos[0]
        replicas = [status_at_api_server(replica) for replica in replica_set.replicas]
        notices = dict.fromkeys(notice for each in replica_set.infos for notice in each.notices)
        gpus = {each.gpu.uuid: each.gpu for each in replica_set.live if each.gpu}
        return Status(
            boot_id=self.ring.boot_id,
            version=VERSION,
            started_unix=self.started_unix,
            time=self.clock(),
            last_seq=self.ring.last_seq,
            model=self.model,
            device=info.device,
            dtype=info.dtype,
            kernels=info.kernels,
            simulated=info.simulated,
            notices=[
                *replica_set.policy_notices(),
                *notices,
                *([replica_set.closing] if replica_set.closing else self.faults()),
            ],
            idle=all(each.idle for each in replicas),
            running=sum(each.running for each in replicas),
            waiting=sum(each.waiting for each in replicas),
            held=len(replica_set.held),
            oldest_wait_s=largest(each.oldest_wait_s for each in replicas),
            oldest_wait_priority=oldest_wait_priority(replicas),
            drain_estimate_s=drain_estimate(replica_set.replicas),
            step_in_progress=longest_step(replicas),
            kv_used_blocks=sum(each.kv_used_blocks for each in replicas),
            kv_total_blocks=sum(each.kv_total_blocks for each in replicas),
            kv_block_tokens=info.layout.page_tokens,
            kv_block_bytes=info.layout.block_bytes,
            kv_groups=total_groups(replicas),
            max_model_len=replica_set.max_model_len,
            vocab_size=info.vocab_size,
            options=replica_set.options.model_dump(mode="json", exclude_unset=True),
            ceilings=replica_set.ceilings.model_dump(),
            policy=replica_set.policy.model_dump(),
            default_policy=replica_set.defaults.model_dump(),
            policy_version=replica_set.policy_version,
            replicas=replicas,
            gpus=list(gpus.values()),
            capabilities=Capabilities(step_time="device" if info.kernels == "triton" else "host"),
        )

    def _record(self, events: Sequence[Event]) -> None:
        self.ring.extend(events)
        self.metrics.observe(events)
