"""How stepdeck reaches a server: its address, its key and the connection."""

import httpx

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.server import is_loopback, is_usable_key


def base_url(url: str) -> str:
    """`url` as people type it (no scheme, a closing slash or `/v1`), as the root of the routes."""
    url = url.strip()
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise BadInput(f"the engine's URL is not valid: {error}") from None
    if parsed.userinfo or parsed.query:
        raise BadInput("the engine's URL cannot hold a login or a query; use --api-key for a key")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise BadInput(f"{url!r} is not an engine's URL; expected one like http://127.0.0.1:8470")
    return str(parsed).rstrip("/").removesuffix("/v1")


def bearer(key: str | None) -> dict[str, str]:
    """The header that carries `key`."""
    if not key:
        return {}
    if not is_usable_key(key):
        raise BadInput("a key must be printable ASCII with no spaces")
    return {"Authorization": f"Bearer {key}"}


def http_client(url: str, key: str | None, timeout_s: float) -> httpx.Client:
    """`key` goes with every request that does not bring its own."""
    address = httpx.URL(url)
    return httpx.Client(
        headers=bearer(key),
        timeout=timeout_s,
        verify=address.scheme == "https",  # loading certificates takes longer than most calls
        trust_env=not is_loopback(address.host),  # no proxy can reach our loopback
    )
