"""What is served and stored of a request's prefix: enough to tell what it shares with others.

Positions count whole blocks of `BLOCK_TOKENS`, whatever the engine's own block size.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

BLOCK_TOKENS = 16
MARK_BYTES = 5
_LINK = struct.Struct("<III")
_MARKS_PER_SCALE = 4


class PrefixLink(NamedTuple):
    """The head of an admission's record. It is exact, but only within one boot."""

    number: int  # this request's, from 1
    parent: int  # the earlier request with which it shares the most; 0 for none
    shared_blocks: int

    def pack(self) -> bytes:
        return _LINK.pack(*self)


def read_admission(record: bytes) -> tuple[int, int, int, bytes]:
    """The fields of the record's link, and its marks. An end's record is marks alone."""
    number, parent, shared_blocks = _LINK.unpack_from(record)
    return number, parent, shared_blocks, record[_LINK.size :]


@lru_cache(maxsize=16384)
def prompt_marks(blocks: int) -> tuple[int, ...]:
    """The lengths at which a prompt's prefixes are hashed, in order.

    Marks compare between servers, which know nothing of each other's requests. They are dense
    towards the end, where a session's last turn ended, and towards the start, for system prompts.
    """
    marks = set()
    for scale in range(blocks.bit_length()):
        last = blocks >> scale
        marks.add(1 << scale)
        marks.update(n << scale for n in range(max(1, last - _MARKS_PER_SCALE + 1), last + 1))
    return tuple(sorted(marks))


def reply_marks(prompt_blocks: int, blocks: int) -> list[int]:
    """The lengths past the prompt that a later turn's `prompt_marks` can meet, in order."""
    marks: list[int] = []
    while blocks > prompt_blocks:
        marks.append(blocks)
        blocks &= blocks - 1
    return marks[::-1]


def computed_blocks(prompt_tokens: int, output_tokens: int) -> int:
    """The whole blocks that a request leaves behind. Its last token is never computed."""
    return (prompt_tokens + max(0, output_tokens - 1)) // BLOCK_TOKENS
