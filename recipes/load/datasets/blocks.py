"""A trace's `hash_ids` (prefix block hashes), and the block size in tokens that they imply."""

import json

from engine_bridge.support.arithmetic import ceil_div

MOONCAKE_BLOCK_TOKENS = 512


class BlockIds:
    """Collects each row's hash ids, and infers the block size unless the user stated it."""

    def __init__(self, stated: int | None) -> None:
        self.rows: list[tuple[int, ...]] = []
        self._stated = stated
        self._least, self._most = 1, 2**62  # the range of block sizes that fit every row
        self._smaller: tuple[int, str] | None = None  # the first row that rules out size 512

    def add(self, value: object, prompt_tokens: int, line: int) -> None:
        """Take the next row's ids, or raise ValueError with the cause."""
        self.rows.append(ids := _ids(value))
        if not ids:
            return
        # Some traces have an id for a last block that is not full, and some have none.
        self._least = max(self._least, prompt_tokens // (len(ids) + 1) + 1)
        if len(ids) > 1:
            self._most = min(self._most, (prompt_tokens - 1) // (len(ids) - 1))
        size = self._stated or MOONCAKE_BLOCK_TOKENS
        if len(ids) > (blocks := ceil_div(prompt_tokens, size)) and not self._smaller:
            cause = (
                f"there are {len(ids)} hash_ids, but {prompt_tokens} tokens make {blocks} blocks "
                f"of {size}"
            )
            if self._stated:
                raise ValueError(cause)
            self._smaller = line, cause

    def block_tokens(self) -> int:
        """The tokens that each id stands for. Raises UnknownBlocks if the rows show no one size."""
        if not self._smaller:
            return self._stated or MOONCAKE_BLOCK_TOKENS
        power_of_two = (1 << self._most.bit_length()) // 2
        if self._least <= power_of_two or self._least == self._most:
            return max(power_of_two, self._least)
        line, cause = self._smaller
        raise UnknownBlocks(line, f"{cause}, and no other size fits every row; set block_tokens")


class UnknownBlocks(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def _ids(value: object) -> tuple[int, ...]:
    if value is None or value == "":
        return ()
    try:
        ids = json.loads(value) if isinstance(value, str) else value
        if not isinstance(ids, list) or any(type(each) is float and each % 1 for each in ids):
            raise ValueError
        return tuple(map(int, ids))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"hash_ids must be a list of whole numbers, not {value!r:.40}") from None
