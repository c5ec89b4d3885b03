"""Who may call what: keys, and the checks that keep web pages away from a local engine."""

import hmac
from collections.abc import Iterable
from enum import Enum
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.server import ServerOptions, is_loopback
from engine_bridge.support.admin_keys import make_admin_key


class Level(Enum):
    OPEN = "open"
    INFERENCE = "API key"
    ADMIN = "admin key"


def _host_name(address: str) -> str:
    try:
        return urlsplit(f"//{address}").hostname or ""
    except ValueError:
        return address


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


class Guard:
    """Checks a request's Host, Origin and bearer key against the level that its route needs."""

    def __init__(self, server: ServerOptions, port: int, more_api_keys: Iterable[str] = ()) -> None:
        """With an API key alone, it makes an admin key for the server on `port`."""
        api, admin = (
            [key.get_secret_value()] if key else [] for key in (server.api_key, server.admin_key)
        )
        api += more_api_keys
        if api and not admin:
            admin = [make_admin_key(server.host, port)]
        self._keys = {Level.OPEN: [], Level.INFERENCE: api and api + admin, Level.ADMIN: admin}
        named = {_host_name(name.strip()) for name in server.allow_hosts.split(",") if name.strip()}
        self._names = named | {"localhost"}
        self._any_name = not named and not is_loopback(server.host)

    def check(self, headers: Headers, level: Level) -> None:
        self._check_browser(headers)
        self.check_key(headers, level)

    def check_key(self, headers: Headers, level: Level) -> None:
        if not (keys := self._keys[level]):
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        token = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if not any(hmac.compare_digest(token, key.encode()) for key in keys):
            raise ApiError(
                401,
                f"this route needs the engine's {level.value} as `Authorization: Bearer KEY`",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_browser(self, headers: Headers) -> None:
        # DNS rebinding: a web page can point its own name at 127.0.0.1, but sends it as Host.
        address = headers.get("host", "localhost")
        name = _host_name(address)
        ours = name in self._names or _is_address(name)
        if not (ours or self._any_name):
            message = f"this engine does not answer to {name!r:.80}; name it in --allow-hosts"
            raise ApiError(403, message)
        origin = headers.get("origin")
        if origin is not None and not (ours and origin.partition("://")[2] == address):
            raise ApiError(403, f"web pages may not call this engine (Origin is {origin!r:.80})")
