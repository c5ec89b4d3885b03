"""The secret under which hashes of traffic are served and stored.

Whoever holds a plain hash can confirm a guess of its text. No history holds this key.
"""

from collections.abc import Iterable
from hashlib import blake2b

from pydantic import SecretStr

from engine_bridge.protocol.events import RequestEvent
from engine_bridge.support.private import kept_secret

_KEYED_MARK = "k"  # no plain hash, being hexadecimal, begins with it


class HashKey:
    """The `hash_key` setting, or else the key that is kept for this user on this machine."""

    def __init__(self, given: SecretStr | None = None) -> None:
        secret = given.get_secret_value() if given else kept_secret("hash-key")
        self._key = blake2b(secret.encode(), digest_size=32).digest()
        # Equal where two servers' hashes can be compared. It reveals nothing of the key.
        self.fingerprint = blake2b(key=self._key, digest_size=4, person=b"fingerprint").hexdigest()

    def digest(self, data: bytes, size: int = 8) -> bytes:
        return blake2b(data, key=self._key, digest_size=size).digest()

    def keyed(self, plain_hash: str | None) -> str | None:
        """A hash as it may be served and stored. One that is keyed already stays as it is."""
        if plain_hash is None or is_keyed(plain_hash):
            return plain_hash
        return _KEYED_MARK + self.digest(plain_hash.encode()).hex()

    def key_events(self, events: Iterable[object]) -> None:
        for event in events:
            if isinstance(event, RequestEvent) and event.phase == "end":
                event.prompt_hash = self.keyed(event.prompt_hash)
                event.output_hash = self.keyed(event.output_hash)


def is_keyed(stored_hash: str) -> bool:
    return stored_hash.startswith(_KEYED_MARK)
