"""Reads the replies of an engine that runs another version of stepdeck, as far as that can be."""

import re
from contextlib import suppress
from typing import Any, get_args

import msgspec

from engine_bridge.protocol.events import Outcome, RequestEvent, RequestPhase, TelemetryPage
from engine_bridge.support.hash_key import HashKey
from engine_bridge.support.version import VERSION

_EVENT_TYPES = ("step", "request", "policy")
_PLAIN_HASH = re.compile(rb'_hash": ?"[0-9a-f]')


class _Identity(msgspec.Struct):
    """The part of /status that every version has."""

    boot_id: str
    version: str


def read_page(body: bytes) -> TelemetryPage:
    """A reply of /telemetry. Raises msgspec.DecodeError if a known field is missing or mistyped."""
    page = _decoded_page(body)
    if _PLAIN_HASH.search(body):  # an older engine's, which must not be stored as it is
        for event in page.events:
            if isinstance(event, RequestEvent) and event.error:
                event.error = event.error.partition(":")[0]  # the rest may quote the request
        HashKey().key_events(page.events)
    return page


def _decoded_page(body: bytes) -> TelemetryPage:
    if b'"decode_reqs":' in body and b'"decode_tokens":' not in body:
        raise msgspec.ValidationError("its steps have no `decode_tokens`")
    with suppress(msgspec.ValidationError):
        return msgspec.json.decode(body, type=TelemetryPage)
    page = msgspec.json.decode(body, type=dict[str, Any])
    for event in msgspec.convert(page.get("events"), list[Any]):
        if isinstance(event, dict):
            _mark_unknown_values(event)
    return msgspec.convert(page, TelemetryPage)


def _mark_unknown_values(event: dict[str, Any]) -> None:
    is_request = event.get("type") == "request"
    if event.get("type") not in _EVENT_TYPES or (
        is_request and event.get("phase") not in get_args(RequestPhase)
    ):
        event["type"] = "unknown"
    elif is_request and event.get("outcome") not in (None, *get_args(Outcome)):
        event["outcome"] = "unknown"


def upgrade_advice(status: bytes) -> str | None:
    """Which side to upgrade, by the engine's /status. None if that is not a stepdeck's."""
    try:
        version = msgspec.json.decode(status, type=_Identity).version
    except msgspec.DecodeError:
        return None
    if _numbers(version) > _numbers(VERSION):
        return f"upgrade this stepdeck from {VERSION} to the engine's {version}"
    return f"upgrade the engine's stepdeck ({version}) to this one ({VERSION})"


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", version)]
