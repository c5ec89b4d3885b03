"""Who may call what: keys, and the checks that keep web pages away from a local engine."""

import hmac
from collections.abc import Iterable
from enum import Enum
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.server import ServerOptions, is_loopback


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

    def __init__(self, server: ServerOptions, more_api_keys: Iterable[str] = ()) -> None:
        api, admin = (
            [key.get_secret_value().encode()] if key else []
            for key in (server.api_key, server.admin_key)
        )
        api += [key.encode() for key in more_api_keys]
        # With no admin key, the API key guards the admin routes too.
        self._keys = {
            Level.OPEN: [],
            Level.INFERENCE: api and api + admin,
            Level.ADMIN: admin or api,
        }
        self._admin_level = Level.ADMIN if admin else Level.INFERENCE
        named = {_host_name(name.strip()) for name in server.allow_hosts.split(",") if name.strip()}
        self._names = named | {"localhost"}
        self._any_name = not named and not is_loopback(server.host)
        self._exposed = not (is_loopback(server.host) or server.allow_open or api or admin)

    def check(self, headers: Headers, level: Level) -> None:
        self._check_browser(headers)
        if level is Level.ADMIN and self._exposed:  # our own engine would not have started
            raise ApiError(
                403,
                "this server can be reached from other machines and has no key; start it with "
                "STEPDECK_ADMIN_KEY, or with STEPDECK_ALLOW_OPEN=1 to let anyone control it",
            )
        if not (keys := self._keys[level]):
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        token = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if not any(hmac.compare_digest(token, key) for key in keys):
            needed = self._admin_level if level is Level.ADMIN else level
            raise ApiError(
                401,
                f"this route needs the engine's {needed.value} as `Authorization: Bearer KEY`",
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
