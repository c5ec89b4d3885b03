"""Request bodies and query strings, within their limits."""

import asyncio
import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.errors import unknown
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.files import unique_keys

S = TypeVar("S", bound=msgspec.Struct)

MAX_NESTING = 32
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def check_content_type(request: Request) -> None:
    """Only JSON is taken: a web page can post other types to any site with no CORS preflight."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise ApiError(415, "send the body as JSON, with `Content-Type: application/json`")


async def read_object(
    request: Request, server: ServerOptions, invalid: int = 400
) -> dict[str, Any]:
    """The body as a JSON object. Any other body is refused with the HTTP status `invalid`."""
    check_content_type(request)
    body = await _read(request, server)
    too_deep = ApiError(
        invalid, f"the body is nested deeper than the limit of {MAX_NESTING} levels"
    )
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, object_pairs_hook=unique_keys)
        if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(value):
            raise too_deep
        if _SURROGATE_ESCAPE.search(text):
            msgspec.json.encode(value)
    except RecursionError:
        raise too_deep from None
    except UnicodeError:
        raise ApiError(
            invalid, "the body is not valid UTF-8, or has half a surrogate pair"
        ) from None
    except ValueError as error:
        raise ApiError(invalid, f"the body is not valid JSON: {error!s:.200}") from None
    if not isinstance(value, dict):
        raise ApiError(invalid, "the body must be a JSON object")
    return value


async def _read(request: Request, server: ServerOptions) -> bytearray:
    limit = server.max_body_bytes
    too_large = ApiError(413, f"the body is larger than the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(server.client_timeout):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        message = f"the body took more than {server.client_timeout:g} s to arrive"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    return body


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)  # type: ignore[attr-defined]
            if isinstance(child, dict | list)
        ]
    return bool(level)


def convert(
    values: Mapping[str, Any], kind: type[S], status: int = 400, *, from_text: bool = False
) -> S:
    """`values` as a struct. null stands for the default, and an unknown name is refused."""
    given = {name: value for name, value in values.items() if value is not None}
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


def read_query(request: Request, kind: type[S]) -> S:
    return convert(request.query_params, kind, 422, from_text=True)


async def disconnection(request: Request) -> None:
    """Returns when the client leaves. The body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
