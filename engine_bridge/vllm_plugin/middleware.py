"""`--middleware`: stepdeck's control routes on vLLM's port, and our keys on vLLM's routes."""

import logging
import os
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine_bridge.control.access import Guard
from engine_bridge.control.app import make_app
from engine_bridge.control.bodies import MAX_CLIENT_ID, read_client_id
from engine_bridge.control.errors import ApiError
from engine_bridge.control.routes import Control
from engine_bridge.control.tenants import check_priority, read_tenant
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.protocol.events import recorded_user
from engine_bridge.protocol.launch import SHUTTING_DOWN
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.hash_key import HashKey
from engine_bridge.vllm_plugin import CLOSING_VARIABLE, ONE_API_SERVER, REFUSAL, seams
from engine_bridge.vllm_plugin.access import GuardedVllm, route_path
from engine_bridge.vllm_plugin.engine import VllmEngine
from engine_bridge.vllm_plugin.front import HttpCall, current_call

log = logging.getLogger("vllm.stepdeck")

_SERVER_SETTINGS = (
    *("api_key", "admin_key", "hash_key"),
    *("allow_open", "allow_hosts", "live_switch", "tenant_header"),
)
_RESET = "/reset_prefix_cache"  # vLLM has this route too, under VLLM_SERVER_DEV_MODE=1


class VllmMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._vllm = app
        self._engine: VllmEngine | None = None
        self._control: ASGIApp | None = None
        self._paths: set[str] = set()
        self._guarded: ASGIApp = ApiError(503, "vLLM has not started yet").response()
        self._tenant_header: str | None = None
        self._closing_file = os.environ.get(CLOSING_VARIABLE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._vllm(scope, receive, self._starting(scope["app"], send))
        elif scope["type"] == "http" and self._control and route_path(scope) in self._paths:
            await self._control(scope, receive, send)
        else:
            await self._guarded(scope, receive, send)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = self._engine
        if not engine or scope.get("method") != "POST" or route_path(scope) == _RESET:
            await self._vllm(scope, receive, send)
            return
        if self._closing_file and Path(self._closing_file).exists():
            engine.closing = SHUTTING_DOWN
            await ApiError(503, SHUTTING_DOWN).response()(scope, receive, send)
            return
        headers = Headers(scope=scope)
        client_id = read_client_id(headers)
        call = HttpCall(client_id and client_id[:MAX_CLIENT_ID], engine.clock())
        if self._tenant_header:
            try:
                call.user, call.may_be_urgent = read_tenant(headers, self._tenant_header), False
                receive = await _checking_priority(receive, headers)
            except BadInput as error:
                await ApiError(400, str(error)).response()(scope, receive, send)
                return
        elif not _is_form(headers):
            receive = _noting_user(receive, call)
        token = current_call.set(call)
        try:
            await self._vllm(scope, receive, send)
        finally:
            current_call.reset(token)

    def _starting(self, app: Any, send: Send) -> Send:
        """Starts the plug-in once vLLM is ready, before the port serves anyone."""

        async def intercept(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                try:
                    await self._start(app)
                except BadInput as error:
                    message = {"type": "lifespan.startup.failed", "message": f"{REFUSAL}{error}"}
            await send(message)

        return intercept

    async def _start(self, app: Any) -> None:
        """Raises BadInput for what the operator must mend. After any other fault vLLM serves."""
        state = app.state
        if getattr(state.vllm_config.parallel_config, "_api_process_count", 1) > 1:
            raise BadInput(ONE_API_SERVER)
        host = "localhost" if state.args.uds else state.args.host or "0.0.0.0"
        server = ServerOptions.parse(_variables(_SERVER_SETTINGS) | {"host": host}, "STEPDECK_*")
        vllm_keys = list(filter(None, state.args.api_key or [os.environ.get("VLLM_API_KEY")]))
        server.check_exposure(vllm_keys)
        self._tenant_header = server.tenant_header
        guard = Guard(server, 0 if state.args.uds else state.args.port, vllm_keys)
        self._guarded = GuardedVllm(self._pass_on, guard, next(iter(vllm_keys), None))
        found = seams.check(seams.FRONT_END)
        engine = VllmEngine(
            state.engine_client, state.vllm_config, found.version, HashKey(server.hash_key)
        )
        endpoints = Control(engine, engine.ring, server).endpoints()
        self._paths = {path for _, path, _, _ in endpoints}
        reset = {"type": "http", "method": "POST", "path": _RESET, "headers": []}
        if any(route.matches(reset)[0] is Match.FULL for route in app.routes):
            self._paths.remove(_RESET)
        problem = found.cannot_record
        try:
            if not problem:
                await engine.start()
        except Exception as error:
            problem = str(error) if isinstance(error, StepdeckError) else repr(error)
        if problem:
            log.error("stepdeck records nothing, and vLLM serves as it would alone: %s", problem)
            refuse = partial(_cannot_record, problem)
            self._control = make_app([(*each[:3], refuse) for each in endpoints], guard)
            return
        self._engine, self._control = engine, make_app(endpoints, guard)
        change = _variables(Policy.model_fields)
        if engine.policy.merged(change, "STEPDECK_*").changes_from(engine.policy):
            await engine.switch(lambda policy: policy.merged(change), 0.0, None)
        for notice in (await engine.status()).notices:
            log.warning("stepdeck: %s", notice)


async def _cannot_record(problem: str, request: Request) -> Response:
    raise ApiError(503, f"stepdeck cannot record this vLLM: {problem}")


class _Body(msgspec.Struct):
    user: Any = None
    priority: Any = None


def _is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").startswith("multipart/")


async def _checking_priority(receive: Receive, headers: Headers) -> Receive:
    """Reads the body ahead of vLLM, so that a refusal comes before any reply has begun."""
    priorities: list[Any] = headers.getlist("x-vllm-priority")
    messages: deque[Message] = deque()
    if not _is_form(headers):
        while not messages or messages[-1].get("more_body"):
            messages.append(await receive())
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # vLLM answers
            body = b"".join(message.get("body", b"") for message in messages)
            priorities.append(msgspec.json.decode(body, type=_Body).priority)
    for priority in priorities:
        try:
            number = float(priority)
        except (TypeError, ValueError, OverflowError):
            continue
        check_priority(number)

    async def again() -> Message:
        return messages.popleft() if messages else await receive()

    return again


def _noting_user(receive: Receive, call: HttpCall) -> Receive:
    """vLLM drops a body's `user` before its engine gets the request, so it is read here."""
    parts: list[bytes] = []

    async def noting() -> Message:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            if b'"user"' in (body := b"".join(parts)):
                with suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # vLLM answers
                    call.user = recorded_user(msgspec.json.decode(body, type=_Body).user)
            parts.clear()
        return message

    return noting


def _variables(keys: Collection[str]) -> dict[str, str]:
    return {key: value for key in keys if (value := os.environ.get(f"STEPDECK_{key.upper()}"))}
