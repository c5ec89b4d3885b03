"""A plain hash of each of a request's prefixes, cheap enough to make between two steps.

These go only from an engine core to its API server, whose `PrefixIndex` puts a keyed record in
their place. They are not the prefix cache's keys, which are missing when caching is off.
"""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b, shake_128

import numpy as np
from numpy.typing import NDArray

from engine_bridge.telemetry.prefix_records import BLOCK_TOKENS, computed_blocks

_WORDS = BLOCK_TOKENS // 2  # two tokens to a 64-bit word
_ODD = np.frombuffer(shake_128(b"prefix").digest(8 * (_WORDS + 2)), "<u8") | np.uint64(1)
_BY_WORD, _BY_POSITION, _MIX = _ODD[:_WORDS], _ODD[-2], _ODD[-1]
_HALF = np.uint64(32)


class PrefixHasher:
    """Hashes one request's prompt, and later its reply, which the next turn will repeat."""

    __slots__ = ("_blocks", "_last")

    def __init__(self) -> None:
        self._blocks = self._last = 0

    def prompt(
        self, tokens: Sequence[int], length: int, extras: Iterable[tuple[int, str]] = ()
    ) -> bytes:
        """`extras` are what else the KV depends on from a position on, such as an image."""
        return self._extend(tokens, length // BLOCK_TOKENS, extras)

    def reply(self, tokens: Sequence[int], prompt_tokens: int, output_tokens: int) -> bytes:
        blocks = min(computed_blocks(prompt_tokens, output_tokens), len(tokens) // BLOCK_TOKENS)
        return self._extend(tokens, blocks, ())

    def _extend(self, tokens: Sequence[int], end: int, extras: Iterable[tuple[int, str]]) -> bytes:
        start = self._blocks
        if end <= start:
            return b""
        packed = _packed(tokens[start * BLOCK_TOKENS :] if start else tokens)
        words = np.frombuffer(packed, np.uint64, (end - start) * _WORDS)
        hashes: NDArray[np.uint64] = words.reshape(-1, _WORDS) @ _BY_WORD
        hashes += np.arange(start + 1, end + 1, dtype=np.uint64) * _BY_POSITION
        for position, name in extras:
            block = position // BLOCK_TOKENS
            digest = blake2b(f"{position} {name}".encode(errors="replace"), digest_size=8).digest()
            if block < end:
                hashes[block] ^= np.uint64(int.from_bytes(digest))
        for _ in range(2):
            hashes ^= hashes >> _HALF
            hashes *= _MIX
        hashes[:1] += np.uint64(self._last)
        hashes = hashes.cumsum()
        self._blocks, self._last = end, int(hashes[-1])
        return hashes.tobytes()


def _packed(tokens: Sequence[int]) -> "array[int]":
    if isinstance(tokens, array) and tokens.itemsize == 4:
        return tokens
    packed = array("I")
    packed.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    return packed
