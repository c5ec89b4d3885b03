"""The routes, each with the key that it needs."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from engine_bridge.control.access import Guard, Level
from engine_bridge.control.errors import ApiError
from engine_bridge.control.routes import Control
from engine_bridge.native.edge.inference import Inference
from engine_bridge.protocol.errors import StepdeckError

Handler = Callable[[Request], Awaitable[Response]]


def routes(inference: Inference, control: Control) -> list[tuple[str, str, Level, Handler]]:
    return [
        ("POST", "/v1/completions", Level.INFERENCE, inference.completions),
        ("POST", "/v1/chat/completions", Level.INFERENCE, inference.chat),
        ("GET", "/v1/models", Level.INFERENCE, inference.models),
        ("GET", "/v1/models/{model:path}", Level.INFERENCE, inference.models),
        ("POST", "/tokenize", Level.INFERENCE, inference.tokenize),
        ("POST", "/detokenize", Level.INFERENCE, inference.detokenize),
        ("GET", "/status", Level.INFERENCE, control.status),
        ("GET", "/health", Level.OPEN, control.health),
        ("GET", "/metrics", Level.OPEN, control.metrics),
        ("GET", "/telemetry", Level.ADMIN, control.telemetry),
        ("GET", "/policy", Level.ADMIN, control.policy),
        ("POST", "/policy", Level.ADMIN, control.set_policy),
        ("GET", "/prefill_fairness", Level.ADMIN, control.fairness),
        ("POST", "/prefill_fairness", Level.ADMIN, control.set_fairness),
        ("POST", "/reset_prefix_cache", Level.ADMIN, control.reset_prefix_cache),
        ("POST", "/lease", Level.ADMIN, control.claim_lease),
        ("DELETE", "/lease", Level.ADMIN, control.release_lease),
    ]


async def _refuse(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()


def make_app(inference: Inference, control: Control, guard: Guard) -> Starlette:
    def guarded(level: Level, handler: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            guard.check(request.headers, level)
            return await handler(request)

        return endpoint

    refusals = (ApiError, StepdeckError, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=[
            Route(path, guarded(level, handler), methods=[method])
            for method, path, level, handler in routes(inference, control)
        ],
        exception_handlers=dict.fromkeys(refusals, _refuse),
    )
