"""The routes that watch and change an engine."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from engine_bridge.control.access import Level
from engine_bridge.control.app import Endpoint
from engine_bridge.control.bodies import (
    check_content_type,
    convert,
    disconnection,
    read_object,
    read_query,
)
from engine_bridge.control.engine import ControlledEngine
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.control.lease import Holder
from engine_bridge.control.ring import Ring
from engine_bridge.control.switching import Natural, Seconds, Switches, SwitchQuery
from engine_bridge.control.totals import total_fairness
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.other_names import our_name_for
from engine_bridge.protocol.policy import Policy, spell
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.protocol.validation import plain_keys

SHARE = "prefill_compute_share"
_VLLM_RESET_OPTIONS = ("reset_running_requests", "reset_external")


class TelemetryQuery(Struct):
    after: Natural = 0
    boot_id: str = ""
    limit: Annotated[int, Meta(ge=1)] = 5000
    wait: Seconds = 0.0


class Release(Struct):
    holder: Holder


class Claim(Release):
    ttl_s: Annotated[float, Meta(gt=0, le=3600)]
    restores: bool = False


def _with_share(policy: Policy, body: Mapping[str, Any]) -> Policy:
    try:
        body = plain_keys(body)
    except ValueError as error:
        raise BadInput(str(error)) from None
    for key in body.keys() - {SHARE}:
        only = f"/prefill_fairness takes only {SHARE}, not {key!r:.80}"
        raise BadInput(our_name_for(key) or only)
    for key in set(policy.pacing_keys) - {SHARE}:
        raise BadInput(
            f"{SHARE} cannot be set here while {key} is {spell(getattr(policy, key))}; "
            f"use /policy, which turns the other pacing keys off"
        )
    return policy.merged({SHARE: body.get(SHARE)})


class Control:
    def __init__(self, engine: ControlledEngine, ring: Ring, server: ServerOptions) -> None:
        self._engine = engine
        self._ring = ring
        self._server = server
        self._switches = Switches(engine, live_switch=server.live_switch)

    def endpoints(self) -> list[Endpoint]:
        return [
            ("GET", "/status", Level.INFERENCE, self.status),
            ("GET", "/telemetry", Level.ADMIN, self.telemetry),
            ("GET", "/policy", Level.ADMIN, self.policy),
            ("POST", "/policy", Level.ADMIN, self.set_policy),
            ("GET", "/prefill_fairness", Level.ADMIN, self.fairness),
            ("POST", "/prefill_fairness", Level.ADMIN, self.set_fairness),
            ("POST", "/reset_prefix_cache", Level.ADMIN, self.reset_prefix_cache),
            ("POST", "/lease", Level.ADMIN, self.claim_lease),
            ("DELETE", "/lease", Level.ADMIN, self.release_lease),
        ]

    async def status(self, request: Request) -> Response:
        status = await self._engine.status()
        status.hash_key_fingerprint = self._ring.hash_key.fingerprint
        status.lease = self._switches.lease
        status.capabilities.live_switch = self._server.live_switch
        status.capabilities.tenant_header = self._server.tenant_header
        return json_response(status)

    async def telemetry(self, request: Request) -> Response:
        query, ring = read_query(request, TelemetryQuery), self._ring
        same_boot = query.boot_id in ("", ring.boot_id)
        after, wait = (query.after, query.wait) if same_boot else (0, 0.0)
        page = await ring.read(after, query.limit, wait)
        return Response(page, media_type="application/json")

    async def policy(self, request: Request) -> Response:
        status = await self._engine.status()
        return json_response(
            PolicyReply(applied=False, config=status.policy, policy_version=status.policy_version)
        )

    async def set_policy(self, request: Request) -> Response:
        return await self._switch(request, Policy.merged)

    async def fairness(self, request: Request) -> Response:
        replicas = [replica for replica in (await self._engine.status()).replicas if replica.up]
        return json_response(total_fairness(replicas, self._engine.policy.prefill_compute_share))

    async def set_fairness(self, request: Request) -> Response:
        return await self._switch(request, _with_share)

    async def reset_prefix_cache(self, request: Request) -> Response:
        if "content-type" in request.headers:
            check_content_type(request)
        for name in _VLLM_RESET_OPTIONS:
            if request.query_params.get(name, "false").lower() not in ("false", "0"):
                message = f"only vLLM's own route, under VLLM_SERVER_DEV_MODE=1, takes {name}"
                raise ApiError(422, message, param=name, code="unknown_parameter")
        await self._engine.reset_prefix_cache()
        return json_response({"success": True})

    async def claim_lease(self, request: Request) -> Response:
        claim = convert(await read_object(request, self._server), Claim, 422)
        lease = self._switches.claim(claim.holder, claim.ttl_s, restores=claim.restores)
        return json_response(lease)

    async def release_lease(self, request: Request) -> Response:
        await self._switches.release(read_query(request, Release).holder)
        return json_response({"success": True})

    async def _switch(
        self, request: Request, change: Callable[[Policy, Mapping[str, Any]], Policy]
    ) -> Response:
        body = await read_object(request, self._server, invalid=422)
        query = read_query(request, SwitchQuery)
        switch = asyncio.create_task(
            self._switches.switch(lambda policy: change(policy, body), query)
        )
        # An operator who gives up on a drain must not leave new requests held.
        left = asyncio.create_task(disconnection(request))
        left.add_done_callback(lambda _: switch.cancel())
        await asyncio.wait([switch])
        left.cancel()
        if switch.cancelled():
            raise ClientDisconnect
        if error := switch.exception():
            raise ApiError(422, str(error)) if isinstance(error, BadInput) else error
        return json_response(switch.result())
