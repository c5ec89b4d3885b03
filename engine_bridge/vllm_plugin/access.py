"""The key that each of vLLM's own routes needs. vLLM itself guards only a few prefixes."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from engine_bridge.control.access import Guard, Level
from engine_bridge.control.errors import ApiError

_OPEN = re.compile(r"/(health|metrics)/?")
# Any other route, a later vLLM's too, is the operator's.
_FOR_CLIENTS = re.compile(
    r"/(v1/(models|completions|chat|responses|messages|embeddings|audio|realtime|score|rerank"
    r"|decisions|systemone)|v2/(embed|rerank)|cohere/v2/chat"
    r"|inference/v1/(generate|render_fingerprint)"
    r"|invocations|ping|tokenize|detokenize|tokenizer_info|pooling|classify|score|rerank"
    r"|generative_scoring|health_generate|load|version|docs|redoc|static|openapi\.json)"
    r"(/(?!\.\.?(/|$))[^/]*)*"
)


def route_path(scope: Scope) -> str:
    """The path less `--root-path`, which a proxy may or may not have taken off."""
    path: str = scope["path"]
    root = scope.get("root_path") or ""
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def level_of(path: str) -> Level:
    if _OPEN.fullmatch(path):
        return Level.OPEN
    return Level.INFERENCE if _FOR_CLIENTS.fullmatch(path) else Level.ADMIN


class GuardedVllm:
    """Lets a request or a websocket reach vLLM only with the key that its route needs."""

    def __init__(self, app: ASGIApp, guard: Guard, vllm_key: str | None) -> None:
        self._app = app
        self._guard = guard
        self._vllm_key = vllm_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, level = Headers(scope=scope), level_of(route_path(scope))
        try:
            if level is Level.ADMIN:
                self._guard.check(headers, level)
            elif not _is_preflight(scope, headers):  # vLLM's flags say which web pages may infer
                self._guard.check_key(headers, level)
        except ApiError as refusal:
            if scope["type"] == "websocket" and "websocket.http.response" not in scope.get(
                "extensions", {}
            ):
                await send({"type": "websocket.close"})
            else:
                await refusal.response()(scope, receive, send)
            return
        if self._vllm_key and level is not Level.OPEN and not _is_preflight(scope, headers):
            # vLLM checks some routes again, and knows only its own key.
            MutableHeaders(scope=scope)["authorization"] = f"Bearer {self._vllm_key}"
        await self._app(scope, receive, send)


def _is_preflight(scope: Scope, headers: Headers) -> bool:
    """A browser's question, which carries no key. vLLM answers it before any route."""
    asks = "origin" in headers and "access-control-request-method" in headers
    return asks and scope.get("method") == "OPTIONS"
