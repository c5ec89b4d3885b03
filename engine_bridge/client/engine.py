"""A synchronous client for everything but generation."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import responses
from typing import Any, Self, TypeVar, cast

import msgspec

from engine_bridge.client.http import HttpClient, NoConnection, Reply, base_url, route_url
from engine_bridge.client.keys import Keys
from engine_bridge.client.versions import read_page, upgrade_advice
from engine_bridge.protocol.control import Lease, PolicyReply
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.events import TelemetryPage
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Status

T = TypeVar("T")

_LIVE_WAIT_S = 30.0  # for the step in progress, beyond the usual timeout
_RESET_TRIES, _RESET_PAUSE_S = 10, 0.1


class _Reset(msgspec.Struct):
    success: bool


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Text(msgspec.Struct):
    prompt: str


class EngineClient:
    """One engine's control routes, for any thread. Raises Unavailable, Busy (409) or BadInput."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 30.0,
        *,
        hostname: str | None = None,
    ) -> None:
        self.keys = Keys(api_key, admin_key, base_url(url))
        self.url = base_url(url)
        self.hostname = hostname
        self._http = HttpClient(self.url, self.keys, timeout, hostname)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def status(self, *, reconnect: bool = False) -> Status:
        return self._call(Status, "GET", "/status", admin=False, reconnect=reconnect)

    def policy(self) -> PolicyReply:
        return self._call(PolicyReply, "GET", "/policy")

    def set_policy(
        self,
        change: Mapping[str, Any],
        drain: float | None = None,
        if_version: int | None = None,
        *,
        when_idle: float | None = None,
        live: bool = False,
        holder: str | None = None,
    ) -> PolicyReply:
        """Merge `change` into the policy in force, if the engine is idle.

        `drain` waits that many seconds for idleness and holds new requests; `when_idle` waits and
        holds none; `live` switches at the next step. `holder` marks a lease holder's own switch.
        """
        query: dict[str, object] = {"drain": drain, "when_idle": when_idle, "live": live or None}
        query |= {"if_version": if_version, "holder": holder}
        wait = _LIVE_WAIT_S if live else drain or when_idle or 0
        try:
            return self._call(PolicyReply, "POST", "/policy", query, dict(change), wait=wait)
        except BadInput:
            with suppress(Unavailable):  # an older engine takes a new key for a misspelt one
                self.status().require_keys(key for key in change if key in Policy.model_fields)
            raise

    def telemetry(
        self, after: int = 0, boot_id: str | None = None, limit: int = 5000, wait: float = 0.0
    ) -> TelemetryPage:
        """Events after `after`. If `boot_id` is an earlier boot's, the page starts the new one."""
        query = {"after": after, "boot_id": boot_id, "limit": limit, "wait": wait}
        return self._call(TelemetryPage, "GET", "/telemetry", query, wait=wait)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Retries, as vLLM fails while a step in flight holds blocks."""
        for _ in range(_RESET_TRIES):
            if self._call(_Reset, "POST", "/reset_prefix_cache").success:
                return
            time.sleep(_RESET_PAUSE_S)
        raise Busy("vLLM resets its prefix cache only while no request holds a block")

    def tokenize(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The tokens that a completion of this text, or a chat of these messages, would read."""
        body = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        return self._call(_Tokens, "POST", "/tokenize", body=body, admin=False).tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        body = {"tokens": list(tokens)}
        return self._call(_Text, "POST", "/detokenize", body=body, admin=False).prompt

    @contextmanager
    def lease(self, holder: str, ttl_s: float = 6.0, *, restores: bool = False) -> Iterator[Lease]:
        """Keep other runners off the engine; Busy if one is on it. `holder` must be unique.

        A thread renews the lease, so it runs out at most `ttl_s` after this process dies.
        Leaving gives it up: put `restore` back first. With `restores` the engine does that itself,
        live, however the lease ends; give `holder` with each switch that it is to undo.
        """
        claim = {"holder": holder, "ttl_s": ttl_s} | ({"restores": True} if restores else {})
        lease = self._call(Lease, "POST", "/lease", body=claim)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(ttl_s / 4):
                with suppress(StepdeckError):
                    self._call(Lease, "POST", "/lease", body=claim)

        renewer = threading.Thread(target=renew, name="lease", daemon=True)
        renewer.start()
        try:
            yield lease
        finally:
            done.set()
            renewer.join()
            with suppress(StepdeckError):
                self._call(object, "DELETE", "/lease", {"holder": holder})

    def _call(
        self,
        reply: type[T],
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        *,
        admin: bool = True,
        wait: float = 0.0,
        reconnect: bool = False,
    ) -> T:
        try:
            response = self._http.request(
                method, path, query, body, admin=admin, wait_s=wait, reconnect=reconnect
            )
        except NoConnection as error:
            raise NoConnection(f"{error}; start one with `stepdeck serve`") from None
        if response.status != 200:
            raise self._refusal(response, path)
        try:
            if reply is TelemetryPage:
                return cast(T, read_page(response.body))
            return msgspec.json.decode(response.body, type=reply)
        except msgspec.DecodeError as error:
            status = response if reply is Status else self._http.request("GET", "/status")
            if advice := upgrade_advice(status.body):
                raise OtherVersion(
                    f"cannot read {path} of {self.url} ({error}); {advice}"
                ) from None
            raise NotStepdeck(
                f"{self.url} does not answer {path} as a stepdeck engine does: {error}"
            ) from None

    def _refusal(self, response: Reply, path: str) -> StepdeckError:
        code, url = response.status, route_url(self.url, path)
        if code in (404, 405):
            return NotStepdeck(f"{self.url} has no {path}, so it is not a stepdeck engine")
        try:
            message = str(msgspec.json.decode(response.body)["error"]["message"])
        except (ValueError, KeyError, TypeError, RecursionError):
            message = f"{url} answered {code} {responses.get(code, '')}".strip()
        if code in (401, 403):
            fix = "; give the key with --api-key or --admin-key" if code == 401 else ""
            return BadInput(f"{url} refused the call: {message}{fix}")
        if code == 409:
            return Busy(message)
        return BadInput(message) if 400 <= code < 500 and code != 429 else Unavailable(message)


class OtherVersion(Unavailable):
    """The engine's stepdeck is too old or too new for this one to read."""


class NotStepdeck(Unavailable):
    """A server answers, but it is of another kind."""
