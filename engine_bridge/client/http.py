"""How stepdeck reaches a server: its address, the connection, and what comes back."""

import json
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec

from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.server import is_loopback

MAX_REPLY_BYTES = 64 * 2**20

# A variable, so that recorders and jobs in child processes inherit it: certificate paths by URL.
_OWN_SERVERS = "_STEPDECK_OWN_SERVERS"
_MESSAGE_CHARACTERS = 300
_PASTED_ROUTE = re.compile(r"(/v1)?((/chat)?/completions)?$")
_VERSION = re.compile(r"/v\d\w*(/|$)")
_SECRET_NAME = re.compile(r"key|token$|secret|sig|passw|auth|credential|^code$", re.IGNORECASE)


class NoAnswer(Unavailable):
    """No reply came, or only part of one."""


class NoConnection(NoAnswer):
    """Nothing listens at the address."""


class TlsFailure(NoAnswer):
    """The server's certificate is not trusted, or the TLS handshake failed."""


def base_url(url: str) -> str:
    """`url` as people type it (no scheme, a closing slash or `/v1`), as the root of the routes.

    Its query is kept, and goes with every request.
    """
    url = url.strip()
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise BadInput(f"the engine's URL is not valid: {error}") from None
    if parsed.userinfo or any(map(_SECRET_NAME.search, parsed.params)):
        raise BadInput(
            "the engine's URL is stored with a run, so it cannot hold a login or a key; give the "
            "key with --api-key"
        )
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise BadInput(f"{url!r} is not an engine's URL; expected one like http://127.0.0.1:8470")
    root, _, query = str(parsed.copy_with(fragment=None)).partition("?")
    root = _PASTED_ROUTE.sub("", root.rstrip("/"), count=1)
    return f"{root}?{query}" if query else root


def route_url(url: str, route: str) -> str:
    """The address of `route` under a base URL."""
    root, mark, query = url.partition("?")
    return root + route + mark + query


def api_prefixes(url: str) -> tuple[str, str]:
    """Where OpenAI's routes may lie under the `base_url` of a typed URL, the likelier first."""
    path = "/" + url.partition("?")[0].split("://")[-1].partition("/")[2].rstrip("/ ")
    pasted = _PASTED_ROUTE.search(path)
    whole = pasted and not pasted[1] and (pasted[2] or _VERSION.search(path))
    return ("", "/v1") if whole else ("/v1", "")


def trust_own_server(url: str, certificate: str | None) -> None:
    """Have this process and its children know a server that they started by its certificate file.

    They reach it by a local address, which its certificate seldom names. None ends the trust.
    """
    servers = _own_servers() | {url: certificate}
    os.environ[_OWN_SERVERS] = json.dumps({key: path for key, path in servers.items() if path})


def _own_servers() -> dict[str, str | None]:
    return dict(json.loads(os.environ.get(_OWN_SERVERS, "{}")))


def tls_context(url: str) -> ssl.SSLContext | None:
    """The TLS settings for an https address, which trust SSL_CERT_FILE or SSL_CERT_DIR if set."""
    if not url.startswith("https"):
        return None
    pinned = _own_servers().get("/".join(url.split("/")[:3]))
    try:
        if not pinned:
            return httpx.create_ssl_context()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # its authority need not be known
        context.load_verify_locations(pinned)
    except OSError as error:
        source = pinned or "SSL_CERT_FILE"
        raise BadInput(f"cannot load the certificates in {source}: {error}") from None
    return context


@dataclass(frozen=True)
class Reply:
    """What a server answered, less any key that it quoted."""

    status: int
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def fields(self) -> dict[str, Any]:
        """The body's JSON object; empty for a refusal or any other body."""
        found = _decoded(self.body) if self.ok else None
        return found if isinstance(found, dict) else {}


class HttpClient:
    """Makes every call to a base URL but the load itself. Safe to share between threads.

    `hostname` is the DNS name behind an address in `url`, which the certificate must hold.
    """

    def __init__(self, url: str, keys: Keys, timeout_s: float, hostname: str | None = None) -> None:
        self._extensions = {"sni_hostname": hostname} if hostname else {}
        self.url = url
        self.keys = keys
        self._timeout_s = timeout_s
        self._has_answered = False
        self._tls = tls_context(self.url)
        verify = self._tls or False  # loading certificates takes longer than most calls
        self._proxy = None if hostname and proxy_bypass(hostname) else _proxy(self.url)
        try:
            self._http = httpx.Client(verify=verify, proxy=self._proxy, trust_env=False)
        except (ImportError, ValueError, httpx.InvalidURL):
            raise BadInput(
                f"the proxy that ALL_PROXY, HTTP_PROXY or HTTPS_PROXY names for {self.url} cannot "
                "be used; give an http:// one, add the host to NO_PROXY, or for socks5:// run "
                "`pip install socksio`"
            ) from None

    def close(self) -> None:
        self._http.close()

    def request(
        self,
        method: str,
        route: str,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        *,
        admin: bool = False,
        wait_s: float = 0.0,
        reconnect: bool = False,
    ) -> Reply:
        """Raises NoAnswer. `wait_s` is how long the server is asked to hold the call.

        `reconnect` closes the connection after it, so that a balancer chooses anew for the next.
        """
        url = httpx.URL(route_url(self.url, route))
        if given := {key: value for key, value in (query or {}).items() if value is not None}:
            url = url.copy_merge_params(given)
        headers, content = self.keys.headers(admin=admin), bytearray()
        if reconnect:
            headers["Connection"] = "close"
        timeout = self._timeout_s + min(max(0.0, wait_s), 86_400)
        try:
            with self._http.stream(
                method,
                url,
                json=body,
                headers=headers,
                timeout=timeout,
                extensions=self._extensions,
            ) as got:
                for chunk in got.iter_bytes():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        limit = f"{MAX_REPLY_BYTES // 2**20} MiB"
                        raise NoAnswer(f"{url} sent more than the limit of {limit}")
        except httpx.HTTPError as error:
            raise self._no_answer(error, route) from None
        self._has_answered = True
        redacted = self.keys.removed_from(bytes(content), is_data=got.is_success)
        return Reply(got.status_code, redacted)

    def _no_answer(self, error: httpx.HTTPError, route: str) -> NoAnswer:
        cause = self.keys.removed_from(str(error).encode(errors="replace")).decode()
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            fix = "name its authority's certificate in SSL_CERT_FILE"
            if self._tls and (pinned := _own_servers().get(self.url)):
                fix = f"see that {pinned} is valid"
                with suppress(OSError):  # it may have been renewed, so the next call may work
                    self._tls.load_verify_locations(pinned)
            elif "mismatch" in cause:
                fix = "reach the server by a name that its certificate holds"
            return TlsFailure(f"the certificate of {self.url} is not trusted ({cause}); {fix}")
        if "[SSL" in cause and "EOF" not in cause:
            return TlsFailure(f"{self.url} does not speak TLS ({cause}); is its address http://?")
        if isinstance(error, httpx.ConnectError):
            through = " through its proxy" if self._proxy else ""
            return NoConnection(f"no engine answers at {self.url}{through} ({cause})")
        if isinstance(error, httpx.TimeoutException):
            return NoAnswer(f"the engine at {self.url} did not answer {route} in time")
        if not (self._tls or self._has_answered):  # a TLS server hangs up on plain HTTP
            return NoAnswer(f"lost the engine at {self.url} ({cause}); is its address https://?")
        return NoAnswer(f"lost the engine at {self.url}: {cause}")


def _proxy(url: str) -> str | None:
    """Only the proxy for this address: httpx would also fail on one that is set for others."""
    address, proxies = httpx.URL(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    # No proxy can reach our loopback.
    if not proxy or is_loopback(address.host) or proxy_bypass(address.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def error_message(body: bytes) -> str:
    """A server's complaint, on one short line. Remove the keys first, or one may be cut in two."""
    found = _decoded(body)
    for key in ("error", "detail", "message", "msg"):
        if isinstance(found, list) and found:  # FastAPI's complaints, which also quote the prompt
            found = found[0]
        if isinstance(found, dict) and key in found:
            place, found = found.get("loc"), found[key]
            if isinstance(place, list) and place and isinstance(found, str):
                found = f"{place[-1]}: {found}"
    text = found.encode(errors="replace") if isinstance(found, str) else body
    return " ".join(text[:_MESSAGE_CHARACTERS].decode(errors="replace").split())


def _decoded(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return None
