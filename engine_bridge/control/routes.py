"""The routes that watch and change an engine."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from engine_bridge.control.bodies import (
    check_content_type,
    convert,
    disconnection,
    read_object,
    read_query,
)
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.native.edge.service import Service
from engine_bridge.native.replicas.status import replica_status, total_fairness
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.policy import RETIRED, Policy, spell
from engine_bridge.protocol.validation import plain_keys

SHARE = "prefill_compute_share"

Natural = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
Holder = Annotated[str, Meta(min_length=1, max_length=500)]


class SwitchQuery(Struct):
    drain: Seconds = 0.0
    if_version: Natural | None = None


class TelemetryQuery(Struct):
    after: Natural = 0
    boot_id: str = ""
    limit: Annotated[int, Meta(ge=1)] = 5000
    wait: Seconds = 0.0


class Release(Struct):
    holder: Holder


class Claim(Release):
    ttl_s: Annotated[float, Meta(gt=0, le=3600)]


def _with_share(policy: Policy, body: Mapping[str, Any]) -> Policy:
    try:
        body = plain_keys(body)
    except ValueError as error:
        raise BadInput(str(error)) from None
    for key in body.keys() - {SHARE}:
        only = f"/prefill_fairness takes only {SHARE}, not {key!r:.80}"
        raise BadInput(Policy.refusal(key) if key in RETIRED else only)
    for key in set(policy.pacing_keys) - {SHARE}:
        raise BadInput(
            f"{SHARE} cannot be set here while {key} is {spell(getattr(policy, key))}; "
            f"use /policy, which turns the other pacing keys off"
        )
    return policy.merged({SHARE: body.get(SHARE)})


class Control:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._fleet = service.fleet

    async def health(self, request: Request) -> Response:
        fleet, faults = self._fleet, self._service.faults()
        if fleet.closing or any(map(fleet.hung, fleet.live)):
            raise Unavailable(fleet.closing or "; ".join(faults))
        return json_response({"status": "degraded" if faults else "ok"})

    async def status(self, request: Request) -> Response:
        return json_response(self._service.status())

    async def metrics(self, request: Request) -> Response:
        scrape = self._service.metrics.scrape(self._service.status())
        return Response(scrape, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def telemetry(self, request: Request) -> Response:
        query, ring = read_query(request, TelemetryQuery), self._service.ring
        same_boot = query.boot_id in ("", ring.boot_id)
        after, wait = (query.after, query.wait) if same_boot else (0, 0.0)
        page = await ring.read(after, query.limit, wait)
        return Response(page, media_type="application/json")

    async def policy(self, request: Request) -> Response:
        return json_response(self._service.switcher.in_force())

    async def set_policy(self, request: Request) -> Response:
        return await self._switch(request, Policy.merged)

    async def fairness(self, request: Request) -> Response:
        replicas = [replica_status(replica) for replica in self._fleet.live]
        return json_response(total_fairness(replicas, self._fleet.policy.prefill_compute_share))

    async def set_fairness(self, request: Request) -> Response:
        return await self._switch(request, _with_share)

    async def reset_prefix_cache(self, request: Request) -> Response:
        if "content-type" in request.headers:
            check_content_type(request)
        await self._fleet.reset_prefix_cache()
        return json_response({"success": True})

    async def claim_lease(self, request: Request) -> Response:
        claim = convert(await read_object(request, self._service.server), Claim, 422)
        lease = self._service.leases.claim(claim.holder, claim.ttl_s, self._fleet.policy)
        return json_response(lease)

    async def release_lease(self, request: Request) -> Response:
        self._service.leases.release(read_query(request, Release).holder)
        return json_response({"success": True})

    async def _switch(
        self, request: Request, change: Callable[[Policy, Mapping[str, Any]], Policy]
    ) -> Response:
        body = await read_object(request, self._service.server, invalid=422)
        query = read_query(request, SwitchQuery)
        switch = asyncio.create_task(
            self._service.switcher.switch(
                lambda policy: change(policy, body), query.drain, query.if_version
            )
        )
        # An operator who gives up on a drain must not leave the door shut.
        left = asyncio.create_task(disconnection(request))
        left.add_done_callback(lambda _: switch.cancel())
        await asyncio.wait([switch])
        left.cancel()
        if switch.cancelled():
            raise ClientDisconnect
        if error := switch.exception():
            raise ApiError(422, str(error)) if isinstance(error, BadInput) else error
        self._service.leases.switched()
        return json_response(switch.result())
