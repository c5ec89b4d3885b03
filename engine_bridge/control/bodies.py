"""Request bodies and query strings, within their limits."""

import asyncio
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request

from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.errors import unknown
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.files import unique_keys

S = TypeVar("S", bound=msgspec.Struct)

MAX_NESTING = 32
MAX_CONTAINERS = 2**18  # arrays and objects, each of which takes 20 times its text in memory
MAX_STRINGS = 2**19
MAX_CLIENT_ID = 200
# A larger body is parsed in a thread, one at a time, so that other clients' streams go on.
_INLINE_BYTES = 2**17
_large_bodies = ThreadPoolExecutor(1, "bodies")
# The parser gives up the GIL only while it calls Python.
_YIELDING_BYTES = 2**20
_YIELDING: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def check_content_type(request: Request) -> None:
    """Only JSON is taken: a web page can post other types to any site with no CORS preflight."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not re.fullmatch(r"application/([\w.-]+\+)?json", kind):
        raise ApiError(415, "send the body as JSON, with `Content-Type: application/json`")
    if request.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise ApiError(415, "send the body uncompressed", headers={"Accept-Encoding": "identity"})


def read_client_id(headers: Headers) -> str | None:
    """X-Request-Id as its sender wrote it: most send UTF-8, and some Latin-1."""
    as_latin_1 = headers.get("x-request-id", "")
    try:
        return as_latin_1.encode("latin-1").decode() or None
    except UnicodeDecodeError:
        return as_latin_1


async def read_object(
    request: Request,
    server: ServerOptions,
    invalid: int = 400,
    on_chunk: Callable[[bytes], None] = lambda chunk: None,
) -> dict[str, Any]:
    """The body as a JSON object. Any other body is refused with the HTTP status `invalid`."""
    check_content_type(request)
    body = await _read(request, server, on_chunk)
    if not body and "upgrade" in request.headers:  # our own server would have kept it
        raise ApiError(invalid, "no body came; vLLM drops it if a request offers an Upgrade")
    if len(body) <= _INLINE_BYTES:
        return _parse_object(body, invalid)
    return await asyncio.wrap_future(_large_bodies.submit(_parse_object, body, invalid))


def _parse_object(body: bytearray, invalid: int) -> dict[str, Any]:
    too_deep = f"the body is nested deeper than the limit of {MAX_NESTING} levels"
    try:
        text = body.decode("utf-8-sig")
        brackets = _brackets(text)
        if brackets > MAX_CONTAINERS or text.count('"') > 2 * MAX_STRINGS:
            # A callback for each string lets other threads run.
            bare, strings = _STRING.subn(lambda _: "", text, MAX_STRINGS + 1)
            if strings > MAX_STRINGS:
                raise ApiError(invalid, f"the body has over {MAX_STRINGS} keys and strings")
            if _brackets(bare) > MAX_CONTAINERS:
                cause = f"{too_deep}, or has over {MAX_CONTAINERS} arrays and objects"
                raise ApiError(invalid, cause)
        hooks = _YIELDING if len(body) > _YIELDING_BYTES else {}
        value = json.loads(text, object_pairs_hook=unique_keys, **hooks)
        if brackets > MAX_NESTING and _too_deep(value):
            raise ApiError(invalid, too_deep)
        if _SURROGATE_ESCAPE.search(text):
            msgspec.json.encode(value)
    except RecursionError:
        raise ApiError(invalid, too_deep) from None
    except UnicodeError:
        raise ApiError(
            invalid, "the body is not valid UTF-8, or has half a surrogate pair"
        ) from None
    except ValueError as error:
        raise ApiError(invalid, f"the body is not valid JSON: {error!s:.200}") from None
    if not isinstance(value, dict):
        raise ApiError(invalid, "the body must be a JSON object")
    return value


async def _read(
    request: Request, server: ServerOptions, on_chunk: Callable[[bytes], None]
) -> bytearray:
    limit = server.max_body_bytes
    too_large = f"the body is larger than the limit of {limit} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(server.client_timeout):
            async for chunk in request.stream():
                on_chunk(chunk)
                body += chunk
                if len(body) > limit:
                    raise ApiError(413, too_large)
    except TimeoutError:
        message = f"the body took more than {server.client_timeout:g} s to arrive"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    return body


def _brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def _too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def convert(
    values: Mapping[str, Any], kind: type[S], status: int = 400, *, from_text: bool = False
) -> S:
    """`values` as a struct. null stands for the default, and an unknown name is refused."""
    given = {name: _whole(value) for name, value in values.items() if value is not None}
    for name in given:
        if name not in kind.__struct_fields__:
            message = unknown("parameter", name[:80], kind.__struct_fields__)
            raise ApiError(status, message, param=name[:80], code="unknown_parameter")
    try:
        return msgspec.convert(given, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).replace("`", "").partition(" - at $.")
        cause = cause[0].lower() + cause[1:200]
        message = f"{place}: {cause}" if place else cause
        raise ApiError(status, message, param=place or None) from None


def _whole(value: object) -> object:
    """JSON has one kind of number, so 40.0 is as good an integer as 40."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


def read_query(request: Request, kind: type[S]) -> S:
    query = request.query_params
    for name in query:
        if len(query.getlist(name)) > 1:
            raise ApiError(422, f"{name!r:.40} is given twice in the query", param=name[:80])
    return convert(query, kind, 422, from_text=True)


async def disconnection(request: Request) -> None:
    """Returns when the client leaves. The body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
