"""The keys that go to a server, and their removal from what comes back."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.server import is_usable_key
from engine_bridge.support.admin_keys import local_admin_key

_KEY_VARIABLE = re.compile(r"STEPDECK_\w+_KEY|VLLM_API_KEY", re.IGNORECASE)
_MASK = b"[key]"
_IDENTIFYING_PREFIX = 12  # a server may quote only this much of a key, or cut it anywhere after
_SHORTEST_UNMISTAKABLE = 8
# Such a key may well be a word or a number of a reply that does not quote it.
_COMMONPLACE = re.compile(r".{1,7}|[a-z_]{,31}|[\d.]{,31}")


@dataclass(frozen=True)
class Keys:
    """The API and admin keys. Either stands in for the other where only one is given, unless
    the server at `url` is this user's own and has made its admin key."""

    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)
    url: str | None = None

    def __post_init__(self) -> None:
        if not all(is_usable_key(key) for key in self._given):
            raise BadInput("a key must be printable ASCII with no spaces")

    def headers(self, *, admin: bool = False) -> dict[str, str]:
        key = (
            (self.admin or self._made_by_server() or self.api)
            if admin
            else (self.api or self.admin)
        )
        return {"Authorization": f"Bearer {key}"} if key else {}

    def removed_from(self, reply: bytes, *, is_data: bool = False) -> bytes:
        """The reply with the keys masked. All that a server says passes here before it is shown.

        In data, which must still parse, a key such as `model` or `1` is left alone.
        """
        for key, pattern in self._patterns.items():
            if not (is_data and _COMMONPLACE.fullmatch(key)):
                reply = pattern.sub(_MASK, reply)
        return reply

    def _made_by_server(self) -> str | None:
        """Read at each call, as a server makes a new key at each start."""
        if not (self.api and self.url):
            return None
        parts = urlsplit(self.url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return local_admin_key(parts.hostname or "", port)

    @property
    def _given(self) -> list[str]:
        return sorted(filter(None, (self.api, self.admin)), key=len, reverse=True)

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[bytes]]:
        return {key: re.compile(_as_quoted(key).encode()) for key in self._given}


def environment_without_keys() -> dict[str, str]:
    """For a program that is not ours: every variable but those that hold one of our keys."""
    keys = {value for name, value in os.environ.items() if _KEY_VARIABLE.fullmatch(name)}
    copies = {key for key in keys if len(key) >= _SHORTEST_UNMISTAKABLE}  # as in OPENAI_API_KEY
    return {
        name: value
        for name, value in os.environ.items()
        if not (_KEY_VARIABLE.fullmatch(name) or value in copies)
    }


def _as_quoted(key: str) -> str:
    """A pattern for the key as it is, or escaped for JSON, a URL or HTML."""
    parts = [
        one
        if one.isalnum()
        else rf"(?:(?i:\\+u00{ord(one):x}|%{ord(one):x})|&#?\w+;|\\*{re.escape(one)})"
        for one in key
    ]
    if len(key) < _SHORTEST_UNMISTAKABLE:
        return rf"(?:(?<![A-Za-z0-9])|(?<=%20)){''.join(parts)}(?![A-Za-z0-9])"
    rest = "".join(f"{part}?" for part in parts[_IDENTIFYING_PREFIX:])
    return "".join(parts[:_IDENTIFYING_PREFIX]) + rest
