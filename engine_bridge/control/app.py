"""An ASGI app from routes, each guarded by the key that it needs."""

from collections.abc import Awaitable, Callable, Iterable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from engine_bridge.control.access import Guard, Level
from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.errors import StepdeckError

Handler = Callable[[Request], Awaitable[Response]]
Endpoint = tuple[str, str, Level, Handler]  # a method and a path first


async def _refuse(request: Request, error: Exception) -> Response:
    response = ApiError.of(error).response()
    # A route that gave the request an id leaves it in the scope.
    if request_id := request.headers.get("x-request-id") or request.scope.get("request_id"):
        response.headers["x-request-id"] = request_id
    return response


def make_app(endpoints: Iterable[Endpoint], guard: Guard) -> Starlette:
    def guarded(level: Level, handler: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            guard.check(request.headers, level)
            return await handler(request)

        return endpoint

    refusals = (ApiError, StepdeckError, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=[
            Route(path, guarded(level, handler), methods=[method])
            for method, path, level, handler in endpoints
        ],
        exception_handlers=dict.fromkeys(refusals, _refuse),
    )
