"""Hashes of tokens: of a whole prompt or output, and of each page for the prefix cache."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b

TOKEN_BYTES = 4


def token_array(tokens: Iterable[int] | bytes = ()) -> "array[int]":
    """Tokens as a packed array, which is faster than a list to copy, hash and free."""
    return array("I", tokens)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return (tokens if isinstance(tokens, array) else token_array(tokens)).tobytes()


def token_hash(tokens: Sequence[int]) -> str:
    """A plain hash of the tokens. Only a `HashKey` makes it fit to be served or stored."""
    return blake2b(pack_tokens(tokens), digest_size=8).hexdigest()


class PageKeys:
    """The prefix-cache keys of a token list that only grows: vLLM's block hashes.

    The keys are chained, so each stands for all the tokens up to the end of its page.
    """

    __slots__ = ("_chain", "_keys", "_page_tokens", "_tokens")

    def __init__(self, tokens: Sequence[int], page_tokens: int) -> None:
        self._tokens = tokens
        self._page_tokens = page_tokens
        self._keys: list[bytes] = []
        self._chain = blake2b(digest_size=16)

    def pages(self, count: int) -> list[bytes]:
        """The keys of at least the first `count` pages."""
        keys, size = self._keys, self._page_tokens
        if len(keys) < count:
            data = pack_tokens(self._tokens[len(keys) * size : count * size])
            stride = size * TOKEN_BYTES
            update, digest = self._chain.update, self._chain.digest
            for start in range(0, len(data), stride):
                update(data[start : start + stride])
                keys.append(digest())
        return keys

    def ending_at(self, length: int) -> bytes:
        """The key of the page, full or not, in which the first `length` tokens end."""
        whole, rest = divmod(length, self._page_tokens)
        keys = self.pages(whole)
        if not rest:
            return keys[whole - 1]
        tail = pack_tokens(self._tokens[length - rest : length])
        # Its own personalisation keeps a partial page's key apart from every full page's.
        parent = keys[whole - 1] if whole else b""
        return blake2b(parent + tail, digest_size=16, person=b"tail").digest()
